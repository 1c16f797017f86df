"""Masks and probability maps as PNG and NIfTI."""

import gzip
from typing import Any

import imagecodecs
import numpy as np

from medtta.io.pictures import Spacing


def mask_png(mask: np.ndarray) -> bytes:
    """8-bit, 0 and 255."""
    return grey_png(mask.view(np.uint8) * np.uint8(255))


def grey_png(values: np.ndarray) -> bytes:
    return bytes(imagecodecs.png_encode(values, level=1, filter=imagecodecs.PNG.FILTER.NONE))


def nifti(values: np.ndarray, spacing: Spacing | None, like: Any = None) -> bytes:
    """A gzipped NIfTI on the grid of the NIfTI `like`, or else laid out as ITK reads the radiograph."""
    import nibabel  # Slow to import, and not a default output.

    if like is None:
        down, across = spacing or (1, 1)
        image = nibabel.Nifti1Image(values.T, np.diag([-across, -down, 1, 1]))
        image.header.set_xyzt_units("mm" if spacing else "unknown")
    else:
        image = nibabel.Nifti1Image(values.T.reshape(like.shape), like.affine)
        image.header.set_xyzt_units(*like.header.get_xyzt_units())
    return gzip.compress(image.to_bytes(), compresslevel=1, mtime=0)
