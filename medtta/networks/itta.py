"""ITTA's parts (Chen et al., CVPR 2023), for any encoder-decoder: f_w, adaptive blocks and the style change."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from scipy.special import betaincinv
from torch import Tensor, nn

STYLE_JITTER = 0.3
MIX_CONCENTRATION = 0.1
"""MixStyle draws its mix from Beta(0.1, 0.1)."""


class ElementwiseStack(nn.Module):
    """Layers of ReLU(a * h + b), with one a and b a channel, starting at 1 and 0."""

    def __init__(self, channels: int, depth: int) -> None:
        super().__init__()
        self.a = nn.Parameter(torch.ones(depth, channels, 1, 1))
        self.b = nn.Parameter(torch.zeros(depth, channels, 1, 1))

    def forward(self, h: Tensor) -> Tensor:
        for a, b in zip(self.a, self.b, strict=True):
            h = torch.relu(a * h + b)
        return h


class LearnedLoss(ElementwiseStack):
    """f_w, which source training shapes so that the consistency loss pulls the way that the task loss does."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, depth=10)


class AdaptiveBlock(ElementwiseStack):
    """Sits after an encoder block at test time. Negative features pass by, so it starts as the identity after PReLU."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, depth=5)

    def forward(self, h: Tensor) -> Tensor:
        return super().forward(torch.relu(h)) + h.clamp(max=0)


def consistency_loss(z: Tensor, restyled: Tensor, learned: nn.Module | None) -> Tensor:
    difference = (z - restyled).float()
    return (difference if learned is None else learned(difference)).square().mean()


def mix_style(features: Tensor, generator: torch.Generator) -> Tensor:
    """MixStyle with the next image in the batch. Its statistics are jittered, so a batch of one changes too."""
    mean, deviation = _style(features)
    shift, stretch = STYLE_JITTER * torch.randn(2, *mean.shape, generator=generator).to(mean)
    quantiles = torch.rand(len(features), 1, 1, 1, generator=generator)
    share = torch.from_numpy(betaincinv(MIX_CONCENTRATION, MIX_CONCENTRATION, quantiles.numpy())).to(mean)
    new_mean = torch.lerp(mean, mean.roll(1, 0), share) + shift * deviation
    new_deviation = torch.lerp(deviation, deviation.roll(1, 0), share) * stretch.exp()
    return (features - mean) / deviation * new_deviation + new_mean


def restyled(features: Tensor, like: Tensor) -> Tensor:
    (mean, deviation), (new_mean, new_deviation) = _style(features), _style(like)
    return (features - mean) / deviation * new_deviation + new_mean


def _style(features: Tensor) -> tuple[Tensor, Tensor]:
    """Each image's and channel's mean and deviation."""
    variance, mean = torch.var_mean(features.detach(), (2, 3), keepdim=True)
    return mean, (variance + 1e-6).sqrt()


@contextmanager
def after(modules: Sequence[nn.Module], changes: Sequence[Callable[[Tensor], Any]]) -> Iterator[None]:
    """While open, pass each module's output through its change, in this order. One that returns None only looks."""
    with ExitStack() as hooks:
        for module, change in zip(modules, changes, strict=True):
            hooks.enter_context(module.register_forward_hook(lambda _, __, output, f=change: f(output)))
        yield


def with_features(network: nn.Module, block: nn.Module, images: Tensor) -> tuple[Any, Tensor]:
    """The network's output, and the block's. Sliding windows give the block's in several parts."""
    parts: list[Tensor] = []
    with after([block], [parts.append]):
        return network(images), torch.cat(parts)
