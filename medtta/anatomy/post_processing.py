"""Post-processing: holding a prediction to two lungs without holes."""

import numpy as np
import torch
from skimage.morphology import remove_small_holes
from torch import Tensor

from medtta.imaging.sides import without_specks

LARGEST_HOLE = 0.05
"""As a share of the picture. Lungs that touch at both ends enclose the mediastinum, which is no hole."""


def two_lungs(mask: Tensor) -> Tensor:
    """The two largest parts of an (H, W) mask, filled."""
    kept = without_specks(mask.cpu().numpy())
    filled = remove_small_holes(np.pad(kept, 1), max_size=round(LARGEST_HOLE * kept.size))[1:-1, 1:-1]
    return torch.from_numpy(filled).to(mask.device)


def post_process(lung_logit: Tensor) -> Tensor:
    """Of a (1, H, W) logit. Pixels that change sides are left uncertain."""
    mask = two_lungs(lung_logit[0] > 0)[None]
    return torch.where(mask == (lung_logit > 0), lung_logit, mask.float() - 0.5)
