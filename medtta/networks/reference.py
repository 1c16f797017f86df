"""The shipped network: one TIG-UNet++ that knows five classes, and the ways to read them out."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from medtta.networks.tig_unet import TIGUNetPlusPlus

CLASSES = ("lung", "right lung", "left lung", "heart", "lung including behind the heart")
LUNG, RIGHT, LEFT, HEART, WHOLE_LUNG = range(len(CLASSES))
READOUTS = {"lungs": ("background", "lung"), "anatomy": ("background", "right lung", "left lung", "heart")}


class ReferenceNetwork(TIGUNetPlusPlus):
    """Trained with a sigmoid for each of `CLASSES`. It gives logits for a softmax over one of `READOUTS`."""

    def __init__(self, *, readout: str = "lungs", **options: Any) -> None:
        super().__init__(out_channels=len(CLASSES), **options)
        self.readout = readout

    def forward(self, x: Tensor) -> Tensor:
        return self.read_out(super().forward(x))

    def read_out(self, logits: Tensor) -> Tensor:
        """Either way, the odds of lung against all else are the `lung` class's own."""
        lung, heart, side = logits[:, LUNG], logits[:, HEART], logits[:, RIGHT] - logits[:, LEFT]
        if self.readout == "lungs":
            return torch.stack([torch.zeros_like(lung), lung], 1)
        # Each is a log-sigmoid, which ONNX would compute in two steps, and so round to minus infinity.
        right, left = lung - F.softplus(-side), lung - F.softplus(side)
        return torch.stack([-F.softplus(heart), right, left, -F.softplus(-heart)], 1)
