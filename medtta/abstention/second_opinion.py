"""A second opinion on where the lungs are, from the shipped model as it was trained.

It only ever judges a mask: nothing of it reaches a mask, or a scanner's state. It sees the picture mirrored, and
normalises by the picture's own statistics, so that it errs differently even when the first opinion is the same model's.
"""

from functools import cache

import torch
from torch import Tensor

from medtta.adaptation.adabn import AdaBNAdapter
from medtta.adaptation.views import Framing
from medtta.borders import Exposed
from medtta.networks.loading import load_model
from medtta.networks.preprocessing import Preprocessing
from medtta.prior import unit_range


@cache
def _shipped(device: torch.device) -> tuple[Preprocessing, AdaBNAdapter]:
    with torch.inference_mode(False):
        model = load_model()
        return model.preprocessing, AdaBNAdapter(model.network.to(device), head=model.head, statistics="image")


def second_opinion(image: Tensor, device: torch.device) -> Tensor:
    """A (1, H, W) lung logit that covers the upright (C, H, W) picture."""
    preprocessing, adapter = _shipped(device)
    part = Exposed.of(image)
    inputs, _ = preprocessing(255 * unit_range(part.cut(image)[0].float()).cpu().numpy())
    logits = Framing(mirror=True).through(adapter.predict, inputs[None].to(device))
    return part.restore(adapter.head.lung_logit(logits)[0].cpu())
