"""One radiograph's pixels, from a file of any supported format, a Dataset or an array."""

import hashlib
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from pydicom import Dataset

from medtta.errors import MedttaError, Unreadable, one_line
from medtta.io.dicom_header import check_radiograph, read_dicom, with_transfer_syntax
from medtta.io.formats import Format, file_format
from medtta.io.grey import displayed, grey_values
from medtta.io.grey_range import own_range
from medtta.io.limits import check_shape
from medtta.io.pictures import picture_values
from medtta.io.shrink import Shrink, shrink_factor, shrunk
from medtta.io.sources import checksum, read_source
from medtta.io.volumes import itk_values, nifti_values, open_itk, open_nifti


@dataclass(frozen=True)
class Radiograph:
    pixels: np.ndarray
    """What a viewer would show: float32 from 0 to 255, rows first, perhaps shrunk."""
    shape: tuple[int, int]
    """Rows and columns of the file's own pixel grid."""
    checksum: str = ""
    """Of the whole file."""
    identity: str = ""
    """A hash of its stored values, whatever the file's name and header."""


def read_radiograph(path: Path, shrink: Shrink = Shrink(), inverted: bool | None = None) -> Radiograph:
    """Decode `path`. `inverted` overrides the file's polarity.

    Raises:
        NotRadiograph, Unreadable: with the reason.
    """
    with _decoding():
        kind, file = file_format(path), read_source(path)
        if kind != "dicom":
            radiograph = _of_values(_values(kind, path, file), kind, shrink.min_side, inverted)
        elif dataset := read_dicom(file, pixels=True):
            radiograph = _of_dataset(dataset, shrink, inverted)
        else:  # What pydicom gives for a file that ends among its compressed pixels.
            raise Unreadable("the file is cut short")
        return replace(radiograph, checksum=checksum(file.getvalue()))


def radiograph_of_dataset(dataset: Dataset, shrink: Shrink, inverted: bool | None) -> Radiograph:
    """Decoding may change the Dataset."""
    if "PixelData" not in dataset:
        raise Unreadable("the Dataset has no pixel data; was it read with stop_before_pixels?")
    with _decoding():
        return _of_dataset(with_transfer_syntax(dataset), shrink, inverted)


def radiograph_of_array(array: Any, shrink: Shrink, inverted: bool | None) -> Radiograph:
    """Rows first, of any range. It may have axes of one, or three equal channels."""
    values = np.squeeze(array.detach().float().cpu().numpy() if hasattr(array, "detach") else np.asarray(array))
    if values.ndim == 3 and min(values.shape) in (3, 4):
        values = values.take(1, int(np.argmin(values.shape)))  # Green stands for grey.
    if values.ndim != 2 or values.dtype.kind not in "uif":
        raise Unreadable(
            f"expected a path, a Dataset or one picture's grey values, not {values.dtype} of shape {values.shape}"
        )
    check_shape(*values.shape)
    return _of_values(np.nan_to_num(values, posinf=0, neginf=0), "picture", shrink.min_side, inverted)


def _of_dataset(dataset: Dataset, shrink: Shrink, inverted: bool | None) -> Radiograph:
    check_radiograph(dataset)
    values = grey_values(dataset, shrink)
    pixels = 255 * displayed(values, dataset, shrink.min_side, inverted)
    return Radiograph(pixels, (dataset.Rows, dataset.Columns), identity=_identity(values))


def _of_values(values: np.ndarray, kind: Format, min_side: int | None, inverted: bool | None) -> Radiograph:
    pixels = _scaled(values, kind, min_side)
    return Radiograph(255 - pixels if inverted else pixels, values.shape, identity=_identity(values))


def _identity(values: np.ndarray) -> str:
    """A checksum of all the values and a hash of some take a fifth as long as a hash of all."""
    values = np.ascontiguousarray(values, values.dtype.newbyteorder("<"))
    whole = checksum(values.data.cast("B")).encode()
    return hashlib.sha256(values[::8, ::8].tobytes() + whole).hexdigest()[:24]


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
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
