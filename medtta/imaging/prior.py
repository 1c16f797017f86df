"""The threshold prior: where a radiograph's own grey values say that the lungs may be."""

import numpy as np
import torch
from skimage.filters import threshold_otsu
from torch import Tensor
from torch.nn import functional as F

from medtta.imaging.ranges import unit_range

GRID = 64
BLACK = 0.04
AIR = 0.1
SOFTNESS = 0.05


def threshold_prior(images: Tensor) -> Tensor:
    """From 0 to 1, how dark a pixel is while lying inside the body, for (N, C, H, W) images in any axis order.

    Dark is below Otsu's threshold of the picture's centre. Air and black borders are dark too, but lack bright
    tissue on both sides.
    """
    grey = unit_range(F.adaptive_avg_pool2d(images[:, :1].float(), GRID))
    thresholds = grey.new_tensor([_otsu(picture) for picture in grey.detach().cpu().numpy()])
    bright = torch.sigmoid((grey - thresholds.view(-1, 1, 1, 1)) / SOFTNESS)
    enclosed = torch.maximum(_between(bright, -1), _between(bright, -2))
    return F.interpolate((1 - bright) * enclosed, images.shape[-2:], mode="bilinear")


def _otsu(grey: np.ndarray) -> float:
    centre = grey[0, GRID // 5 : -GRID // 5, GRID // 5 : -GRID // 5]
    exposed = centre[centre > BLACK]
    return float(threshold_otsu(exposed, nbins=64)) if exposed.size and np.ptp(exposed) > 1e-3 else 0.5


def _between(bright: Tensor, axis: int) -> Tensor:
    return torch.minimum(bright.cummax(axis).values, bright.flip(axis).cummax(axis).values.flip(axis))


def outside_body(images: Tensor) -> Tensor:
    """True for air and black borders: pixels with only black between them and the picture's left or right side."""
    grey = unit_range(F.adaptive_avg_pool2d(images[:, :1].float(), GRID))
    without_lines = F.max_pool2d(-F.max_pool2d(-grey, 3, 1, 1), 3, 1, 1)
    return F.interpolate(_between(without_lines, -1), images.shape[-2:], mode="bilinear") < AIR
