"""Self-training: learn to find, under strong perturbation, the lungs that were found without it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from medtta.devices import mixed_precision
from medtta.imaging.augmentation import Augment
from medtta.imaging.dice import dice
from medtta.imaging.ranges import unit_range

BATCH = 4
LEARNING_RATE = 1.5e-3
WARM_UP_STEPS = 5
WARP = 0.8
TRIALS = 16

LungLogit = Callable[[Tensor], Tensor]


def perturbed(images: Tensor, masks: Tensor, augment: Augment) -> tuple[Tensor, Tensor]:
    """Perturb a network's inputs, of any range. Channels that aren't the picture, such as a guide, only move."""
    low, high, unit = images.amin((2, 3), keepdim=True), images.amax((2, 3), keepdim=True), unit_range(images)
    is_picture = (unit - unit[:, :1]).abs().amax((2, 3), keepdim=True) < 0.01
    unit, masks = augment.geometry(unit, masks.float(), images.shape[-2:], WARP)
    return torch.lerp(low, high, torch.where(is_picture, augment.appearance(unit[:, :1], masks), unit)), masks


@torch.no_grad()
def robustness(predict: LungLogit, images: Tensor, masks: Tensor, seed: int) -> float:
    """Mean Dice on a fixed set of perturbed copies."""
    chosen, augment = torch.arange(TRIALS) % len(images), Augment(seed)
    batches = (perturbed(images[batch], masks[batch], augment) for batch in chosen.split(BATCH))
    return float(torch.cat([dice(predict(inputs) > 0, wanted) for inputs, wanted in batches]).mean())


def self_train(
    predict: LungLogit, weights: Sequence[Tensor], images: Tensor, masks: Tensor, steps: int, seed: int
) -> None:
    """Train `weights` in place. They end as a running average that starts from, and so stays near, where they began."""
    augment, average = Augment(seed), [weight.detach().clone() for weight in weights]
    optimizer = torch.optim.Adam([weight.requires_grad_() for weight in weights], betas=(0.9, 0.99), fused=True)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min((step + 1) / WARM_UP_STEPS, 1)
        chosen = torch.randint(len(images), (BATCH,), generator=augment.generator)
        inputs, wanted = perturbed(images[chosen], masks[chosen], augment)
        with mixed_precision(images.device):
            logit = predict(inputs)
        (F.binary_cross_entropy_with_logits(logit, wanted) - dice(logit.sigmoid(), wanted).mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        for mean, weight in zip(average, weights, strict=True):
            mean.lerp_(weight.detach(), min(3 / steps, 1))
    for mean, weight in zip(average, weights, strict=True):
        weight.requires_grad_(False).copy_(mean)
