"""The formats that Pillow reads."""

from collections.abc import Sequence
from typing import IO

import numpy as np
from PIL import Image, ImageOps

from medtta.errors import Unreadable
from medtta.io.limits import MAX_PIXELS, check_shape

RADIOGRAPH_FORMATS = ("PNG", "JPEG", "TIFF", "BMP")
_PHOTOMETRIC_TAG, _WHITE_IS_ZERO = 262, 0


def open_picture(file: IO[bytes], formats: Sequence[str] = RADIOGRAPH_FORMATS) -> Image.Image:
    """Read the header alone, and check it against the limits."""
    try:
        image = Image.open(file, formats=list(formats))
    except Image.DecompressionBombError:
        raise Unreadable(f"the picture is past the limit of {MAX_PIXELS // 10**6} million pixels") from None
    check_shape(image.height, image.width)
    if image.format != "MPO" and getattr(image, "is_animated", False):  # A JPEG's further pictures are previews.
        raise Unreadable("it has several frames, and the limit is one frame a file")
    return image


def picture_values(file: IO[bytes]) -> np.ndarray:
    """Grey values as a viewer shows them: turned by EXIF, through the palette, and on black if transparent."""
    stored = open_picture(file)
    image = ImageOps.exif_transpose(stored)
    if image.mode.startswith(("I", "F")):
        values = np.nan_to_num(np.asarray(image), posinf=0, neginf=0)
        is_inverted = getattr(stored, "tag_v2", {}).get(_PHOTOMETRIC_TAG) == _WHITE_IS_ZERO
        return values.max() - values if is_inverted else values  # Pillow inverts only 8 bits and fewer.
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    if stored.format in ("JPEG", "MPO"):
        check_jpeg_is_whole(np.asarray(stored), bits=8)
    return np.asarray(image.convert("L"))


def check_jpeg_is_whole(values: np.ndarray, bits: int) -> None:
    """Given an end marker too early, libjpeg raises nothing, and paints the rest exactly mid-grey."""
    middle = 2 ** (bits - 1)
    if (values[-1] == middle).all() and not (values == middle).all():
        raise Unreadable("the compressed picture is cut short")
