"""Opening DICOM files, and what a header says of its picture."""

import copy
import io
import math
import re
import zlib
from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from typing import IO, Any

import numpy as np
import pydicom
from pydicom import Dataset, uid
from pydicom.filereader import read_dataset, read_preamble
from pydicom.multival import MultiValue

from medtta.errors import NotRadiograph, Unreadable
from medtta.io.grid import Grid, Spacing
from medtta.io.limits import check_bytes, check_shape

RADIOGRAPHY = {"CR", "DX", "RG", "DR"}
UNSPECIFIC = {"OT", "SC", ""}
# Only words that are sure. Any other, in any language, leaves the question to the pixels.
_LATERAL = re.compile(r"^(LL|RL|L?LAT\w*|RLAT|(LEFT|RIGHT) LAT\w*)$")
_OTHER_PARTS = re.compile(
    r"^(ABDOMEN|ANKLE|[CL]S?SPINE|ELBOW|EXTREMITY|FEMUR|FINGER|FOOT|FOREARM|HAND|HEAD|HIP|HUMERUS|KNEE|LEG|PELVIS|"
    r"SHOULDER|SKULL|WRIST)$"
)
_LATERAL_WORD = re.compile(r"(?<![A-Z])(LL|RL|[LR]?LAT|LATERALE?|SEITLICH|PROFIL)(?![A-Z])")
_FRONTAL_WORD = re.compile(r"(?<![A-Z])(P[./]?A|A[./]?P|FRONTAL|FACE|DECUB\w*)(?![A-Z])")
_BASIC_PROFILE, _DEVICE_RETAINED = "113100", "113109"  # PS3.16, CID 7050
_SYNTAX_BY_ENCODING = {
    (True, True): uid.ImplicitVRLittleEndian,
    (False, True): uid.ExplicitVRLittleEndian,
    (False, False): uid.ExplicitVRBigEndian,
}


def read_dicom(file: IO[bytes], *, pixels: bool) -> Dataset:
    """Read with or without preamble and file meta. Without `pixels`, `file` is left where they start."""
    start = file.read(1024)
    if start.startswith(b"DICM") and start[128:132] != b"DICM":
        file = io.BytesIO(start[4:] + file.read())
    if uid.DeflatedExplicitVRLittleEndian.encode() in start:
        _check_inflated_size(file)
    file.seek(0)
    return with_transfer_syntax(pydicom.dcmread(file, force=True, stop_before_pixels=not pixels))


def with_transfer_syntax(dataset: Dataset) -> Dataset:
    """One that states none gets, in a copy, the one that it was read in."""
    if getattr(dataset, "file_meta", {}).get("TransferSyntaxUID"):
        return dataset
    (implicit, little_endian), dataset = dataset.original_encoding, copy.deepcopy(dataset)
    dataset.ensure_file_meta()
    dataset.file_meta.TransferSyntaxUID = _SYNTAX_BY_ENCODING[bool(implicit), little_endian is not False]
    return dataset


def _check_inflated_size(file: Any) -> None:
    """pydicom inflates a deflated file whole, however large that makes it."""
    file.seek(0)
    read_preamble(file, force=True)
    read_dataset(file, is_implicit_VR=False, is_little_endian=True, stop_when=lambda tag, *_: tag.group != 2)
    inflater, size = zlib.decompressobj(-zlib.MAX_WBITS), 0
    while not inflater.eof and (chunk := file.read(2**14)):
        size += len(inflater.decompress(chunk))
        check_bytes(size)


def _values(dataset: Dataset, keyword: str) -> list[Any]:
    try:
        value = dataset.get(keyword)
    except Exception:  # pydicom parses on access, and one malformed optional value should not cost the picture.
        return []
    return [] if value is None else list(value) if isinstance(value, MultiValue | pydicom.Sequence | list) else [value]


def text(dataset: Dataset, keyword: str) -> str:
    """A value as one printable line; empty where it is absent."""
    # With a damaged length a value runs on, past a zero byte, into elements that may name the patient.
    joined = " ".join(map(str, _values(dataset, keyword)))[:200].partition("\0")[0]
    return " ".join("".join(letter if letter.isprintable() else " " for letter in joined).split())


def numbers(dataset: Dataset, keyword: str) -> list[float]:
    """A value's numbers; none where it is absent or malformed."""
    try:
        found = [float(value) for value in _values(dataset, keyword)]
    except TypeError, ValueError:
        return []
    return found if all(map(math.isfinite, found)) else []


