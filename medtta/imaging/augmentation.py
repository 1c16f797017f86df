"""What another hospital does to a radiograph, imitated. Source training and `auto` share these.

Images are (N, 1, H, W) from 0 to 1, rows first. Draws are made on the CPU, so a seed means the same on any device.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from medtta.imaging.ranges import unit_range


class Augment:
    """Seeded random changes to a batch.

    Example:
        >>> augment = Augment(seed=0)
        >>> images, lungs = augment.geometry(images, lungs, size=(256, 256))
        >>> images = augment.appearance(images, lungs)
    """

    def __init__(self, seed: int) -> None:
        self.generator = torch.Generator().manual_seed(seed)

    def geometry(
        self, images: Tensor, labels: Tensor, size: tuple[int, ...], strength: float = 1.0, mirror: float = 0.5
    ) -> tuple[Tensor, Tensor]:
        """Zoom, stretch, turn and warp images and labels alike. What comes in from outside is black."""

        def spread(limit: float) -> Tensor:
            return strength * self._uniform(images, -limit, limit)[:, 0]

        y, x = _coordinates(images, (32, 32))
        x = x * (1 - 2 * self._chance(images, mirror)[:, 0])
        zoom, aspect, angle = spread(0.3).exp(), spread(0.2).exp(), spread(0.2)
        x, y = x * angle.cos() - y * angle.sin(), x * angle.sin() + y * angle.cos()
        x, y = x * zoom * aspect + spread(0.13), y * zoom / aspect + spread(0.15) - 0.05 * strength
        x = x * (1 - (spread(0.17) + 0.07 * strength) * y)  # An infant's chest is a cone.
        x = x - spread(0.3) * x * torch.exp(-((x / 0.25) ** 2))  # The mediastinum's width
        grid = torch.stack([x, y], 1)
        grid = grid + 0.03 * strength * torch.cat([self._field(grid, 5), self._field(grid, 5)], 1)
        grid = F.interpolate(grid, size, mode="bilinear", align_corners=True).permute(0, 2, 3, 1)
        moved = F.grid_sample(torch.cat([images, labels], 1), grid, align_corners=True)
        return moved[:, : images.shape[1]], moved[:, images.shape[1] :]

    def crop(self, images: Tensor, labels: Tensor, chance: float) -> tuple[Tensor, Tensor]:
        """Now and then, lose up to 45% of a picture from one side, as when a film misses part of the chest."""
        both = torch.cat([images, labels], 1)
        for index in self._chance(images, chance).flatten().nonzero()[:, 0].tolist():
            axis = -1 if self._draw() < 0.3 else -2
            kept = round(both.shape[axis] * (0.55 + 0.3 * self._draw()))
            part = both[index].narrow(axis, 0 if self._draw() < 0.6 else -kept, kept)
            both[index] = F.interpolate(part[None], both.shape[-2:], mode="bilinear")[0]
        return both[:, : images.shape[1]], both[:, images.shape[1] :]

    def appearance(self, images: Tensor, lungs: Tensor) -> Tensor:
        """Disease, the scanner's processing, then what lies over the picture."""
        changes = [
            (0.6, self._opacities),
            (0.3, self._thymus),
            (0.2, self._consolidation),
            (0.3, self._bowel_gas),
            (0.3, self._tubes),
            (0.5, self._equalise),
            (0.5, self._bias_field),
            (0.9, self._tone_curve),
            (0.5, self._sharpness),
            (0.4, self._noise),
            (0.3, self._text),
            (0.3, self._borders),
        ]
        images = images.clone()
        for chance, change in changes:
            chosen = self._chance(images, chance).flatten().bool()
            if chosen.any():
                images[chosen] = change(images[chosen], lungs[chosen]).clamp(0, 1)
        return unit_range(images)

    def _opacities(self, images: Tensor, lungs: Tensor) -> Tensor:
        patches = torch.sigmoid(2 * self._field(images, 6) + self._uniform(images, -2, 3))
        mottle = 1 + self._uniform(images, 0, 0.4) * (self._field(images, 24) + 0.5 * self._field(images, 64))
        haze = self._uniform(images, 0.2, 0.75) * patches * mottle * _blur(lungs, 0.02)
        return images + haze.clamp(0, 0.9) * (0.9 - images)

    def _thymus(self, images: Tensor, lungs: Tensor) -> Tensor:
        """An infant's thymus: a smooth shadow over the inner part of both lungs, which are still there behind it."""
        y, x = _coordinates(images, images.shape[-2:])
        weights = lungs / lungs.sum((2, 3), keepdim=True).clamp_min(1)
        y, x = (axis - (weights * axis).sum((2, 3), keepdim=True) for axis in (y, x))
        y, x = (axis / (weights * axis**2).sum((2, 3), keepdim=True).sqrt().clamp_min(0.05) for axis in (y, x))
        across = (x - self._uniform(images, -0.2, 0.2)) / self._uniform(images, 0.55, 1.05)
        down = (y - self._uniform(images, -0.7, 0.3)) / self._uniform(images, 1.1, 1.9)
        edge = 1 - torch.hypot(across, down) + 0.06 * self._field(images, 6)
        shadow = torch.sigmoid(edge / self._uniform(images, 0.015, 0.08))
        return self._as_soft_tissue(images, shadow, like=shadow * (1 - lungs))

    def _consolidation(self, images: Tensor, lungs: Tensor) -> Tensor:
        """A part of a lung as dense as the tissue around it, so that its outline is lost."""
        rim = _blur(lungs, 0.03)
        part = torch.sigmoid((self._field(images, 4) - self._uniform(images, 0.3, 1)) * self._uniform(images, 3, 15))
        return self._as_soft_tissue(images, part * (2 * rim).clamp(max=1), like=rim * (1 - lungs))

    def _as_soft_tissue(self, images: Tensor, where: Tensor, like: Tensor) -> Tensor:
        level = (images * like).mean((2, 3), keepdim=True) / like.mean((2, 3), keepdim=True).clamp_min(1e-4)
        coarse = _blur(images, 0.015)
        dense = torch.maximum(coarse, level) + self._uniform(images, 0.2, 0.8) * (images - coarse)
        return torch.lerp(images, dense, self._uniform(images, 0.65, 1) * where)

    def _bowel_gas(self, images: Tensor, lungs: Tensor) -> Tensor:
        below = (lungs.cummax(-2).values - 4 * _blur(lungs, 0.03)).clamp(0, 1)
        loops = torch.sigmoid(6 * (self._field(images, 14) + 0.6 * self._field(images, 4) - 0.8))
        return images * (1 - self._uniform(images, 0.15, 0.5) * loops * _blur(below, 0.02))

    def _tubes(self, images: Tensor, lungs: Tensor) -> Tensor:
        for _ in range(2):
            line = torch.exp(-((self._field(images, 3) / self._uniform(images, 0.006, 0.02)) ** 2).clamp(max=30))
            images = images + self._uniform(images, 0, 0.3) * line
        return images

    def _equalise(self, images: Tensor, lungs: Tensor) -> Tensor:
        """Multi-scale processing: less contrast between regions, more within them."""
        coarse = _blur(images, 0.02 + 0.08 * self._draw())
        return 0.5 + (coarse - 0.5) * self._uniform(images, 0.25, 1) + (images - coarse) * self._uniform(images, 0.8, 2)

    def _bias_field(self, images: Tensor, lungs: Tensor) -> Tensor:
        return unit_range(images * torch.exp(self._uniform(images, 0, 0.25) * self._field(images, 3)))

    def _tone_curve(self, images: Tensor, lungs: Tensor) -> Tensor:
        images = images.clamp_min(1e-4) ** self._uniform(images, -0.4, 1.1).exp()
        images = images + self._uniform(images, -0.8, 0.8) * torch.sin(2 * math.pi * images) / (2 * math.pi)
        return images * (1 + self._chance(images, 0.25) * self._uniform(images, 0, 0.3))

    def _sharpness(self, images: Tensor, lungs: Tensor) -> Tensor:
        return images + self._uniform(images, -1, 2) * (images - _blur(images, 0.008))

    def _noise(self, images: Tensor, lungs: Tensor) -> Tensor:
        noise = torch.randn(images.shape, generator=self.generator).to(images)
        return images + self._uniform(images, 0, 0.03) * noise

    def _text(self, images: Tensor, lungs: Tensor) -> Tensor:
        """Burnt-in labels. Being the brightest thing in the picture, they also dim the rest."""
        y, x = _coordinates(images, images.shape[-2:])
        across = (x - self._uniform(images, -1, 1)).abs() < self._uniform(images, 0.03, 0.2)
        down = (y - self._uniform(images, -1, 0.2)).abs() < self._uniform(images, 0.02, 0.08)
        letters = (self._field(images, 64) > self._uniform(images, -1, 0.5)).float()
        return torch.where(across & down & (lungs < 0.5), letters, images * self._uniform(images, 0.55, 1))

    def _borders(self, images: Tensor, lungs: Tensor) -> Tensor:
        """Collimation, mostly black, that stops short of the lungs."""
        y, x = _coordinates(images, images.shape[-2:])
        outside = torch.zeros_like(images, dtype=torch.bool)
        for side in (x, -x, y, -y):
            lung_edge = torch.where(lungs > 0.5, side, 0).amax((-2, -1), keepdim=True)
            outside |= side > lung_edge + self._uniform(images, 0.02, 0.5)
        return torch.where(outside, self._chance(images, 0.3) * self._uniform(images, 0, 1), images)

    def _draw(self) -> float:
        return float(torch.rand((), generator=self.generator))

    def _uniform(self, like: Tensor, low: float, high: float) -> Tensor:
        return (low + (high - low) * torch.rand(len(like), 1, 1, 1, generator=self.generator)).to(like)

    def _chance(self, like: Tensor, probability: float) -> Tensor:
        return (self._uniform(like, 0, 1) < probability).to(like)

    def _field(self, like: Tensor, cells: int) -> Tensor:
        """Smooth noise of about unit deviation, with `cells` bumps a side."""
        noise = torch.randn(len(like), 1, cells, cells, generator=self.generator).to(like)
        noise = F.interpolate(noise, (64, 64), mode="bicubic", align_corners=True)
        return F.interpolate(noise, like.shape[-2:], mode="bilinear")


def _coordinates(like: Tensor, size: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    y, x = (torch.linspace(-1, 1, length, device=like.device) for length in size)
    return y[:, None], x[None, :]


def _blur(images: Tensor, radius: float) -> Tensor:
    """Shrinking and enlarging again is far cheaper than a wide kernel. `radius` is a share of the side."""
    small = F.interpolate(images, (round(1 / radius),) * 2, mode="bilinear", antialias=True)
    return F.interpolate(F.avg_pool2d(small, 3, 1, 1, count_include_pad=False), images.shape[-2:], mode="bilinear")
