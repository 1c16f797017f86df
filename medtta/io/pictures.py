"""PNG, JPEG and 2D NIfTI, read rows first."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from medtta.errors import NotRadiograph, Unreadable
from medtta.io.limits import MAX_PIXELS, check_shape

Spacing = tuple[float, float]


def open_picture(path: Path) -> Image.Image:
    """Read the header alone, and check it against the limits."""
    try:
        image = Image.open(path, formats=["PNG", "JPEG"])
    except Image.DecompressionBombError:
        raise Unreadable(f"the picture is past the limit of {MAX_PIXELS // 10**6} million pixels") from None
    check_shape(image.height, image.width)
    return image


def picture_values(path: Path) -> np.ndarray:
    """Grey or RGB values as a viewer shows them: turned by EXIF, through the palette, and on black if transparent."""
    with open_picture(path) as stored:
        image = ImageOps.exif_transpose(stored)
    if image.mode.startswith("I") or image.mode == "L":
        return np.asarray(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return np.asarray(image.convert("L" if image.mode == "1" else "RGB"))


def open_nifti(path: Path) -> Any:
    """Read the header alone, and check it against the limits."""
    import nibabel  # Slow to import, and most folders hold no NIfTI.

    image = nibabel.load(path)
    sides = [side for side in image.shape if side > 1]
    if len(sides) != 2:
        raise NotRadiograph(f"a NIfTI of shape {image.shape} is not one 2D picture")
    check_shape(sides[1], sides[0])
    return image


def nifti_values(path: Path) -> np.ndarray:
    """NIfTI's first axis runs along a row."""
    return np.nan_to_num(np.asanyarray(open_nifti(path).dataobj).squeeze().T, posinf=0, neginf=0)


def nifti_spacing(image: Any) -> Spacing | None:
    millimetres = {"mm": 1.0, "meter": 1e3, "micron": 1e-3}.get(image.header.get_xyzt_units()[0])
    across, down = (float(step) for step, side in zip(image.header.get_zooms(), image.shape, strict=True) if side > 1)
    return (down * millimetres, across * millimetres) if millimetres and min(across, down) > 0 else None
