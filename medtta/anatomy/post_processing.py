"""Post-processing: holding a prediction to two lungs without holes."""

import numpy as np
import torch
from skimage.morphology import remove_small_holes
from torch import Tensor

from medtta.imaging.sides import without_specks

LARGEST_HOLE = 0.05
"""As a share of the picture. Lungs that touch at both ends enclose the mediastinum, which is no hole."""


def post_process(lung_logit: Tensor) -> Tensor:
    """Keep the two largest parts of a (1, H, W) logit, and fill them. Pixels that change sides are left uncertain."""
    kept = without_specks((lung_logit[0] > 0).cpu().numpy())
    filled = remove_small_holes(np.pad(kept, 1), max_size=round(LARGEST_HOLE * kept.size))[None, 1:-1, 1:-1]
    mask = torch.from_numpy(filled).to(lung_logit.device)
    return torch.where(mask == (lung_logit > 0), lung_logit, mask.float() - 0.5)
