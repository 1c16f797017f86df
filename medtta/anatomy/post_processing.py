"""Holding a prediction to what is known of lungs: two of them, whole, inside the body."""

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn import functional as F

from medtta.imaging.dice import dice
from medtta.imaging.sides import two_largest

GRID = 128
DENT = 8
"""Dents narrower than this radius, in pixels of `GRID`, can be closed."""


def post_process(masks: Tensor, close_dents: bool = False) -> Tensor:
    """The two largest parts of each (1, H, W) mask, without holes."""
    tidied = np.zeros(masks.shape, bool)
    for mask, result in zip(masks[:, 0].cpu().numpy(), tidied[:, 0], strict=True):
        for lung in two_largest(mask):
            result |= lung | _closed(lung) if close_dents else lung
        around, _ = ndimage.label(~np.pad(result, 1))
        result |= around[1:-1, 1:-1] != 1
    return torch.from_numpy(tidied).to(masks.device)


def _closed(lung: np.ndarray) -> np.ndarray:
    small = F.adaptive_avg_pool2d(torch.from_numpy(lung).float()[None], GRID)[0].numpy() > 0.5
    grown = ndimage.distance_transform_edt(~np.pad(small, DENT + 1)) <= DENT
    depth = ndimage.distance_transform_edt(grown)[DENT + 1 : -DENT - 1, DENT + 1 : -DENT - 1]
    return F.interpolate(torch.from_numpy(depth)[None, None], lung.shape, mode="bilinear")[0, 0].numpy() > DENT + 0.5


def plausibility(probabilities: Tensor, air: Tensor) -> Tensor:
    """For each image, from 0 to 1: how sure a prediction is, and how little tidying it needs. It needs no label."""
    small, inside = F.adaptive_avg_pool2d(torch.cat([probabilities, probabilities * ~air], 1), GRID).split(1, 1)
    masks = post_process(inside > 0.5)
    return dice(small, masks)[:, 0] * pair_factor(masks)


def pair_factor(masks: Tensor) -> Tensor:
    """A penalty for masks that aren't two lungs: one blob over the whole chest is sure, steady and tidy, but wrong."""
    return torch.where(are_pairs(masks), 1, 0.8)


def are_pairs(masks: Tensor) -> Tensor:
    return torch.tensor([len(two_largest(mask)) == 2 for mask in masks[:, 0].cpu().numpy()], device=masks.device)
