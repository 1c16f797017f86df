"""Where a picture's pixels lie in space, as ITK has it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

Spacing = tuple[float, float]
"""Millimetres between rows, then between columns."""
RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])


class Grid(NamedTuple):
    """In LPS millimetres. The default is how ITK lays out a picture that says nothing of itself."""

    origin: Sequence[float] = (0.0, 0.0, 0.0)
    across: Sequence[float] = (1.0, 0.0, 0.0)
    """From one column to the next."""
    down: Sequence[float] = (0.0, 1.0, 0.0)
    """From one row to the next."""

    @classmethod
    def from_affine(cls, lps: np.ndarray, size: Sequence[int]) -> Grid:
        """From a 4 x 4 matrix and the size along its axes, of which two are longer than one pixel."""
        axes = [axis for axis, side in enumerate(size[:3]) if side > 1]
        if len(axes) != 2 or not np.isfinite(lps).all() or np.linalg.matrix_rank(lps[:3, axes]) < 2:
            return cls()
        return cls(*(tuple(lps[:3, column].tolist()) for column in (3, *axes)))

    @property
    def spacing(self) -> Spacing:
        return float(np.linalg.norm(self.down)), float(np.linalg.norm(self.across))

    @property
    def ras_affine(self) -> np.ndarray:
        """From (column, row, slice, 1), as NIfTI and MONAI have it."""
        normal = np.cross(self.across, self.down)
        lps = np.eye(4)
        lps[:3] = np.column_stack([self.across, self.down, normal / np.linalg.norm(normal), self.origin])
        return RAS_TO_LPS @ lps
