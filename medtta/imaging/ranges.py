"""Grey ranges."""

from torch import Tensor


def unit_range(images: Tensor) -> Tensor:
    """Scale each channel of each image to run from 0 to 1."""
    low = images.amin((-2, -1), keepdim=True)
    return (images - low) / (images.amax((-2, -1), keepdim=True) - low).clamp_min(1e-6)
