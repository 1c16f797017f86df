"""A mask as two lungs."""

import numpy as np
from scipy import ndimage

SMALLEST_LUNG = 0.08
"""As a share of the larger lung."""


def two_largest(mask: np.ndarray) -> list[np.ndarray]:
    """The connected parts that could be lungs, larger first."""
    parts, _ = ndimage.label(mask)
    sizes = np.bincount(parts[mask], minlength=2)
    return [parts == part for part in np.argsort(-sizes)[:2] if sizes[part] > SMALLEST_LUNG * sizes.max()]


def split_sides(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What lies on the picture's left and on its right. Together they are the mask."""
    lungs = sorted(two_largest(mask), key=_middle_column)
    columns = np.arange(mask.shape[1])
    if len(lungs) == 2:
        first = lungs[0] | (mask & ~lungs[1] & (columns < (_middle_column(lungs[0]) + _middle_column(lungs[1])) / 2))
    else:  # One lung, or two that touch: cut where the mask is thinnest near the middle.
        middle = columns[len(columns) * 2 // 5 : len(columns) * 3 // 5]
        first = mask & (columns < middle[mask.sum(0)[middle].argmin()])
    return first, mask & ~first


def between(first: np.ndarray, last: np.ndarray) -> np.ndarray:
    """In each row, from the first pixel of `first` to the last of `last`."""
    return np.maximum.accumulate(first, 1) & np.maximum.accumulate(last[:, ::-1], 1)[:, ::-1]


def _middle_column(mask: np.ndarray) -> float:
    return float(np.average(np.arange(mask.shape[1]), weights=mask.sum(0)))
