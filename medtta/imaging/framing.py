"""Cropping or padding a picture so that its lungs lie where a network likes them."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from medtta.imaging.geometry import OUTSIDE_LOGIT

WIDTH, HEIGHT = 1.3, 1.45
"""A frame's size, over the lungs'."""
DROP = 0.06
"""How far under the lungs' centre the frame's lies, over their height. Films show more abdomen than neck."""


@dataclass(frozen=True)
class Frame:
    """A box on a picture that runs from -1 to 1 both ways. The default is the whole picture."""

    x: float = 0.0
    y: float = 0.0
    half_width: float = 1.0
    half_height: float = 1.0

    @classmethod
    def around(cls, lungs: Tensor) -> Frame:
        """An (H, W) mask. Without a plausible pair of lungs, the whole picture."""
        if not lungs.any():
            return cls()
        (top, bottom), (left, right) = (_extent(lungs.any(axis)) for axis in (1, 0))
        if min(bottom - top, right - left) < 0.3 or not 0.4 < (right - left) / (bottom - top) < 4:
            return cls()
        middle = (top + bottom) / 2 + DROP * (bottom - top)
        return cls((left + right) / 2, middle, WIDTH * (right - left) / 2, HEIGHT * (bottom - top) / 2)

    def scaled(self, factor: float) -> Frame:
        return Frame(self.x, self.y, factor * self.half_width, factor * self.half_height)

    def cut(self, images: Tensor, size: tuple[int, ...] | None = None) -> Tensor:
        """(N, C, H, W) pictures in this frame. What lies outside a picture is its darkest value."""
        black = images.amin((2, 3), keepdim=True)
        grid = _grid(images, size or images.shape[-2:], self.half_width, self.half_height, self.x, self.y)
        return F.grid_sample(images - black, grid, align_corners=False) + black

    def paste(self, logits: Tensor, outside: Tensor | float = OUTSIDE_LOGIT) -> Tensor:
        """Logits of the frame, as logits of the whole picture."""
        across, down = 1 / self.half_width, 1 / self.half_height
        grid = _grid(logits, logits.shape[-2:], across, down, -self.x * across, -self.y * down)
        pasted = F.grid_sample(logits, grid, padding_mode="border", align_corners=False)
        return torch.where((grid[..., 0].abs() > 1)[:, None] | (grid[..., 1].abs() > 1)[:, None], outside, pasted)


def _extent(filled: Tensor) -> tuple[float, float]:
    places = filled.nonzero()[:, 0].tolist()
    return 2 * places[0] / len(filled) - 1, 2 * (places[-1] + 1) / len(filled) - 1


def _grid(like: Tensor, size: tuple[int, ...], across: float, down: float, x: float, y: float) -> Tensor:
    rows, columns = ((torch.arange(side, device=like.device) * 2 + 1) / side - 1 for side in size)
    grid = torch.stack(torch.meshgrid(columns * across + x, rows * down + y, indexing="xy"), -1)
    return grid.expand(len(like), *grid.shape)
