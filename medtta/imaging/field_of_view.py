"""Cutting away wide black borders and collimation, so that the chest fills the picture as models expect."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from medtta.imaging.geometry import OUTSIDE_LOGIT
from medtta.imaging.prior import AIR, GRID
from medtta.imaging.ranges import unit_range

MARGIN = 0.08

Span = tuple[float, float]


@dataclass(frozen=True)
class FieldOfView:
    """The part of a picture that was exposed, as shares of its height and width. It fits tensors of any size."""

    rows: Span
    columns: Span

    @classmethod
    def of(cls, image: Tensor) -> FieldOfView:
        """Of a (C, H, W) picture."""
        lit = (unit_range(F.adaptive_avg_pool2d(image[:1].float(), GRID))[0] > AIR).float()
        return cls(_span(lit.mean(1)), _span(lit.mean(0)))

    @property
    def is_whole(self) -> bool:
        return self.rows == self.columns == (0, 1)

    def cut(self, image: Tensor) -> Tensor:
        rows, columns = (
            slice(round(first * length), max(round(last * length), round(first * length) + 1))
            for (first, last), length in zip((self.rows, self.columns), image.shape[-2:], strict=True)
        )
        return image[..., rows, columns]

    def restore(self, logits: Tensor) -> Tensor:
        """(C, H, W) logits of the part, as logits of the whole picture."""
        if self.is_whole:
            return logits
        whole = torch.full_like(logits, OUTSIDE_LOGIT)
        part = self.cut(whole)
        part.copy_(F.interpolate(logits[None], part.shape[-2:], mode="bilinear")[0])
        return whole


def _span(lit: Tensor) -> Span:
    found = (lit >= 0.3 * lit.max()).nonzero()[:, 0].tolist()  # A burnt-in label lights little of a line.
    first, last = found[0] / GRID, (found[-1] + 1) / GRID
    first, last = max(first - MARGIN * (last - first), 0), min(last + MARGIN * (last - first), 1)
    return (first, last) if 0.2 < last - first < 0.9 else (0, 1)
