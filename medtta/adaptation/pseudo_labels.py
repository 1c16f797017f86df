"""Pseudo-labels for `auto`: the reference's lungs, in the model's own convention and classes."""

import torch
from torch import Tensor
from torch.nn import functional as F

from medtta.anatomy.organs import with_organs
from medtta.anatomy.post_processing import post_process
from medtta.anatomy.reference import VISIBLE, WHOLE
from medtta.imaging.dice import dice
from medtta.models.outputs import OutputClasses


def behind_heart_evidence(masks: Tensor, anatomy: Tensor) -> Tensor:
    """How much of the area behind the heart (N, 1, H, W) masks cover, and how much there is, summed over pictures.

    A picture counts only as far as its mask is right elsewhere, since a failing model spills or misses there too.
    """
    visible, whole = anatomy[:, [VISIBLE]] > 0, anatomy[:, [WHOLE]] > 0
    behind = whole & ~visible
    weights = dice(masks & ~behind, visible) ** 20
    return torch.stack([(weights * part.float().mean((2, 3))).sum() for part in (masks & behind, behind)])


def pseudo_labels(own_logits: Tensor, lung_logit: Tensor, classes: OutputClasses) -> Tensor:
    """Probabilities of the model's channels, with these lungs. Whatever lies over them stays as the model saw it."""
    return classes.probabilities(with_organs(classes, own_logits, post_process(lung_logit[0])[None]))


def pseudo_label_loss(logits: Tensor, labels: Tensor, classes: OutputClasses) -> Tensor:
    """Cross-entropy over all classes, and Dice over the lungs and over other anatomy, which may be small."""
    if classes.is_sigmoid(logits):
        loss = F.binary_cross_entropy_with_logits(logits, labels) * logits.shape[1]
    else:
        loss = -(labels * logits.log_softmax(1)).sum(1).mean()
    if classes.has_lungs:
        lungs = labels[:, classes.mask_channels(logits)].sum(1, keepdim=True).clamp(max=1)
        loss = loss + 1 - dice(classes.mask_logit(logits).sigmoid(), lungs, smoothing=1).mean()
    if others := [it.channel for it in classes.others if it.kind in ("heart", "anatomy")]:
        loss = loss + 1 - dice(classes.probabilities(logits)[:, others], labels[:, others], smoothing=1).mean()
    return loss
