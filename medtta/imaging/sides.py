"""A mask as two lungs."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
from scipy import ndimage

SMALLEST_LUNG = 0.08
"""As a share of the larger lung."""


def largest_parts(mask: np.ndarray, count: int = 1, least: float = 0, diagonal: bool = False) -> list[np.ndarray]:
    """Connected parts of over `least` times the largest one's area, larger first. `diagonal` joins them at corners."""
    parts, _ = ndimage.label(mask, np.ones((3, 3)) if diagonal else None)
    sizes = np.bincount(parts[mask], minlength=2)
    return [parts == part for part in np.argsort(-sizes)[:count] if sizes[part] > least * sizes.max()]


def two_largest(mask: np.ndarray) -> list[np.ndarray]:
    """The connected parts that could be lungs, larger first."""
    return largest_parts(mask, 2, SMALLEST_LUNG)


def without_specks(mask: np.ndarray) -> np.ndarray:
    """`two_largest`, as one mask."""
    return reduce(np.logical_or, two_largest(mask), np.zeros_like(mask))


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


def full_size_sides(mask: np.ndarray) -> list[np.ndarray]:
    """As `split_sides`, but on a coarse copy, which is far quicker."""
    return assign_to_nearest(mask, split_sides(mask[:: _step(mask), :: _step(mask)]))


def assign_to_nearest(mask: np.ndarray, parts: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Each pixel of a mask, given to the nearest of `parts`. They are of its size, or sampled as `_step` says."""
    step = _step(mask)
    coarse = [part[::step, ::step] if part.shape == mask.shape else part for part in parts]
    distances = [ndimage.distance_transform_edt(~it) if it.any() else np.full(it.shape, np.inf) for it in coarse]
    nearest = np.argmin(distances, 0).astype(np.uint8).repeat(step, 1).repeat(step, 0)[: len(mask), : mask.shape[1]]
    return [mask & (nearest == index) for index in range(len(parts))]


def _step(mask: np.ndarray) -> int:
    return max(min(mask.shape) // 128, 1)
