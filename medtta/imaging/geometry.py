"""Where a preprocessed picture lies on its radiograph.

A placement is a 3 x 3 matrix from (row, column, 1) in the preprocessed picture to the same in the original. Both run
from -1 to 1 over the picture's edges, so plain resizing is the identity.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

OUTSIDE_LOGIT = -20.0


def to_unit_square(shape: tuple[int, ...]) -> np.ndarray:
    """From pixel indices to coordinates that run from -1 to 1."""
    rows, columns = shape[-2:]
    return np.array([[2 / rows, 0, 1 / rows - 1], [0, 2 / columns, 1 / columns - 1], [0, 0, 1]])


def onto_picture(logit: Tensor, placement: np.ndarray, shape: tuple[int, ...]) -> Tensor:
    """An (N, 1, H, W) lung logit on the original's grid. What the model never saw is background."""
    if np.allclose(placement, np.eye(3), atol=1e-5):
        return logit
    matrix = torch.from_numpy(np.linalg.inv(placement)[[1, 0]][:, [1, 0, 2]]).to(logit)
    grid = F.affine_grid(matrix.expand(len(logit), 2, 3), [len(logit), 1, *shape], align_corners=False)
    placed = F.grid_sample(logit, grid, padding_mode="border", align_corners=False)
    return placed.masked_fill(grid.abs().amax(-1)[:, None] > 1, OUTSIDE_LOGIT)


def onto_input(logits: Tensor, placement: np.ndarray, shape: tuple[int, ...]) -> Tensor:
    """The reverse of `onto_picture`: logits that cover the original, on the preprocessed picture's grid of `shape`."""
    taken = onto_picture(logits, np.linalg.inv(placement), shape)
    return taken if taken.shape[-2:] == shape else F.interpolate(taken, shape, mode="bilinear")
