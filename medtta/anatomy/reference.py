"""What the shipped weights see in a radiograph, whichever model makes its mask."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor, nn

from medtta.anatomy.view_check import View, check_view
from medtta.imaging.field_of_view import FieldOfView
from medtta.imaging.ranges import unit_range
from medtta.imaging.test_time_augmentation import Framing
from medtta.models.loading import Model, load_model


@dataclass(frozen=True)
class Findings:
    view: View
    lungs: Tensor
    """A (1, H, W) lung logit that covers the picture."""

    @property
    def refusal(self) -> str:
        return self.view.refusal()


@cache
def _shipped(device: torch.device) -> Model:
    with torch.inference_mode(False):
        model = load_model()
        for layer in model.network.to(device).modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.running_mean = layer.running_var = None
        return model


@torch.no_grad()
def examine(picture: Tensor, device: torch.device) -> Findings:
    model, part = _shipped(device), FieldOfView.of(picture)
    inputs, _ = model.preprocessing(255 * unit_range(part.cut(picture)[0].float()).cpu().numpy())
    logits = Framing(mirror=True).through(model.network, inputs[None].to(device))
    return Findings(check_view(picture), part.restore(model.classes.lung_logit(logits)[0].cpu()))
