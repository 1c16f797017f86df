"""A picture as another scanner would have made it: framed around its chest, with other sharpness and tone.

Fifteen numbers say how. Every step passes gradients to them.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from medtta.imaging.framing import DROP, HEIGHT, WIDTH
from medtta.imaging.ranges import unit_range

BANDS = {256: 0.012, 85: 0.025, 32: 0.04, 11: 0.09}
"""Detail lies between blurs of so many cells a side. Each band's deviation is first made that of a usual film."""
RAMPS = (-1.0, 0.0, 0.0, 0.0, 0.0, -2.0)
"""The logarithm of each slope of the usual tone curve. The first and last lie beyond the chest's range."""
PARTS = (3, len(BANDS), len(RAMPS), 2)
"""How many numbers go to the frame, the detail, the tone curve, and the gain and offset."""
NUMBERS = sum(PARTS)
BEYOND = 0.5
INNER, SAMPLED = 0.9, 48


class Chest(NamedTuple):
    """A box around both lungs, on a picture that runs from -1 to 1 both ways. The default frames all of it."""

    x: float = 0.0
    y: float = -2 * DROP / HEIGHT
    half_width: float = 1 / WIDTH
    half_height: float = 1 / HEIGHT
    tilt: float = 0.0


def transformed(images: Tensor, chests: Tensor, numbers: Tensor, normalises_each: bool = True) -> tuple[Tensor, Tensor]:
    """From (N, C, H, W) inputs, with a `Chest` and `NUMBERS` numbers for each. Zeros give a usual film.

    Args:
        levels_each: first give each picture the same range and sharpness. Without this, and with the default `Chest`,
            zeros change nothing.

    Returns:
        The new inputs, and the (N, 2, 3) affine from each to its picture, for `back_on_picture`.
    """
    frame, detail, curve, levels = numbers.split(PARTS, 1)
    affines, unit = _affines(chests, frame), unit_range(images)
    framed = in_frame(unit, affines)
    in_chest = partial(_sampled, grid=_grid(_chest_in_frame(frame.detach()), (SAMPLED, SAMPLED)))
    if normalises_each:
        grey = _toned(
            _sharpened(_stretched(framed[:, :1], in_chest), detail, in_chest), curve + curve.new_tensor(RAMPS), 1
        )
    else:
        bent = framed[:, :1].clamp_min(1e-3) ** curve[:, :1, None, None].exp()
        grey = _toned(_sharpened(bent, detail), curve[:, 1:], 0)
    is_grey = (unit - unit[:, :1]).abs().amax((2, 3), keepdim=True) < 0.01  # Channels such as a guide only move.
    return _scaled_like(torch.where(is_grey, grey, framed), images, levels * 0.3, is_grey), affines


def in_frame(images: Tensor, affines: Tensor) -> Tensor:
    return F.grid_sample(images, _grid(affines, images.shape[-2:]), padding_mode="border", align_corners=False)


