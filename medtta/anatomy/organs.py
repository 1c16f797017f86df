"""The lungs and the heart among a model's classes. Whatever else it segments may lie over them.

`anatomy` is the reference's (N, 3, H, W) logits, on the grid of the model's.
"""

import torch
from torch import Tensor

from medtta.anatomy.reference import VISIBLE
from medtta.imaging.geometry import OUTSIDE_LOGIT
from medtta.models.outputs import OutputClasses
from medtta.models.structures import Structure


def heart_of(classes: OutputClasses) -> Structure | None:
    return next((it for it in classes.structures if it.kind == "heart"), None)


def whole_mask(classes: OutputClasses, logits: Tensor, anatomy: Tensor) -> Tensor:
    """The (N, 1, H, W) logit of `masks/`. Under a clavicle or an opacity, the reference says whether there is lung."""
    own = classes.mask_logit(logits)
    if not (classes.has_lungs and classes.overlying):
        return own
    covered = classes.logit_of(logits, [it.channel for it in classes.overlying]).sigmoid()
    hidden = covered * anatomy[:, [VISIBLE]].sigmoid()
    return (own.sigmoid().maximum(hidden) if classes.is_sigmoid(logits) else own.sigmoid() + hidden).logit(1e-6)


def layers(classes: OutputClasses, logits: Tensor, anatomy: Tensor) -> Tensor:
    """`whole_mask`, then a logit for each structure, which is above zero where that structure is.

    Lung classes only share the mask out: each is set against the other lung classes alone.
    """
    found = [mask := whole_mask(classes, logits, anatomy)]
    for it in classes.structures:
        own, channels = logits[:, [it.channel]], set(range(logits.shape[1])) - {it.channel}
        lungs = channels.intersection(classes.lungs)
        rivals = sorted(lungs if it.is_lung else channels - lungs if it.is_known else channels)
        if rivals and not it.may_overlap:
            own = own - logits[:, rivals].amax(1, keepdim=True)
        found.append(own.minimum(-mask) if it.kind == "heart" and lungs and not it.may_overlap else own)
    if classes.structures and not classes.has_lungs:
        found[0] = torch.stack(found[1:]).amax(0)
    return torch.cat(found, 1)


def with_organs(classes: OutputClasses, logits: Tensor, lungs: Tensor | None, heart: Tensor | None = None) -> Tensor:
    """`logits` with these (N, 1, H, W) logits of the lungs and the heart. Every other class keeps its probability."""
    own_heart = heart_of(classes)
    if classes.is_sigmoid(logits) or not classes.others:
        logits = logits.clone() if lungs is None else classes.with_mask_logit(logits, lungs)
        if own_heart and heart is not None:
            logits[:, [own_heart.channel]] = heart
        return logits

    chances = logits.softmax(1)
    left = free = (1 - chances[:, [it.channel for it in classes.overlying]].sum(1, keepdim=True)).clamp_min(1e-6)
    if classes.lungs:
        channels = list(classes.lungs)
        lungs = (chances[:, channels].sum(1, keepdim=True) / free).logit(1e-6) if lungs is None else lungs
        chances[:, channels], left = free * lungs.sigmoid() * logits[:, channels].softmax(1), free * (-lungs).sigmoid()
    if own_heart:
        share = (chances[:, [own_heart.channel]] if heart is None else free * heart.sigmoid()).minimum(left)
        chances[:, [own_heart.channel]], left = share, left - share
    chances[:, [_background(classes, logits)]] = left
    return chances.clamp_min(1e-9).log()


def empty_like(classes: OutputClasses, logits: Tensor) -> Tensor:
    """(C, 1, 1) logits of a place where the model has no class."""
    empty = logits.new_zeros(logits.shape[1], 1, 1)
    empty[[it.channel for it in classes.structures] or classes.mask_channels(logits)] = OUTSIDE_LOGIT
    return empty


def _background(classes: OutputClasses, logits: Tensor) -> int:
    return min(set(range(logits.shape[1])) - {it.channel for it in classes.structures})
