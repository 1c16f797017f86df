"""What is measured of masks: each class's area and box, and the cardiothoracic ratio."""

from collections.abc import Mapping
from functools import reduce
from typing import NamedTuple

import numpy as np

from medtta.imaging.sides import largest_parts
from medtta.imaging.turns import Turn

ROWS = 192
"""Widths are measured on about so many rows, but on every column."""
SMALLEST_LUNG = 0.2
"""As a share of the other's area. Anything smaller is a speck."""
MARGIN = 0.05
"""Around a crop, as a share of the lungs' height or width, whichever is larger."""

Box = tuple[int, int, int, int]
"""Left, top, right and bottom, in pixels. The last two lie just outside."""


class Measured(NamedTuple):
    classes: Mapping[str, tuple[int, Box | None]] = {}
    """Each one's area in pixels, and its box on the file's own grid."""
    cardiothoracic_ratio: float | None = None


def measure(classes: Mapping[str, np.ndarray], kinds: Mapping[str, str], turn: Turn) -> Measured:
    """`turn` lays the masks upright."""
    lungs, hearts = (
        [turn.apply(it) for name, it in classes.items() if kinds.get(name) == kind] for kind in ("lung", "heart")
    )
    ratio = _cardiothoracic_ratio(lungs, hearts[0]) if lungs and hearts else None
    return Measured({name: (int(np.count_nonzero(it)), box_of(it)) for name, it in classes.items()}, ratio)


def box_of(mask: np.ndarray) -> Box | None:
    if not len(rows := np.flatnonzero(mask.any(1))):
        return None
    columns = np.flatnonzero(mask[rows[0] : rows[-1] + 1].any(0))
    return int(columns[0]), int(rows[0]), int(columns[-1]) + 1, int(rows[-1]) + 1


def cropped(picture: np.ndarray, lungs: np.ndarray) -> np.ndarray:
    """To the lungs, with a margin. Both are upright, and the mask may be of another size."""
    step = max(len(lungs) // ROWS, 1)
    parts = _largest(lungs[::step], 2)
    if not (box := parts and box_of(reduce(np.logical_or, parts))):
        return picture
    scale = np.tile([picture.shape[1] / lungs.shape[1], step * len(picture) / len(lungs)], 2)
    left, top, right, bottom = box * scale
    margin = MARGIN * max(right - left, bottom - top)
    return picture[
        max(round(top - margin), 0) : round(bottom + margin), max(round(left - margin), 0) : round(right + margin)
    ]


def _cardiothoracic_ratio(lungs: list[np.ndarray], heart: np.ndarray) -> float | None:
    """The heart's width over that across both lungs. None unless the picture shows a lung to either side, whole."""
    step = max(len(heart) // ROWS, 1)
    sides, hearts = _largest(reduce(np.logical_or, (it[::step] for it in lungs)), 2), _largest(heart[::step], 1)
    chest, own = (parts and box_of(reduce(np.logical_or, parts)) for parts in (sides, hearts))
    if not (chest and own) or chest[0] == 0 or chest[2] == heart.shape[1]:
        return None
    middle, quarter = (own[0] + own[2]) / 2, (chest[2] - chest[0]) / 4
    return (
        round((own[2] - own[0]) / (chest[2] - chest[0]), 4)
        if chest[0] + quarter < middle < chest[2] - quarter
        else None
    )


def _largest(mask: np.ndarray, count: int) -> list[np.ndarray]:
    return largest_parts(mask, count, SMALLEST_LUNG, diagonal=True)
