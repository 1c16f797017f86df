"""Making a picture smaller without moving it."""

import numpy as np
from PIL import Image


def shrink_factor(shape: tuple[int, ...], min_side: int | None) -> int:
    return max(min(shape[:2]) // min_side, 1) if min_side else 1


def shrunk(values: np.ndarray, factor: int) -> np.ndarray:
    """Means of blocks about `factor` wide that cover the picture exactly, as float32."""
    if factor == 1:
        return values.astype(np.float32)
    for _ in range(2):
        edges = np.linspace(0, len(values), len(values) // factor + 1).round().astype(int)
        blocks = np.empty((len(edges) - 1, values.shape[1]), np.float32)
        for block, start, end in zip(blocks, edges, edges[1:], strict=False):
            np.add.reduce(values[start:end], axis=0, dtype=np.float32, out=block)
        values = np.ascontiguousarray(blocks.T / np.diff(edges).astype(np.float32))
    return values


def recentred(reduced: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """A wavelet level's samples sit on each block's first pixel, not at its centre. Move them there."""
    step = round(shape[0] / len(reduced))
    first = 0.5 - 0.5 / step
    padded = Image.fromarray(np.pad(reduced, (0, 1), mode="edge"))
    box = (first, first, first + shape[1] / step, first + shape[0] / step)
    return np.array(padded.resize(reduced.shape[::-1], Image.Resampling.BILINEAR, box))
