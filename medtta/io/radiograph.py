"""One radiograph's pixels, from a file of any supported format."""

import io
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from medtta.errors import MedttaError, Unreadable, one_line
from medtta.io.dicom_header import check_radiograph, read_dicom
from medtta.io.formats import Format, file_format
from medtta.io.grey import displayed
from medtta.io.grey_range import own_range
from medtta.io.pictures import picture_values
from medtta.io.shrink import shrink_factor, shrunk
from medtta.io.sources import checksum, read_source
from medtta.io.volumes import itk_values, nifti_values, open_itk, open_nifti


@dataclass(frozen=True)
class Radiograph:
    pixels: np.ndarray
    """What a viewer would show: float32 from 0 to 255, rows first, perhaps shrunk."""
    shape: tuple[int, int]
    """Rows and columns of the file's own pixel grid."""
    checksum: str
    """Of the whole file."""


def read_radiograph(path: Path, min_side: int | None = None, inverted: bool | None = None) -> Radiograph:
    """Decode `path`, no smaller than `min_side` where that is given. `inverted` overrides the file's polarity.

    Raises:
        NotRadiograph, Unreadable: with the reason.
    """
    try:
        kind, file = file_format(path), read_source(path)
        if kind == "dicom":
            dataset = read_dicom(file, pixels=True)
            if not dataset:  # What pydicom gives for a file that ends among its compressed pixels.
                raise Unreadable("the file is cut short")
            check_radiograph(dataset)
            pixels, shape = 255 * displayed(dataset, min_side, inverted), (dataset.Rows, dataset.Columns)
        else:
            values = _values(kind, path, file)
            pixels, shape = _scaled(values, kind, min_side), values.shape
            pixels = 255 - pixels if inverted else pixels
        return Radiograph(pixels, shape, checksum(file.getvalue()))
    except MedttaError:
        raise
    except Exception as error:  # Damaged files make the decoders raise every kind there is.
        unquoted = re.split(r"(?:^|\W)b?['\"]", one_line(error))[0]  # What pydicom quotes is header content.
        raise Unreadable(f"can't be decoded: {unquoted or type(error).__name__}") from error


def _values(kind: Format, path: Path, file: io.BytesIO) -> np.ndarray:
    if kind == "picture":
        return picture_values(file)
    if kind == "nifti":
        return nifti_values(open_nifti(file))
    with open_itk(path) as reader:
        components = itk_values(reader)
    return components[..., 1 if components.shape[-1] > 2 else 0]  # Green stands for grey.


def _scaled(values: np.ndarray, kind: Format, min_side: int | None) -> np.ndarray:
    black, white = (0.0, 255.0) if values.dtype == np.uint8 else own_range(values)
    if values.dtype != np.uint8:
        values = values.clip(values.dtype.type(black), values.dtype.type(white))
    if kind == "picture" and values.dtype.kind == "u" and white < 2**16:
        # A 16-bit picture often holds a detector's 12 or 14 bits, unscaled.
        black, white = 0, 2 ** next(bits for bits in (8, 12, 14, 16) if white < 2**bits) - 1
    return (shrunk(values, shrink_factor(values.shape, min_side)) - black) * (255 / (white - black or 1))
