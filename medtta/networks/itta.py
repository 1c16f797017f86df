"""ITTA's parts (Chen et al., CVPR 2023), for any encoder-decoder: f_w, adaptive blocks and the style change."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from scipy.special import betaincinv
from torch import Tensor, nn

from medtta.networks.tig_unet import TIGUNetPlusPlus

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
    mean = features.mean((2, 3), keepdim=True).detach()
    deviation = (features.var((2, 3), keepdim=True) + 1e-6).sqrt().detach()
    shift, stretch = STYLE_JITTER * torch.randn(2, *mean.shape, generator=generator).to(mean)
    quantiles = torch.rand(len(features), 1, 1, 1, generator=generator)
    share = torch.from_numpy(betaincinv(MIX_CONCENTRATION, MIX_CONCENTRATION, quantiles.numpy())).to(mean)
    new_mean = torch.lerp(mean, mean.roll(1, 0), share) + shift * deviation
    new_deviation = torch.lerp(deviation, deviation.roll(1, 0), share) * stretch.exp()
    return (features - mean) / deviation * new_deviation + new_mean


def encoder_blocks(network: nn.Module, example: Tensor) -> list[tuple[nn.Module, int]]:
    """The last module at each resolution on the way down, with its channels. The last of them is the bottleneck."""
    ours = [module.encoder for module in network.modules() if isinstance(module, TIGUNetPlusPlus)]
    candidates = ours[0] if ours else network.modules()
    calls: list[tuple[nn.Module, torch.Size]] = []

    def note(module: nn.Module, _: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.ndim == 4 and output.shape[-1] > 1:
            calls.append((module, output.shape))

    with ExitStack() as hooks, torch.no_grad():
        for module in candidates:
            if module is not network and next(module.parameters(), None) is not None:
                hooks.enter_context(module.register_forward_hook(note))
        network(example)
    found: list[tuple[nn.Module, int]] = []
    side, has_risen = math.inf, False
    for module, shape in calls:
        if shape[-1] < side:
            side, has_risen = shape[-1], False
            found.append((module, shape[1]))
        elif shape[-1] > side:  # A nested decoder may run between two levels of the encoder.
            has_risen = True
        elif not has_risen:
            found[-1] = module, shape[1]
    return found


@contextmanager
def after(modules: Sequence[nn.Module], changes: Sequence[Callable[[Tensor], Any]]) -> Iterator[None]:
    """While open, pass each module's output through its change. A change that returns None only looks."""
    with ExitStack() as hooks:
        for module, change in zip(modules, changes, strict=True):
            hooks.enter_context(module.register_forward_hook(lambda _, __, output, f=change: f(output)))
        yield


def two_styles(
    network: nn.Module, blocks: Sequence[nn.Module], images: Tensor, generator: torch.Generator
) -> tuple[list[Any], list[Tensor]]:
    """The network's outputs, and the bottleneck features z and z', without and with a change of style."""
    features: list[Tensor] = []
    with after(blocks[-1:], [features.append]):
        plain = network(images)
    with after([blocks[0], blocks[-1]], [lambda h: mix_style(h, generator), features.append]):
        return [plain, network(images)], features
