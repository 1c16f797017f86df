"""One radiograph's pixels, from a file of any supported format."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from medtta.errors import MedttaError, Unreadable, one_line
from medtta.io.dicom_header import check_radiograph, read_dicom
from medtta.io.formats import file_format
from medtta.io.grey import displayed
from medtta.io.limits import check_bytes
from medtta.io.pictures import nifti_values, picture_values
from medtta.io.shrink import shrink_factor, shrunk


@dataclass(frozen=True)
class Radiograph:
    pixels: np.ndarray
    """What a viewer would show: float32 from 0 to 255, rows first, perhaps shrunk."""
    shape: tuple[int, int]
    """Rows and columns of the file's own pixel grid."""


def read_radiograph(path: Path, min_side: int | None = None, inverted: bool | None = None) -> Radiograph:
    """Decode `path`, no smaller than `min_side` where that is given. `inverted` overrides the file's polarity.

    Raises:
        NotRadiograph, Unreadable: with the reason.
    """
    try:
        kind = file_format(path)
        check_bytes(path.stat().st_size)
        if kind == "dicom":
            with path.open("rb") as file:
                dataset = read_dicom(file, pixels=True)
            if not dataset:  # What pydicom gives for a file that ends among its compressed pixels.
                raise Unreadable("the file is cut short")
            check_radiograph(dataset)
            return Radiograph(255 * displayed(dataset, min_side, inverted), (dataset.Rows, dataset.Columns))
        values, black, white = _picture(path) if kind == "picture" else _nifti(path)
        pixels = (shrunk(values, shrink_factor(values.shape, min_side)) - black) * (255 / (white - black or 1))
        return Radiograph(255 - pixels if inverted else pixels, values.shape)
    except MedttaError:
        raise
    except Exception as error:  # Damaged files make the decoders raise every kind there is.
        unquoted = re.split(r"(?:^|\W)b?['\"]", one_line(error))[0]  # What pydicom quotes is header content.
        raise Unreadable(f"can't be decoded: {unquoted or type(error).__name__}") from error


def _picture(path: Path) -> tuple[np.ndarray, float, float]:
    values = picture_values(path)
    if values.ndim == 3:
        values = np.asarray(Image.fromarray(values).convert("L"))
    # A 16-bit PNG often holds a detector's 12 or 14 bits, unscaled.
    return values, 0, 2 ** next(bits for bits in (8, 12, 14, 16) if values.max() < 2**bits) - 1


def _nifti(path: Path) -> tuple[np.ndarray, float, float]:
    values = nifti_values(path)
    return (values, 0, 255) if values.dtype == np.uint8 else (values, float(values.min()), float(values.max()))