def back_on_picture(logits: Tensor, affines: Tensor, size: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Logits of the frames on their pictures' grid of `size`, and a mask of what the frames took in."""
    grid = _grid(_inverse(affines), size)
    inside = (grid[..., 0].abs() <= 1) & (grid[..., 1].abs() <= 1)
    return F.grid_sample(logits, grid, padding_mode="border", align_corners=False), inside[:, None]


def _affines(chests: Tensor, frame: Tensor) -> Tensor:
    x, y, half_width, half_height, tilt = chests.unbind(1)
    across, down = WIDTH * half_width * (0.3 * frame[:, 0]).exp(), HEIGHT * half_height * (0.3 * frame[:, 1]).exp()
    drop, sine, cosine = (2 * DROP + 0.3 * frame[:, 2]) * half_height, tilt.sin(), tilt.cos()
    rows = [cosine * across, sine * down, x + sine * drop, -sine * across, cosine * down, y + cosine * drop]
    return torch.stack(rows, 1).view(-1, 2, 3)


def _grid(affines: Tensor, size: tuple[int, ...]) -> Tensor:
    """As `affine_grid`, which is slower, and which autocast would round to bfloat16."""
    rows, columns = ((torch.arange(side, device=affines.device) * 2 + 1) / side - 1 for side in size)
    by_column, by_row, shift = affines[:, :2, :, None, None].unbind(2)
    return (by_column * columns + (by_row * rows[:, None] + shift)).permute(0, 2, 3, 1)


def _chest_in_frame(frame: Tensor) -> Tensor:
    """Its inner part. Borders and burnt-in labels lie outside that, and must not set the contrast."""
    return _inverse(_affines(frame.new_tensor([[0, 0, 1 / INNER, 1 / INNER, 0]]).expand(len(frame), -1), frame))


def _inverse(affines: Tensor) -> Tensor:
    return torch.cat([affines, affines.new_tensor([0, 0, 1]).expand(len(affines), 1, 3)], 1).inverse()


def _sampled(images: Tensor, grid: Tensor) -> Tensor:
    return F.grid_sample(images.detach(), grid, "nearest", "border", align_corners=False).flatten(1)


def _stretched(grey: Tensor, in_chest: Callable[[Tensor], Tensor]) -> Tensor:
    """So that the chest runs from 0 to 1. What lies far beyond that would only leave halos."""
    low, high = in_chest(grey).quantile(grey.new_tensor([0.01, 0.99]), dim=1)[..., None, None, None]
    return ((grey - low) / (high - low).clamp_min(1e-3)).clamp(-BEYOND, 1 + BEYOND)


def _sharpened(grey: Tensor, gains: Tensor, in_chest: Callable[[Tensor], Tensor] | None = None) -> Tensor:
    size, small, finer, result = grey.shape[-2:], grey, grey, grey
    for gain, (cells, usual) in zip(gains.unbind(1), BANDS.items(), strict=True):
        small = F.adaptive_avg_pool2d(small, (min(cells, size[0]), min(cells, size[1])))
        coarser = F.interpolate(_smoothed(small), size, mode="bilinear")
        band = finer - coarser
        factor = (0.7 * gain).exp() * (usual / in_chest(band).std(1).clamp_min(usual / 4) if in_chest else 1)
        result, finer = result + (factor - 1)[:, None, None, None] * band, coarser
    return result


def _smoothed(grey: Tensor) -> Tensor:
    """By the kernel 1, 2, 1 both ways."""
    padded = F.pad(grey, (1, 1, 1, 1), mode="replicate")
    rows = padded[..., :-2, :] + 2 * padded[..., 1:-1, :] + padded[..., 2:, :]
    return (rows[..., :-2] + 2 * rows[..., 1:-1] + rows[..., 2:]) / 16


def _toned(grey: Tensor, log_slopes: Tensor, beyond: int) -> Tensor:
    """A rising curve from 0 to 1, of straight ramps. So many of them lie `beyond` each end of the range 0 to 1."""
    starts = torch.arange(log_slopes.shape[1], device=grey.device)[:, None, None] - beyond
    ramps = (grey * (len(starts) - 2 * beyond) - starts).clamp(0, 1)
    return (ramps * log_slopes.softmax(1)[..., None, None]).sum(1, keepdim=True)


def _scaled_like(unit: Tensor, inputs: Tensor, levels: Tensor, is_grey: Tensor) -> Tensor:
    """In the range of the inputs; or standardised, if they were."""
    gain, offset = (it * is_grey for it in levels[..., None, None, None].unbind(1))
    deviation, mean = torch.std_mean(inputs, (2, 3), keepdim=True)
    if ((mean.abs() < 0.02) & ((deviation - 1).abs() < 0.02)).all():
        deviation, mean = torch.std_mean(unit, (2, 3), keepdim=True)
        return (unit - mean) / deviation.clamp_min(1e-3) * gain.exp() + offset
    black, white = inputs.amin((2, 3), keepdim=True), inputs.amax((2, 3), keepdim=True)
    return torch.lerp(black, white, 0.5 + (unit - 0.5) * gain.exp() + offset / 3)
