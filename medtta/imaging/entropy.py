"""Each pixel's entropy, and the bound E0 under which a pixel counts as reliable."""

import math

import torch
from scipy.optimize import brentq
from scipy.special import entr, expit
from torch import Tensor

MARGIN = 0.4
"""E0 is this share of ln C, the highest entropy there can be (EATA, Niu et al., ICML 2022)."""


def entropy(class_logits: Tensor) -> Tensor:
    """Shannon entropy of each pixel: (N, C, H, W) to (N, 1, H, W)."""
    log_probabilities = class_logits.log_softmax(1)
    return -(log_probabilities.exp() * log_probabilities).sum(1, keepdim=True)


def reliable_entropy(classes: int) -> float:
    """E0."""
    return MARGIN * math.log(classes)


UNCERTAIN_LOGIT: float = brentq(lambda logit: entr(expit([logit, -logit])).sum() - reliable_entropy(2), 0, 10)
"""With two classes, a pixel's entropy is E0 or more when its logit is nearer to zero than this."""


def entropy_of_logit(logit: Tensor) -> Tensor:
    """Of each pixel of an (H, W) logit, for one class against all else."""
    return entropy(torch.stack([torch.zeros_like(logit), logit])[None])
