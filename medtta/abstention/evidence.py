"""What can be measured about one mask without its label."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from medtta.imaging.entropy import UNCERTAIN_LOGIT
from medtta.imaging.prior import threshold_prior
from medtta.imaging.sides import split_sides, two_largest

GRID = 128
PLACES = [f"{side} {part}" for side in ("right", "left") for part in ("apex", "middle zone", "base")]


@dataclass(frozen=True)
class Evidence:
    mean_entropy: float
    reliable_ratio: float
    lungs: int
    """How many lungs, from 0 to 2, lie side by side."""
    area: float = 0.0
    """The lungs' share of the picture."""
    doubt: float = 1.0
    """Entropy in bits, summed, over the lungs' area."""
    missed: float = 1.0
    """How much of the second opinion's lung the mask lacks, over their mean area."""
    extra: float = 1.0
    """The reverse. Models differ on whether the heart counts, so what lies between the lungs is left out."""
    stray: float = 0.0
    """The share of the mask that belongs to neither lung."""
    imbalance: float = 1.0
    """The lungs' difference in area, over their sum."""
    raggedness: float = 0.0
    """The share of the lungs' area that would fill their dents and holes, row by row."""
    contrast: float = 0.0
    """How much more of the threshold prior lies in the paler lung than between the two."""
    most_doubtful: str = ""
    """Which of `PLACES` holds most uncertain pixels. Sides are the patient's."""


def gather_evidence(lung_logit: Tensor, image: Tensor, opinion: Tensor) -> Evidence:
    """From a (1, H, W) logit, the (C, H, W) picture that it covers and the second opinion's logit. Any sizes."""
    logit, opinion = (
        F.interpolate(it[None].float().cpu(), GRID, mode="bilinear")[0, 0] for it in (lung_logit, opinion)
    )
    entropy = (F.softplus(logit) - logit * logit.sigmoid()).clamp_min(0).numpy()
    mask, uncertain = (logit > 0).numpy(), (logit.abs() < UNCERTAIN_LOGIT).numpy()
    overall = float(entropy.mean()), float(1 - uncertain.mean())
    parts = two_largest(mask)
    if not parts:
        return Evidence(*overall, lungs=0)

    lungs = np.logical_or.reduce(parts)
    right, left = split_sides(lungs)
    area = int(mask.sum())
    filled = [_between(side, side) for side in (right, left)]
    count = 1 + bool(min(right.sum(), left.sum()) > 0.08 * area and (right.any(1) & left.any(1)).any())
    with torch.autocast("cpu", enabled=False):
        prior = F.interpolate(threshold_prior(image[None].cpu()), (GRID, GRID))[0, 0].numpy()
    middle = _between(right, left) & ~lungs
    missed, extra = _differences(mask, opinion.sigmoid().numpy())
    return Evidence(
        *overall,
        lungs=count,
        area=area / mask.size,
        doubt=float(entropy.sum()) / math.log(2) / area,
        missed=missed,
        extra=extra,
        stray=float(1 - lungs.sum() / area),
        imbalance=abs(int(right.sum()) - int(left.sum())) / int(lungs.sum()),
        raggedness=float(sum(side.sum() for side in filled) - lungs.sum()) / area,
        contrast=float(min(prior[right].mean(), prior[left].mean()) - prior[middle].mean()) if middle.any() else 0.0,
        most_doubtful=_most_doubtful(uncertain, right, left),
    )


def _differences(mask: np.ndarray, opinion: np.ndarray) -> tuple[float, float]:
    right, left = split_sides(opinion > 0.5)
    mask = mask & ~(_between(right, left) & (opinion < 0.1))
    area = max((mask.sum() + opinion.sum()) / 2, 1)
    return float(opinion[~mask].sum() / area), float((1 - opinion[mask]).sum() / area)


def _between(first: np.ndarray, last: np.ndarray) -> np.ndarray:
    """In each row, from the first pixel of `first` to the last of `last`."""
    return np.maximum.accumulate(first, 1) & np.maximum.accumulate(last[:, ::-1], 1)[:, ::-1]


def _most_doubtful(uncertain: np.ndarray, right: np.ndarray, left: np.ndarray) -> str:
    top, bottom = np.flatnonzero((right | left).any(1))[[0, -1]]
    middle = np.mean([np.nonzero(side)[1].mean() for side in (right, left) if side.any()])
    rows, columns = np.nonzero(uncertain)
    places = 3 * (columns > middle) + np.clip(3 * (rows - top) // (bottom - top + 1), 0, 2)
    return PLACES[int(np.bincount(places, minlength=1).argmax())]
