"""The pixel-wise entropy loss, with its safeguards."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from medtta.imaging.entropy import entropy, reliable_entropy
from medtta.imaging.prior import outside_body, threshold_prior
from medtta.models.outputs import OutputClasses
from medtta.settings import EntropySettings


class EntropyLoss:
    """The loss on one batch of images. Each further call keeps only pixels that the last one kept, as SAR needs."""

    def __init__(self, images: Tensor, classes: OutputClasses, settings: EntropySettings) -> None:
        self.classes, self.settings = classes, settings
        self.kept: Tensor | None = None
        self.is_guided = settings.guide and classes.has_lungs
        if self.is_guided:
            self.dark, self.air = threshold_prior(images) > 0.5, outside_body(images)

    def __call__(self, logits: Tensor) -> Tensor | None:
        """None when no pixel is left to learn from."""
        settings, classes, lung_logit = self.settings, self.classes.as_softmax(logits), self.classes.mask_logit(logits)
        pixel_entropy = entropy(classes).view(len(logits), -1, *logits.shape[-2:])
        margin, is_lung = reliable_entropy(classes.shape[1]), (lung_logit > 0).expand_as(pixel_entropy)

        kept = pixel_entropy < (margin if settings.reliable_only else math.inf)
        if self.is_guided:  # Lung in the air, or background where the prior sees lung, must not grow surer.
            kept &= torch.where(is_lung, ~self.air, ~self.dark)
        self.kept = kept = kept if self.kept is None else kept & self.kept
        if not kept.any():
            return None

        if settings.weighted:
            pixel_entropy = pixel_entropy * torch.exp(margin - pixel_entropy.detach())
        groups = [kept & is_lung, kept & ~is_lung] if settings.balanced else [kept]
        loss = torch.stack([(pixel_entropy * group).sum() / group.sum() for group in groups if group.any()]).mean()
        if self.is_guided:
            loss = loss + (F.softplus(lung_logit) * self.air).mean()
        if settings.information:  # SHOT (Liang et al., ICML 2020)
            mean = classes.softmax(1).mean((0, 2, 3))
            loss = loss + settings.information * (mean * mean.clamp_min(1e-8).log()).sum()
        if settings.class_ratio and self.classes.has_lungs:
            loss = loss + settings.class_ratio * _divergence(lung_logit.sigmoid().mean(), settings.source_lung_share)
        return loss


def _divergence(share: Tensor, source: float) -> Tensor:
    share = share.clamp(1e-6, 1 - 1e-6)
    return share * (share / source).log() + (1 - share) * ((1 - share) / (1 - source)).log()
