"""`AddThresholdGuide`: the threshold prior as one more input channel."""

import torch
from monai.config import KeysCollection
from monai.transforms import Transform
from torch import Tensor

from medtta.imaging.prior import threshold_prior
from medtta.transforms.dictionary import EachKey

__all__ = ["AddThresholdGuide", "AddThresholdGuided"]


class AddThresholdGuide(Transform):
    """Append a channel from 0 to 1 that marks what is dark and inside the body: (C, H, W) to (C + 1, H, W).

    Example:
        >>> Compose([LoadRadiograph(), Resize((256, 256)), ScaleIntensity(), AddThresholdGuide()])
    """

    def __call__(self, data: Tensor) -> Tensor:
        image = torch.as_tensor(data)
        if image.ndim != 3:
            raise ValueError(f"expected one picture of shape (C, H, W), got {tuple(image.shape)}")
        return torch.cat([image, threshold_prior(image.as_subclass(Tensor)[None])[0]])


class AddThresholdGuided(EachKey):
    """Dictionary wrapper of `AddThresholdGuide`."""

    def __init__(self, keys: KeysCollection, *, allow_missing_keys: bool = False) -> None:
        super().__init__(keys, AddThresholdGuide(), allow_missing_keys)
