"""The steps of nnU-Net's preprocessing that MONAI lacks."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import Resized
from scipy import ndimage

from medtta.transforms.dictionary import EachKey

__all__ = ["NormalizeExposedd", "ResampleToPland"]

NEAR_SCALE = 2


class NormalizeExposedd(EachKey):
    """Z-scores, over all but the black that reaches the picture's edge. That stays 0."""

    def __init__(self, keys: KeysCollection, *, allow_missing_keys: bool = False) -> None:
        super().__init__(keys, _normalised, allow_missing_keys)


def _normalised(image: MetaTensor) -> MetaTensor:
    values = image.as_tensor()
    exposed = torch.from_numpy(ndimage.binary_fill_holes((values != 0).any(0).cpu().numpy())).to(image.device)
    inside = values[:, exposed]
    return (image - inside.mean()) / inside.std(correction=0).clamp_min(1e-8) * exposed


class ResampleToPland(Resized):
    """To the `spacing` that the model was trained at, or without one pixel for pixel.

    A picture that would then be over twice or under half the size of the training set's `usual_size` is brought to
    that instead. nnU-Net itself would show a model of 512 px a 3,000 px film as it is, and get nonsense.
    """

    def __init__(self, keys: KeysCollection, usual_size: Sequence[float], spacing: Sequence[float] = ()) -> None:
        super().__init__(keys, (-1, -1))
        self.usual_size, self.spacing = tuple(usual_size), tuple(spacing)

    @property
    def min_side(self) -> int:
        """A picture that is decoded at this size gives the same input as the whole one."""
        return math.ceil(1.2 * NEAR_SCALE * max(self.usual_size))

    def __call__(self, data: Mapping[Hashable, Any], lazy: bool | None = None) -> dict[Hashable, Any]:
        resampled = dict(data)
        for key in self.key_iterator(data):
            size = np.array(data[key].shape[1:], float)
            size *= np.divide(np.asarray(data[key].pixdim[:2]), self.spacing) if self.spacing else 1
            scale = math.sqrt(size.prod() / math.prod(self.usual_size))
            size /= 1 if 1 / NEAR_SCALE <= scale <= NEAR_SCALE else scale
            step = Resized(key, size.round().clip(1).astype(int).tolist(), mode="bicubic")
            if data[key].shape[1] > NEAR_SCALE * size[0]:
                step = Resized(key, step.resizer.spatial_size, mode="area")
            resampled = step(resampled)
        return resampled

    def inverse(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        undone = {
            key: self.resizer.inverse_transform(data[key], data[key].pop_applied_operation())
            for key in self.key_iterator(data)
        }
        return {**data, **undone}
