"""Is this an upright frontal chest? A small classifier answers from the pixels alone.

It is independent of the segmentation model, which draws lungs on anything, and adaptation can't sway it.
"""

from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from medtta.imaging.field_of_view import FieldOfView
from medtta.imaging.ranges import unit_range

WEIGHTS = Path(__file__).parents[1] / "weights" / "view_check.safetensors"
SIDE = 96
VIEWS = ("frontal", "rotated", "upside down", "negative", "other")
_REASONS = {
    "rotated": "the chest looks rotated",
    "upside down": "the chest looks upside down",
    "negative": "the picture looks like a negative",
    "other": "the picture does not look like a frontal chest",
    "blank": "the picture is blank",
}
SURE = 0.5
SURE_AGAINST_HEADER = 0.95


@dataclass(frozen=True)
class View:
    name: str
    """The likeliest of `VIEWS` other than frontal, or `blank`."""
    frontal: float
    """The probability of an upright frontal chest."""

    def refusal(self, header_disagrees: bool = False) -> str:
        """Why no mask of this picture can be trusted; empty for an upright frontal chest."""
        return "" if self.frontal >= (SURE_AGAINST_HEADER if header_disagrees else SURE) else _REASONS[self.name]


def view_network() -> nn.Sequential:
    layers: list[nn.Module] = []
    for narrow, wide in pairwise((1, 16, 32, 48, 64)):
        for inputs, stride in ((narrow, 2), (wide, 1))[: 1 + (narrow > 1)]:
            layers += [nn.Conv2d(inputs, wide, 3, stride, 1, bias=False), nn.BatchNorm2d(wide), nn.ReLU()]
    head = [nn.Flatten(), nn.Dropout(0.2), nn.Linear(64 * (SIDE // 16) ** 2, 32), nn.ReLU(), nn.Linear(32, len(VIEWS))]
    return nn.Sequential(*layers, *head)


def view_input(images: Tensor) -> Tensor:
    small = unit_range(F.interpolate(images[:, :1].float(), (SIDE, SIDE), mode="bilinear", antialias=True))
    return (small - small.mean((2, 3), keepdim=True)) / (small.std((2, 3), keepdim=True) + 1e-3)


@cache
def _trained() -> nn.Module:
    with torch.device("meta"):  # Initialising weights would draw from the caller's random stream.
        network = view_network()
    network.load_state_dict(safetensors.torch.load_file(WEIGHTS), assign=True)
    return network.eval()


@torch.no_grad()
def check_view(image: Tensor) -> View:
    """Judge one (C, H, W) picture, rows first, of any size and range."""
    if not image[0].amax() > image[0].amin():
        return View("blank", 0.0)
    small = view_input(FieldOfView.of(image).cut(image)[None]).cpu()
    with torch.autocast("cpu", enabled=False):
        chances = _trained()(torch.cat([small, small.flip(-1)])).mean(0).softmax(0)
    return View(VIEWS[1 + int(chances[1:].argmax())], float(chances[0]))
