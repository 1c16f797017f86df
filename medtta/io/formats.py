"""Telling what a file is from its first bytes."""

import re
import zlib
from pathlib import Path
from typing import Literal

from medtta.errors import NotRadiograph, Unreadable
from medtta.io.sources import open_source

Format = Literal["dicom", "picture", "nifti", "itk"]

FORMAT_NAMES = "DICOM, PNG, JPEG, TIFF, BMP, NIfTI, NRRD or MetaImage"
_IMAGE_SUFFIX = re.compile(r"\.(dcm|dicom|png|jpe?g|tiff?|bmp|nii|nii\.gz|nrrd|nhdr|mha|mhd)$", re.I)
_PICTURE = re.compile(rb"\x89PNG|\xff\xd8\xff|II[*+]\0|MM\0[*+]|BM.{12}[\x0c\x28\x34\x38\x6c\x7c]\0\0\0", re.S)
_METAIMAGE = re.compile(rb"^\s*NDims\s*=", re.M)
# Without a preamble, a data set opens with a low element of group 0002 or 0008, in either byte order.
_FIRST_GROUPS = (b"\x02\x00", b"\x08\x00", b"\x00\x08")


def file_format(path: Path) -> Format:
    with open_source(path) as file:
        start = file.read(1024)
    if start[128:132] == b"DICM" or start[:4] == b"DICM" or _is_bare_dicom(start):
        return "dicom"
    if _PICTURE.match(start):
        return "picture"
    if _is_nifti(start):
        return "nifti"
    if start.startswith(b"NRRD000") or _METAIMAGE.search(start):
        return "itk"
    if _IMAGE_SUFFIX.search(path.name) and not path.name.startswith("._"):
        raise Unreadable("named like an image, but " + (f"not {FORMAT_NAMES} inside" if start else "empty"))
    if path.suffix.lower() == ".zip":
        raise NotRadiograph("an archive inside an archive; unpack the outer one")
    raise NotRadiograph(f"not a {FORMAT_NAMES} file")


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
