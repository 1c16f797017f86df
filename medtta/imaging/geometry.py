"""Where a preprocessed picture lies on its radiograph.

A placement is a 3 x 3 matrix from (row, column, 1) in the preprocessed picture to the same in the original. Both run
from -1 to 1 over the picture's edges, so plain resizing is the identity.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

OUTSIDE_LOGIT = -20.0


@dataclass(frozen=True)
class Turn:
    """One of the eight ways to lay a picture on its grid: transpose, then flip."""

    transpose: bool = False
    flips: tuple[int, ...] = ()

    def apply(self, images: Tensor) -> Tensor:
        images = images.mT if self.transpose else images
        return images.flip(self.flips) if self.flips else images

    def undo(self, images: Tensor) -> Tensor:
        images = images.flip(self.flips) if self.flips else images
        return images.mT if self.transpose else images

    @property
    def placement(self) -> np.ndarray:
        flipped = np.diag([-1.0 if axis in self.flips else 1.0 for axis in (-2, -1, None)])
        return flipped[[1, 0, 2]] if self.transpose else flipped


TURNS = [Turn(transpose, flips) for transpose, flips in product((False, True), ((), (-1,), (-2,), (-2, -1)))]


def nearest_turn(placement: np.ndarray) -> Turn:
    return max(TURNS, key=lambda turn: (turn.placement * placement)[:2, :2].sum())


def to_unit_square(shape: tuple[int, ...]) -> np.ndarray:
    """From pixel indices to coordinates that run from -1 to 1."""
    rows, columns = shape[-2:]
    return np.array([[2 / rows, 0, 1 / rows - 1], [0, 2 / columns, 1 / columns - 1], [0, 0, 1]])


def put_back(logit: Tensor, placement: np.ndarray, shape: tuple[int, ...]) -> Tensor:
    """An (N, 1, H, W) lung logit on the original's grid. What the model never saw is background."""
    if np.allclose(placement, np.eye(3), atol=1e-5):
        return logit
    matrix = torch.from_numpy(np.linalg.inv(placement)[[1, 0]][:, [1, 0, 2]]).to(logit)
    grid = F.affine_grid(matrix.expand(len(logit), 2, 3), [len(logit), 1, *shape], align_corners=False)
    placed = F.grid_sample(logit, grid, padding_mode="border", align_corners=False)
    return placed.masked_fill(grid.abs().amax(-1)[:, None] > 1, OUTSIDE_LOGIT)
