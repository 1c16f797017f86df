"""Making a picture smaller without moving it."""

import numpy as np
from PIL import Image


def shrink_factor(shape: tuple[int, ...], min_side: int | None) -> int:
    return max(min(shape[:2]) // min_side, 1) if min_side else 1


def shrunk(values: np.ndarray, factor: int) -> np.ndarray:
    """Means of blocks about `factor` wide that cover the picture exactly, as float32."""
    if factor == 1:
        return values.astype(np.float32)
    down, across = (np.linspace(0, side, side // factor + 1).round().astype(int) for side in values.shape)
    rows, ones = np.empty((len(down) - 1, values.shape[1]), np.float32), np.ones(2 * factor, np.float32)
    for row, start, end in zip(rows, down, down[1:], strict=False):  # A few rows at a time stay in the cache.
        np.dot(ones[: end - start], values[start:end].astype(np.float32), out=row)
    return np.add.reduceat(rows, across[:-1], 1) / np.outer(np.diff(down), np.diff(across)).astype(np.float32)


def recentred(reduced: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """A wavelet level's samples sit on each block's first pixel, not at its centre. Move them there."""
    step = round(shape[0] / len(reduced))
    first = 0.5 - 0.5 / step
    padded = Image.fromarray(np.pad(reduced, (0, 1), mode="edge"))
    box = (first, first, first + shape[1] / step, first + shape[0] / step)
    return np.array(padded.resize(reduced.shape[::-1], Image.Resampling.BILINEAR, box))
