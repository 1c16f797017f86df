"""What a forward pass shows of a network that we know nothing about."""

import math
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from medtta.networks.tig_unet import TIGUNetPlusPlus


@dataclass
class Call:
    """One call of a module that gives a feature map."""

    module: nn.Module
    channels: int
    side: int
    joins_skip: bool
    """Its output is its input concatenated with something else."""
    in_decoder: bool = False
    """It enlarges its input, or is part of a module that does."""


def in_order_of_execution(layers: Iterable[nn.Module], network: nn.Module, example: Tensor) -> list[nn.Module]:
    """Layers that never run, such as those of training-only heads, are left out."""
    ran: dict[nn.Module, None] = {}
    with ExitStack() as hooks, torch.no_grad():
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(lambda module, _: ran.setdefault(module)))
        network(example)
    return list(ran)


def encoder_blocks(network: nn.Module, example: Tensor, width: int | None = None) -> list[tuple[nn.Module, int]]:
    """The last module at each resolution on the way down, with its channels. The last of them is the bottleneck.

    Args:
        width: the channels that stored weights were trained on. The bottleneck is then a layer of that width.
    """
    ours = [module.encoder for module in network.modules() if isinstance(module, TIGUNetPlusPlus)]
    calls = _trace(network, ours[0] if ours else network.modules(), example)
    found: list[Call] = []
    side, has_risen = math.inf, False
    for call in (call for call in calls if not call.joins_skip):
        if call.in_decoder or call.side > side:  # A nested decoder may run between two levels of the encoder.
            has_risen = True
        elif call.side < side:
            side, has_risen = call.side, False
            found.append(call)
        elif not has_risen:
            found[-1] = call
    if found and width not in (None, found[-1].channels):
        found[-1] = next((it for it in reversed(calls) if (it.side, it.channels) == (side, width)), found[-1])
    return [(call.module, call.channels) for call in found]


def _trace(network: nn.Module, modules: Iterable[nn.Module], example: Tensor) -> list[Call]:
    """In the order in which they end, so a module comes after its parts."""
    calls: list[Call] = []
    starts: list[int] = []

    def end(module: nn.Module, inputs: tuple, output: Any) -> None:
        start, maps = starts.pop(), [it for it in inputs if _is_map(it)]
        if not _is_map(output):
            return
        calls.append(Call(module, output.shape[1], output.shape[-1], any(_holds(output, it) for it in maps)))
        if any(it.shape[-1] < output.shape[-1] for it in maps):
            for call in calls[start:]:
                call.in_decoder = True

    with ExitStack() as hooks, torch.no_grad():
        for module in modules:
            if (
                module is not network
                and not isinstance(module, torch.jit.ScriptModule)
                and next(module.parameters(), None) is not None
            ):
                hooks.enter_context(module.register_forward_pre_hook(lambda *_: starts.append(len(calls))))
                hooks.enter_context(module.register_forward_hook(end))
        network(example)
    return calls


def _is_map(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 4 and value.shape[-1] > 1


def _holds(whole: Tensor, part: Tensor) -> bool:
    count = part.shape[1]
    return count < whole.shape[1] and (torch.equal(whole[:, :count], part) or torch.equal(whole[:, -count:], part))
