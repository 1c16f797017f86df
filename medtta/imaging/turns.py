"""The eight ways to lay a picture on its grid, for arrays and tensors."""

from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Turn:
    """Transpose, then flip."""

    transpose: bool = False
    flips: tuple[int, ...] = ()

    def apply(self, images: Any) -> Any:
        return self._flipped(images.mT if self.transpose else images)

    def undo(self, images: Any) -> Any:
        return self._flipped(images).mT if self.transpose else self._flipped(images)

    def mirrored(self) -> Turn:
        """This turn, and then left for right."""
        return Turn(self.transpose, tuple(sorted(set(self.flips) ^ {-1})))

    @property
    def placement(self) -> np.ndarray:
        """See `geometry`."""
        flipped = np.diag([-1.0 if axis in self.flips else 1.0 for axis in (-2, -1, None)])
        return flipped[[1, 0, 2]] if self.transpose else flipped

    def _flipped(self, images: Any) -> Any:
        if not self.flips:
            return images
        return np.flip(images, self.flips) if isinstance(images, np.ndarray) else images.flip(self.flips)


TURNS = [Turn(transpose, flips) for transpose, flips in product((False, True), ((), (-1,), (-2,), (-2, -1)))]


def nearest_turn(placement: np.ndarray) -> Turn:
    return max(TURNS, key=lambda turn: (turn.placement * placement)[:2, :2].sum())
