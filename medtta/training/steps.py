"""One training step: plain, or with ITTA's learnable consistency loss."""

from collections.abc import Sequence
from typing import Any

import torch
from monai.losses import DiceCELoss
from torch import Tensor, nn
from torch.nn import functional as F

from medtta.devices import mixed_precision
from medtta.networks.itta import consistency_loss, two_styles
from medtta.networks.outputs import Head, main_output

_dice_and_cross_entropy = DiceCELoss(include_background=False, softmax=True)


def task_loss(output: Any, lungs: Tensor) -> Tensor:
    logits = Head().classes(main_output(output, lungs.shape[-2:]))
    return _dice_and_cross_entropy(logits, torch.cat([1 - lungs, lungs], 1))


def descend(loss: Tensor, optimizer: torch.optim.Optimizer) -> float:
    parameters = optimizer.param_groups[0]["params"]
    optimizer.zero_grad()
    loss.backward(inputs=parameters)
    nn.utils.clip_grad_norm_(parameters, 2.0)
    optimizer.step()
    return loss.item()


def plain_step(network: nn.Module, optimizer: torch.optim.Optimizer, images: Tensor, lungs: Tensor) -> float:
    with mixed_precision(images.device):
        output = network(images)
    return descend(task_loss(output, lungs), optimizer)


def itta_losses(
    network: nn.Module,
    blocks: Sequence[nn.Module],
    learned: nn.Module | None,
    images: Tensor,
    lungs: Tensor,
    generator: torch.Generator,
) -> tuple[Tensor, Tensor]:
    """The task loss on both styles, and the consistency loss between them."""
    outputs, (z, restyled) = two_styles(network, blocks, images, generator)
    return task_loss(outputs[0], lungs) + task_loss(outputs[1], lungs), consistency_loss(z, restyled, learned)


def misalignment(network: nn.Module, task: Tensor, consistency: Tensor) -> Tensor:
    """Mean squared difference of the two losses' standardised gradients, differentiable with respect to f_w."""
    weights = list(network.parameters())
    of_consistency = torch.autograd.grad(consistency, weights, create_graph=True, allow_unused=True)
    extractor = [weight for weight, gradient in zip(weights, of_consistency, strict=True) if gradient is not None]
    of_task = torch.autograd.grad(task, extractor, retain_graph=True)
    return F.mse_loss(_standardised(of_consistency), _standardised(of_task))


def _standardised(gradients: Sequence[Tensor | None]) -> Tensor:
    flat = torch.cat([gradient.flatten() for gradient in gradients if gradient is not None])
    return (flat - flat.mean()) / (flat.var() + 1e-24).sqrt()
