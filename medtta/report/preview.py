"""The picture that a reviewer sees: the radiograph, its contours and its uncertain pixels."""

import io

import numpy as np
from PIL import Image, ImageOps
from skimage.segmentation import find_boundaries
from torch import Tensor

from medtta.imaging.entropy import UNCERTAIN_LOGIT

SIDE = 384
# From Okabe and Ito's palette. Each mark also has a form of its own: solid, dashed or tinted.
AFTER, BEFORE, UNCERTAIN = (255, 176, 0), (86, 180, 233), (204, 121, 167)


def preview(pixels: np.ndarray, logit: Tensor, logit_before: Tensor | None) -> bytes:
    """A JPEG. The logits are (1, H, W), of any size, and cover the whole radiograph."""
    grey = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
    grey = (
        ImageOps.contain(grey, (SIDE, SIDE), Image.Resampling.BILINEAR)
        if max(grey.size) < 8 * min(grey.size)
        else grey.resize((SIDE, SIDE))
    )
    picture, after = np.array(grey.convert("RGB")), _resized(logit, grey.size)
    uncertain = np.abs(after) < UNCERTAIN_LOGIT
    picture[uncertain] = 0.55 * picture[uncertain] + 0.45 * np.array(UNCERTAIN)
    if logit_before is not None:
        rows, columns = np.indices(after.shape) // 6
        picture[find_boundaries(_resized(logit_before, grey.size) > 0) & ((rows + columns) % 2 == 0)] = BEFORE
    picture[find_boundaries(after > 0)] = AFTER
    content = io.BytesIO()
    Image.fromarray(picture).save(content, "JPEG", quality=80, subsampling=0)
    return content.getvalue()


def _resized(logit: Tensor, size: tuple[int, int]) -> np.ndarray:
    return np.asarray(Image.fromarray(logit[0].numpy()).resize(size, Image.Resampling.BILINEAR))
