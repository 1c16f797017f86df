"""Making a picture smaller without moving it."""

import math
from typing import NamedTuple

import numpy as np
from PIL import Image

HEADROOM = 1.5
"""Radiographs are decoded at no less than this many times the size that the model resizes them to."""
BUILT_IN_SIDE = 256
"""The built-in model sees the same decoded picture, at this size."""


class Shrink(NamedTuple):
    """How small a picture may come."""

    min_side: int | None = None
    """The least for its shorter side. None keeps the file's own size."""
    model_side: int | None = None
    """Given for a model that resizes it to this. JPEG 2000 is then decoded with only as many pixels as the model sees,
    since each further level takes four times as long."""

    @classmethod
    def for_model(cls, side: int) -> Shrink:
        return cls(round(HEADROOM * side), max(side, BUILT_IN_SIDE))

    def of_jpeg_2000(self, shape: tuple[int, int]) -> int:
        """The most that it may be shrunk by."""
        for_model = math.isqrt(math.prod(shape)) // self.model_side if self.model_side else 1
        return max(min(for_model, 2 * (usual := shrink_factor(shape, self.min_side))), usual)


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


def recentred(reduced: np.ndarray, shape: tuple[int, int], min_side: int | None) -> np.ndarray:
    """A wavelet level's samples sit on each block's first pixel, not at its centre. Move them there.

    A level under `min_side` is doubled, since resizing by areas would blur a picture of nearly the right size.
    """
    step, is_small = round(shape[0] / len(reduced)), min(reduced.shape) < (min_side or 0)
    first = 0.5 - 0.5 / step
    padded = Image.fromarray(np.pad(reduced, (0, 1), mode="edge"))
    box = (first, first, first + shape[1] / step, first + shape[0] / step)
    if is_small:
        size = 2 * reduced.shape[1], 2 * len(reduced)
        return np.array(padded.resize(size, Image.Resampling.BICUBIC, box)).clip(reduced.min(), reduced.max())
    return np.array(padded.resize(reduced.shape[::-1], Image.Resampling.BILINEAR, box))