def check_radiograph(dataset: Dataset) -> None:
    """Raise unless the header describes one displayable projection image, within the limits."""
    modality = text(dataset, "Modality").upper()
    kind = sop_class(dataset)
    if modality not in RADIOGRAPHY | UNSPECIFIC:
        raise NotRadiograph(f"modality {modality[:16]} is not radiography")
    rows, columns = numbers(dataset, "Rows"), numbers(dataset, "Columns")
    if not (rows and columns):
        if kind.keyword and "Image" not in kind.keyword:
            raise NotRadiograph(f"not an image: {kind.name}")
        raise Unreadable("the header is cut short or damaged: it gives no picture size")
    if text(dataset, "PresentationIntentType").upper() == "FOR PROCESSING" or "ForProcessing" in kind.keyword:
        raise NotRadiograph("FOR PROCESSING: raw detector data, not meant for display")
    if (frames := max(numbers(dataset, "NumberOfFrames"), default=1)) > 1:
        refusal = Unreadable if modality in RADIOGRAPHY else NotRadiograph
        raise refusal(f"{frames:.0f} frames is past the limit of one frame a file")
    check_shape(int(rows[0]), int(columns[0]))


def other_view(dataset: Dataset) -> str:
    """What the header takes the picture for, where that is not a frontal chest."""
    if _OTHER_PARTS.match(part := text(dataset, "BodyPartExamined").upper()):
        return f"body part {part}"
    position, series = (text(dataset, keyword).upper() for keyword in ("ViewPosition", "SeriesDescription"))
    is_described_so = not position and _LATERAL_WORD.search(series) and not _FRONTAL_WORD.search(series)
    return "lateral view" if _LATERAL.match(position) or is_described_so else ""


def acquisition_day(dataset: Dataset) -> float:
    """The day's number, with the time as its fraction; or 0."""
    for name in ("Acquisition", "Content", "Series", "Study"):
        with suppress(ValueError):
            day = date.fromisoformat(text(dataset, f"{name}Date")).toordinal()
            hours, minutes, seconds = map(int, re.findall("..", text(dataset, f"{name}Time")[:6].ljust(6, "0")))
            return day + (hours + (minutes + seconds / 60) / 60) / 24
    return 0.0


def is_mirrored(dataset: Dataset) -> bool:
    """Its rows run towards the patient's right."""
    return text(dataset, "PatientOrientation").startswith("R")


def instance_uid(dataset: Dataset) -> str:
    return text(dataset, "SOPInstanceUID") or text(dataset.file_meta, "MediaStorageSOPInstanceUID")


def sop_class(dataset: Dataset) -> uid.UID:
    return uid.UID(text(dataset, "SOPClassUID") or text(dataset.file_meta, "MediaStorageSOPClassUID"))


def device_tags_are_dummies(dataset: Dataset) -> bool:
    """Whether the header says that it was de-identified by a profile that replaces them (PS3.15 E.3.8)."""
    codes = {text(item, "CodeValue") for item in _values(dataset, "DeidentificationMethodCodeSequence")}
    return _BASIC_PROFILE in codes and _DEVICE_RETAINED not in codes


def pixel_spacing(dataset: Dataset, keywords: Sequence[str] = ("PixelSpacing", "ImagerPixelSpacing")) -> Spacing | None:
    for keyword in keywords:
        if len(spacing := numbers(dataset, keyword)) == 2 and min(spacing) > 0:
            return spacing[0], spacing[1]
    return None


def spacing_kind(dataset: Dataset) -> str:
    """Where `pixel_spacing` holds (PS3.3 10.7.1): at the `detector`, in the patient if `calibrated`, or `unstated`."""
    own, at_detector = (pixel_spacing(dataset, [it]) for it in ("PixelSpacing", "ImagerPixelSpacing"))
    if own and text(dataset, "PixelSpacingCalibrationType"):
        return "calibrated"
    scanned = at_detector or pixel_spacing(dataset, ["NominalScannedPixelSpacing"])
    if not (own and scanned):
        return "detector" if at_detector else "unstated"
    return "detector" if np.allclose(own, scanned, rtol=1e-3) else "calibrated"


def itk_grid(dataset: Dataset) -> Grid:
    """Where ITK places the picture. Which spacing it reads depends on the SOP class."""
    is_capture = "SecondaryCapture" in sop_class(dataset).keyword
    keywords = ("PixelSpacing", "NominalScannedPixelSpacing") if is_capture else ("ImagerPixelSpacing",)
    down, across = pixel_spacing(dataset, keywords) or (1.0, 1.0)
    origin, cosines = numbers(dataset, "ImagePositionPatient"), np.array(numbers(dataset, "ImageOrientationPatient"))
    if len(cosines) != 6 or not np.isclose(np.linalg.norm(np.cross(cosines[:3], cosines[3:])), 1, atol=0.01):
        cosines = np.array([1.0, 0, 0, 0, 1, 0])
    steps = (tuple(step.tolist()) for step in (across * cosines[:3], down * cosines[3:]))
    return Grid(tuple(origin) if len(origin) == 3 else (0.0, 0.0, 0.0), *steps)
