"""What can be measured about one mask without its label."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from medtta.anatomy.reference import Findings
from medtta.imaging.dice import dice
from medtta.imaging.entropy import UNCERTAIN_LOGIT, entropy
from medtta.imaging.sides import split_sides, without_specks

GRID = 128
USUAL_INSTABILITY = 0.06
"""For each unit of doubt. It stands in where there is no second view."""


@dataclass(frozen=True)
class Evidence:
    """Masks are (GRID, GRID)."""

    mask: np.ndarray
    reference: np.ndarray
    """The reference's lungs, with or without the area behind the heart, whichever is nearer to the mask."""
    convention: int
    """Which of the findings' channels that is."""
    disputed: np.ndarray
    """Where the reference's two views differ."""
    disagreement: float
    """1 - Dice of the mask and the reference."""
    instability: float
    """1 - Dice of the reference's two views. No model learns from their difference."""
    doubt: float
    """The reference's entropy in bits, summed, over its lungs' area."""
    mean_entropy: float
    reliable_ratio: float


def gather_evidence(lung_logit: Tensor, findings: Findings) -> Evidence:
    """From a (1, H, W) logit of any size that covers the picture."""
    logit = _on_grid(lung_logit)[0]
    first, second = (_on_grid(view) for view in (findings.first_view, findings.second_view))
    mask, conventions = (logit > 0).numpy(), ((first + second) > 0).numpy()
    agreements = dice(conventions, mask[None]) if mask.any() else np.zeros(2)
    nearer = int(agreements.argmax())
    views = (first[nearer] > 0).numpy(), (second[nearer] > 0).numpy()
    doubt = _entropy((first[nearer] + second[nearer]) / 2).sum() / math.log(2) / max(conventions[nearer].sum(), 1)
    return Evidence(
        mask,
        reference=conventions[nearer],
        convention=nearer,
        disputed=views[0] != views[1],
        disagreement=float(1 - agreements[nearer]),
        instability=float(1 - dice(*views) if findings.look_again else USUAL_INSTABILITY * doubt),
        doubt=float(doubt),
        mean_entropy=float(_entropy(logit).mean()),
        reliable_ratio=float((logit.abs() >= UNCERTAIN_LOGIT).float().mean()),
    )


def count_lungs(mask: np.ndarray) -> int:
    """How many, from 0 to 2, lie side by side."""
    if not mask.any():
        return 0
    right, left = split_sides(without_specks(mask))
    return 1 + bool(min(right.sum(), left.sum()) > 0.08 * mask.sum() and (right.any(1) & left.any(1)).any())


def _on_grid(logits: Tensor) -> Tensor:
    return F.interpolate(logits[None].float().cpu(), GRID, mode="bilinear")[0]


def _entropy(logit: Tensor) -> Tensor:
    return entropy(torch.stack([torch.zeros_like(logit), logit])[None])
