"""Fitting the input transform's numbers to a frozen network, with its gradients or without."""

from collections.abc import Callable

import torch
from torch import Tensor

from medtta.adaptation.optimizers import OptimizerState, adam_step
from medtta.imaging.input_transform import PARTS

BATCH = 4
LEARNING_RATE = 0.12
BETAS = {"beta1": 0.7, "beta2": 0.99}
CHECKED = 16
LONGEST_GRADIENT = 0.3
PROBES, PROBE_LENGTH = 3, 0.25
"""Without gradients, a step tries so many random directions, each this far both ways."""

Loss = Callable[[Tensor, list[int]], Tensor]  # From the numbers, and the places of a batch's pictures


def fit_numbers(
    numbers: Tensor,
    state: OptimizerState,
    loss: Loss,
    count: int,
    steps: int,
    rate: float,
    generator: torch.Generator,
    has_gradients: bool,
    progress: Callable[[int, int], object],
) -> None:
    """On `count` pictures. The learning rate starts at `rate` of its peak, and falls to zero."""
    size, start = min(BATCH, count), numbers.detach().clone()
    order = torch.cat([torch.randperm(count, generator=generator) for _ in range(steps * size // count + 1)])
    for step, batch in enumerate(order[: steps * size].view(steps, size).tolist()):
        if has_gradients:
            (numbers.grad,) = torch.autograd.grad(loss(numbers, batch), numbers)
        else:
            numbers.grad = _probed_gradient(numbers, loss, batch, generator)
        if torch.nn.utils.clip_grad_norm_(numbers, LONGEST_GRADIENT).isfinite():
            adam_step([numbers], state, LEARNING_RATE * rate * (size / BATCH) ** 0.5 * (1 - step / steps), **BETAS)
        progress(1, steps)
    numbers.grad = None
    if steps:
        _check_the_frame(numbers, start, loss, count)


@torch.no_grad()
def _check_the_frame(numbers: Tensor, start: Tensor, loss: Loss, count: int) -> None:
    """A network's gradient for a shift or a zoom is mostly noise, and can lead astray. Go back if that is better."""
    batches = [it.tolist() for it in torch.arange(min(count, CHECKED)).split(BATCH)]
    tried = [torch.cat([start.lerp(numbers, way)[: PARTS[0]], numbers[PARTS[0] :]]) for way in (1, 0.5, 0)]
    numbers.copy_(min(tried, key=lambda it: float(sum(loss(it, batch) for batch in batches))))


def passes_gradients(network: Callable[[Tensor], Tensor], image: Tensor) -> bool:
    """An ONNX file doesn't, nor does TorchScript that was optimised for inference."""
    try:
        torch.autograd.grad(network(image := image.clone().requires_grad_()).sum(), image)
    except RuntimeError:
        return False
    return True


@torch.no_grad()
def _probed_gradient(numbers: Tensor, loss: Loss, batch: list[int], generator: torch.Generator) -> Tensor:
    """Simultaneous perturbation (Spall, 1992). Each picture has its own direction, to average out more noise."""
    slopes = []
    for place in batch * max(PROBES // len(batch), 1):
        direction = (2 * torch.randint(2, numbers.shape, generator=generator) - 1).to(numbers)
        ahead, behind = (loss(numbers + sign * PROBE_LENGTH * direction, [place]) for sign in (1, -1))
        slopes.append(direction * (ahead - behind) / (2 * PROBE_LENGTH))
    return torch.stack(slopes).mean(0)
