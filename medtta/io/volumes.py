"""2D pictures in the formats of volumes: NIfTI, NRRD and MetaImage. Their first axis runs along a row."""

import gzip
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any

import numpy as np

from medtta.errors import NotRadiograph, Unreadable
from medtta.io.grid import RAS_TO_LPS, Grid, Spacing
from medtta.io.limits import check_bytes, check_shape
from medtta.io.sources import open_source

_DATA_FILE = re.compile(rb"^\s*(?:ElementDataFile\s*=|data ?file:)\s*(.*?)\s*$", re.M | re.I)
_HEADER_BYTES = 2**20


def open_nifti(file: IO[bytes]) -> Any:
    """Read the header alone, and check it against the limits."""
    import nibabel  # Slow to import, and most folders hold no NIfTI.

    stream: Any = gzip.GzipFile(fileobj=file) if _peek(file, 2) == b"\x1f\x8b" else file
    kind = nibabel.Nifti2Image if _peek(stream, 8)[4:] == b"n+2\0" else nibabel.Nifti1Image
    image = kind.from_stream(stream)
    _check_is_flat(image.shape)
    return image


def nifti_values(image: Any) -> np.ndarray:
    return np.nan_to_num(np.asanyarray(image.dataobj).squeeze().T, posinf=0, neginf=0)


def nifti_spacing(image: Any) -> Spacing | None:
    millimetres = {"mm": 1.0, "meter": 1e3, "micron": 1e-3}.get(image.header.get_xyzt_units()[0])
    across, down = (float(step) for step, side in zip(image.header.get_zooms(), image.shape, strict=True) if side > 1)
    return (down * millimetres, across * millimetres) if millimetres and min(across, down) > 0 else None


def nifti_grid(image: Any) -> Grid | None:
    """None for a file without an affine."""
    is_placed = image.header["sform_code"] or image.header["qform_code"]
    return Grid.from_affine(RAS_TO_LPS @ image.affine, image.shape) if is_placed else None


@contextmanager
def open_itk(path: Path) -> Iterator[Any]:
    """A SimpleITK reader that has read the header, checked against the limits."""
    import SimpleITK  # Slow to import, and most folders don't need it.

    with open_source(path) as file:
        header = file.read(_HEADER_BYTES)
    is_nrrd = header.startswith(b"NRRD")
    data_file = _data_file(header.partition(b"\n\n")[0] if is_nrrd else header)
    suffixes = (".nrrd", ".nhdr") if is_nrrd else (".mha", ".mhd")
    with TemporaryDirectory() as folder:
        if not (path.is_file() and path.suffix in suffixes):  # ITK reads only from disk, and goes by the suffix.
            copy = Path(folder, f"header{suffixes[0]}")
            _copy(path, copy)
            if data_file:
                _copy(path.with_name(data_file), copy.with_name(data_file))
            path = copy
        reader = SimpleITK.ImageFileReader()
        reader.SetImageIO("NrrdImageIO" if is_nrrd else "MetaImageIO")
        reader.SetFileName(str(path))
        try:
            reader.ReadImageInformation()
            _check_is_flat(reader.GetSize())
            check_bytes(int(np.prod(reader.GetSize())) * reader.GetNumberOfComponents())
            yield reader
        except RuntimeError:  # Its message is mostly the path of ITK's own source.
            raise Unreadable(f"the {'NRRD' if is_nrrd else 'MetaImage'} is damaged or cut short") from None


def itk_values(reader: Any) -> np.ndarray:
    """(rows, columns, components)."""
    import SimpleITK

    columns, rows = (side for side in reader.GetSize() if side > 1)
    values = SimpleITK.GetArrayFromImage(reader.Execute()).reshape(rows, columns, -1)
    return np.nan_to_num(values, posinf=0, neginf=0)


def itk_grid(reader: Any) -> Grid:
    axes, lps = reader.GetDimension(), np.eye(4)
    steps = np.reshape(reader.GetDirection(), (axes, axes)) * reader.GetSpacing()
    lps[: min(axes, 3), : min(axes, 3)] = steps[:3, :3]
    lps[: min(axes, 3), 3] = reader.GetOrigin()[:3]
    return Grid.from_affine(lps, reader.GetSize())


def _data_file(header: bytes) -> str:
    """The file that holds a detached header's pixels. A header may not send the reader anywhere else."""
    found = _DATA_FILE.search(header)
    name = found[1].decode(errors="replace").removeprefix("./") if found else ""
    if name.upper() in ("", "LOCAL"):
        return ""
    if re.search(r"[/\\:%]|^LIST\b|^\.\.?$|^-$", name):
        raise Unreadable("its header names pixel data that is not one file beside it")
    return name


def _copy(source: Path, target: Path) -> None:
    with open_source(source) as original, target.open("wb") as copy:
        shutil.copyfileobj(original, copy)


def _peek(file: IO[bytes], count: int) -> bytes:
    file.seek(0)
    start = file.read(count)
    file.seek(0)
    return start


def _check_is_flat(size: tuple[int, ...]) -> None:
    sides = [side for side in size if side > 1]
    if len(sides) != 2:
        raise NotRadiograph(f"a volume of shape {tuple(size)} is not one 2D picture")
    check_shape(sides[1], sides[0])
