"""Grey ranges."""

import torch
from skimage.exposure import match_histograms
from torch import Tensor

from medtta.imaging.phantoms import chest


def unit_range(images: Tensor) -> Tensor:
    """Scale each channel of each image to run from 0 to 1."""
    low = images.amin((-2, -1), keepdim=True)
    return (images - low) / (images.amax((-2, -1), keepdim=True) - low).clamp_min(1e-6)


def with_usual_tone(images: Tensor) -> Tensor:
    """A (1, C, H, W) picture in its own range, with a drawn chest's histogram. Channels such as a guide stay."""
    grey, unit = images[0, 0], unit_range(images)
    matched = grey.new_tensor(match_histograms(grey.cpu().numpy(), chest(0, (64, 64))[0]))
    toned = torch.lerp(images.amin((2, 3), keepdim=True), images.amax((2, 3), keepdim=True), unit_range(matched))
    is_picture = (unit - unit[:, :1]).abs().amax((2, 3), keepdim=True) < 0.01
    return torch.where(is_picture, toned, images)
