"""The losses of source training: the task's, on partly labelled pictures, and the one that trains ITTA's f_w."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from medtta.imaging.dice import dice


def class_logits(logits: Tensor, classes: int) -> Tensor:
    """Each class's log-odds, from one sigmoid a class or from a softmax with the background first."""
    if logits.shape[1] == classes:
        return logits
    rivals = [torch.cat([logits[:, :own], logits[:, own + 1 :]], 1).logsumexp(1) for own in range(1, classes + 1)]
    return logits[:, 1:] - torch.stack(rivals, 1)


def labelled_dice(predicted: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """(N, classes) soft Dice over the labelled pixels, and 1 for each class of a picture that is mostly labelled."""
    labelled, labels = (~labels.isnan()).float(), labels.nan_to_num()
    return dice(predicted * labelled, labels, smoothing=1), (labelled.mean((2, 3)) > 0.6).float()


def task_loss(logits: Tensor, labels: Tensor, class_weights: Tensor) -> Tensor:
    """Dice plus cross-entropy. Labels that are NaN add nothing."""
    logits = class_logits(logits, labels.shape[1])
    overlap, counted = labelled_dice(logits.sigmoid(), labels)
    labelled = (~labels.isnan()).float()
    cross_entropy = F.binary_cross_entropy_with_logits(logits, labels.nan_to_num(), labelled, reduction="none")
    losses = (1 - overlap) * counted + cross_entropy.mean((2, 3))
    return (losses.mean(0) * class_weights).sum() / class_weights.sum()


def misalignment(network: nn.Module, task: Tensor, consistency: Tensor) -> Tensor:
    """Mean squared difference of the two losses' standardised gradients, differentiable with respect to f_w."""
    weights = [weight for weight in network.parameters() if weight.requires_grad]
    of_consistency = torch.autograd.grad(consistency, weights, create_graph=True, allow_unused=True)
    extractor = [weight for weight, gradient in zip(weights, of_consistency, strict=True) if gradient is not None]
    of_task = torch.autograd.grad(task, extractor, retain_graph=True)
    return F.mse_loss(_standardised(of_consistency), _standardised(of_task))


def _standardised(gradients: Sequence[Tensor | None]) -> Tensor:
    flat = torch.cat([gradient.flatten() for gradient in gradients if gradient is not None])
    return (flat - flat.mean()) / (flat.var() + 1e-24).sqrt()
