"""A second opinion on where the lungs are, from the shipped model as it was trained.

It only ever judges a mask: nothing of it reaches a mask, or a scanner's state. It sees the picture mirrored, so that it
is another view even when the first opinion is the shipped model's own.
"""

from functools import cache

import torch
from torch import Tensor

from medtta.adaptation.base import Adapter
from medtta.adaptation.views import Framing
from medtta.borders import Exposed
from medtta.networks.loading import load_model
from medtta.networks.preprocessing import Preprocessing
from medtta.prior import unit_range


@cache
def _shipped(device: torch.device) -> tuple[Preprocessing, Adapter]:
    with torch.inference_mode(False):
        model = load_model()
        return model.preprocessing, Adapter(model.network.to(device), head=model.head)


def second_opinion(image: Tensor, device: torch.device) -> Tensor:
    """A (1, H, W) lung logit that covers the upright (C, H, W) picture."""
    preprocessing, adapter = _shipped(device)
    part = Exposed.of(image)
    inputs, _ = preprocessing(255 * unit_range(part.cut(image)[0].float()).cpu().numpy())
    logits = Framing(mirror=True).through(adapter.predict, inputs[None].to(device))
    return part.restore(adapter.head.lung_logit(logits)[0].cpu())
