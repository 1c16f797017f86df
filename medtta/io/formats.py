"""Telling what a file is from its first bytes."""

import stat
import zlib
from pathlib import Path
from typing import Literal

from medtta.errors import NotRadiograph, Unreadable

Format = Literal["dicom", "picture", "nifti"]

_IMAGE_SUFFIXES = (".dcm", ".dicom", ".png", ".jpg", ".jpeg", ".nii", ".nii.gz")
# Without a preamble, a data set opens with a low element of group 0002 or 0008, in either byte order.
_FIRST_GROUPS = (b"\x02\x00", b"\x08\x00", b"\x00\x08")


def file_format(path: Path) -> Format:
    if not stat.S_ISREG(path.stat().st_mode):
        raise NotRadiograph("not a regular file")
    with path.open("rb") as file:
        start = file.read(1024)
    if start[128:132] == b"DICM" or start[:4] == b"DICM" or _is_bare_dicom(start):
        return "dicom"
    if start.startswith((b"\x89PNG", b"\xff\xd8\xff")):
        return "picture"
    if _is_nifti(start):
        return "nifti"
    if path.name.lower().endswith(_IMAGE_SUFFIXES) and not path.name.startswith("._"):
        raise Unreadable("named like an image, but " + ("not DICOM, PNG, JPEG or NIfTI inside" if start else "empty"))
    raise NotRadiograph("not a DICOM, PNG, JPEG or NIfTI file")


def _is_bare_dicom(start: bytes) -> bool:
    return (
        len(start) > 16 and start[:2] in _FIRST_GROUPS and 0 in start[2:4] and (start[4:6].isupper() or start[7] == 0)
    )


def _is_nifti(start: bytes) -> bool:
    if start.startswith(b"\x1f\x8b"):
        try:
            start = zlib.decompressobj(wbits=31).decompress(start, 352)
        except zlib.error:
            return False
    return start[344:348] == b"n+1\0" or start[4:8] == b"n+2\0"
