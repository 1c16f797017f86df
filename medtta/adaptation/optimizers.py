"""One step of PyTorch's optimisers, on a state that the caller keeps. Their classes take a second to import."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

OptimizerState = dict[Tensor, dict[str, Tensor]]
"""Each weight's slots, by PyTorch's names for them."""


@torch.no_grad()
def adam_step(
    weights: Iterable[Tensor], state: OptimizerState, rate: float, beta1: float = 0.9, beta2: float = 0.999
) -> None:
    weights, gradients = _with_gradients(weights)
    for weight in (it for it in weights if it not in state):
        moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
        state[weight] = moments | {"step": torch.zeros((), device=weight.device)}
    means, squares, steps = ([state[it][name] for it in weights] for name in ("exp_avg", "exp_avg_sq", "step"))
    options: dict[str, Any] = {"beta1": beta1, "beta2": beta2, "eps": 1e-8, "weight_decay": 0}
    adam(weights, gradients, means, squares, [], steps, fused=True, lr=rate, amsgrad=False, maximize=False, **options)


@torch.no_grad()
def sgd_step(weights: Iterable[Tensor], state: OptimizerState, rate: float, momentum: float) -> None:
    weights, gradients = _with_gradients(weights)
    buffers = [state.setdefault(it, {"momentum_buffer": torch.zeros_like(it)})["momentum_buffer"] for it in weights]
    plain = {"dampening": 0, "nesterov": False, "weight_decay": 0, "maximize": False}
    sgd(weights, gradients, buffers, lr=rate, momentum=momentum, **plain)  # type: ignore[arg-type]


def _with_gradients(weights: Iterable[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    gradients = {weight: weight.grad for weight in weights if weight.grad is not None}
    return list(gradients), list(gradients.values())
