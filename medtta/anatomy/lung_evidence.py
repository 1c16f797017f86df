"""What can be measured about a mask of the lungs without its label."""

import math
from dataclasses import dataclass

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from medtta.anatomy.reference import VISIBLE, WHOLE, Examination
from medtta.imaging.dice import dice
from medtta.imaging.entropy import entropy_of_logit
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
    """Which of the examination's channels that is."""
    disputed: np.ndarray
    """Where the reference's two views differ."""
    disagreement: float
    """1 - Dice of the mask and the reference."""
    instability: float
    """1 - Dice of the reference's two views. No model learns from their difference."""
    doubt: float
    """The reference's entropy in bits, summed, over its lungs' area."""


def gather_evidence(lung_logit: Tensor, examination: Examination) -> Evidence:
    """From a (1, H, W) logit of any size that covers the picture."""
    logit = on_grid(lung_logit)[0]
    first, second = (on_grid(view[[VISIBLE, WHOLE]]) for view in (examination.first_view, examination.second_view))
    mask, conventions = (logit > 0).numpy(), ((first + second) > 0).numpy()
    agreements = dice(conventions, mask[None]) if mask.any() else np.zeros(2)
    nearer = int(agreements.argmax())
    views = (first[nearer] > 0).numpy(), (second[nearer] > 0).numpy()
    doubt = (
        entropy_of_logit((first[nearer] + second[nearer]) / 2).sum() / math.log(2) / max(conventions[nearer].sum(), 1)
    )
    return Evidence(
        mask,
        reference=conventions[nearer],
        convention=nearer,
        disputed=views[0] != views[1],
        disagreement=float(1 - agreements[nearer]),
        instability=float(1 - dice(*views) if examination.look_again else USUAL_INSTABILITY * doubt),
        doubt=float(doubt),
    )


def count_lungs(mask: np.ndarray) -> int:
    """How many, from 0 to 2, lie side by side."""
    if not mask.any():
        return 0
    right, left = split_sides(without_specks(mask))
    return 1 + bool(min(right.sum(), left.sum()) > 0.08 * mask.sum() and (right.any(1) & left.any(1)).any())


def on_grid(logits: Tensor) -> Tensor:
    return F.interpolate(logits[None].float().cpu(), GRID, mode="bilinear")[0]
