"""A radiograph made ready for the engine."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from medtta.adaptation.base import fingerprint
from medtta.anatomy.reference import Findings, examine
from medtta.models.preprocessing import Preprocessing


@dataclass(frozen=True)
class Case:
    picture: Tensor
    """The upright radiograph, (1, H, W), of any size and range. Masks and verdicts are about this."""
    image: Tensor
    """The network's upright input, (C, H, W), on its device."""
    placement: np.ndarray
    """Where `image` lies on `picture`."""
    findings: Findings

    @classmethod
    def of_radiograph(cls, pixels: np.ndarray, preprocessing: Preprocessing, device: torch.device) -> "Case":
        """From grey values of 0 to 255, rows first."""
        picture = torch.from_numpy(pixels)[None]
        image, placement = preprocessing(pixels)
        return cls(picture, image.nan_to_num().to(device), placement, examine(picture, device))

    @classmethod
    def of_input(cls, image: Tensor) -> "Case":
        """From an upright input that the caller has preprocessed."""
        picture = image[:1].detach().float().cpu()
        return cls(picture, image, np.eye(3), examine(picture, image.device))

    @cached_property
    def fingerprint(self) -> int:
        return fingerprint(self.image)
