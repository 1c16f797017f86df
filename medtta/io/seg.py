"""DICOM SEG: a radiograph's masks, a segment each, and what they say of their own standing."""

import hashlib
import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import highdicom as hd
import numpy as np
from pydicom import Dataset, FileMetaDataset, uid

from medtta import __version__
from medtta.anatomy.names import names_lung
from medtta.imaging.sides import full_size_sides
from medtta.imaging.turns import Turn
from medtta.io.dicom_header import instance_uid, is_mirrored, numbers, read_dicom, sop_class, text
from medtta.io.labels.seg import seg_segments
from medtta.io.labels.values import Segment
from medtta.io.seg_codes import describe_segment
from medtta.io.sources import open_source

Standing = Literal["accepted", "abstained", "checked", "corrected"]

WARNING = "ABSTAINED, do not use: "
SIDES_IN_DOUBT = "; sides unsure"
_STANDINGS = {  # The series' number and description, and the content label
    "accepted": (900, "medtta lung masks", "LUNGS"),
    "abstained": (999, f"{WARNING}medtta lung masks", "ABSTAINED"),
    "checked": (901, "medtta lung masks, checked by a person", "CHECKED"),
    "corrected": (902, "medtta lung masks, corrected by a person", "CORRECTED"),
}
_LOSSY_METHODS = {uid.JPEGBaseline8Bit: "ISO_10918_1", uid.JPEGExtended12Bit: "ISO_10918_1"}
_COPIED_IF_VALID = {
    **dict.fromkeys(("PatientName", "ReferringPhysicianName"), r"[^=]{0,64}(=[^=]{0,64}){0,2}"),
    **dict.fromkeys(("AccessionNumber", "StudyID"), ".{1,16}"),
    "PatientID": ".+",  # Valid or not, it is what files the SEG under its patient.
    "PatientBirthDate": r"(18|19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])",
    "StudyDate": r"(18|19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])",
    "StudyTime": r"([01]\d|2[0-3])([0-5]\d([0-5]\d(\.\d{1,6})?)?)?",
    "PatientSex": "[MFO]",
}


def new_seg(
    lungs: np.ndarray,
    classes: Sequence[tuple[str, bool, np.ndarray]],
    radiograph: Path,
    standing: Standing,
    turn: Turn | None = None,
    doubts_sides: bool = False,
) -> bytes:
    """A segment for each of `classes`: its name, whether it is lung, and its mask.

    Without classes, the lungs are split into right and left by where they lie. `turn` laid the radiograph upright,
    with the heart on the right of the picture.
    """
    with open_source(radiograph) as file:
        header = read_dicom(file, pixels=False)
    turn = turn or Turn(flips=(-1,) if is_mirrored(header) else ())
    if not classes:
        right, left = map(turn.undo, full_size_sides(turn.apply(lungs)))
        classes = [("Right lung", True, right), ("Left lung", True, left)]

    # highdicom's checks on full-size frames take as long as the rest of a run, so it is given small, empty ones.
    source = _source(header, lungs)
    seg = hd.seg.Segmentation(
        source_images=[source],
        pixel_array=np.zeros((1, source.Rows, source.Columns, len(classes)), bool),
        segmentation_type="BINARY",
        segment_descriptions=[describe_segment(number, *it[:2]) for number, it in enumerate(classes, 1)],
        series_instance_uid=hd.UID(),
        sop_instance_uid=hd.UID(),
        series_number=1,
        instance_number=1,
        manufacturer="medtta",
        manufacturer_model_name="medtta",
        software_versions=__version__,
        device_serial_number="0",
        series_description=SIDES_IN_DOUBT * doubts_sides,
        content_label="LUNGS",
        omit_empty_frames=False,
    )
    seg._db_con.close()  # Its index of frames. Left to the garbage collector, these scatter over the heap and pin it.
    seg.SpecificCharacterSet, seg.PatientOrientation = "ISO_IR 192", _orientation(header, turn)
    _copy_deidentification(header, seg)
    return _finished(seg, [mask for *_, mask in classes], standing)


def read_segments(content: bytes) -> list[Segment]:
    """Of one of our own SEGs."""
    return seg_segments(read_dicom(io.BytesIO(content), pixels=True), "")


def restated(content: bytes, standing: Standing, masks: Sequence[np.ndarray] = ()) -> bytes:
    """One of our own SEGs as a new instance, with another standing and perhaps other masks."""
    seg = read_dicom(io.BytesIO(content), pixels=True)
    return _finished(seg, masks or [mask for _, mask in seg_segments(seg, "")], standing)


def _finished(seg: Dataset, masks: Sequence[np.ndarray], standing: Standing) -> bytes:
    """Its UIDs follow from its source, masks and standing: the same result has the same, and any other has new ones."""
    frames = np.stack(masks)
    packed = np.packbits(frames, axis=None, bitorder="little").tobytes()
    seg.Rows, seg.Columns, seg.PixelData = *frames.shape[1:], packed + bytes(len(packed) % 2)
    overlaps = np.count_nonzero(frames) > np.count_nonzero(frames.any(0))
    seg.SegmentsOverlap = "YES" if overlaps else "NO"

    doubt = SIDES_IN_DOUBT * str(seg.get("SeriesDescription", "")).endswith(SIDES_IN_DOUBT)
    seg.SeriesNumber, description, seg.ContentLabel = _STANDINGS[standing]
    if not any(names_lung(it.SegmentedPropertyTypeCodeSequence[0].CodeMeaning) for it in seg.SegmentSequence):
        description, seg.ContentLabel = description.replace("lung ", ""), seg.ContentLabel.replace("LUNGS", "MASKS")
    seg.SeriesDescription = description + doubt
    for segment in seg.SegmentSequence:
        segment.SegmentLabel = WARNING * (standing == "abstained") + segment.SegmentLabel.removeprefix(WARNING)
        segment.SegmentAlgorithmType = "SEMIAUTOMATIC" if standing == "corrected" else "AUTOMATIC"

    seeds = [seg.SourceImageSequence[0].ReferencedSOPInstanceUID, hashlib.sha256(packed).hexdigest(), standing]
    seg.SeriesInstanceUID = uid.generate_uid(entropy_srcs=[*seeds, "series"])
    seg.SOPInstanceUID = seg.file_meta.MediaStorageSOPInstanceUID = uid.generate_uid(entropy_srcs=[*seeds, "instance"])
    content = io.BytesIO()
    seg.save_as(content, enforce_file_format=True)
    return content.getvalue()


def _source(header: Dataset, lungs: np.ndarray) -> Dataset:
    """The header as highdicom needs it: every patient and study tag present, and valid or empty."""
    source = Dataset()
    source.file_meta = FileMetaDataset()
    source.file_meta.TransferSyntaxUID = header.file_meta.TransferSyntaxUID
    source.SOPClassUID = sop_class(header) or uid.SecondaryCaptureImageStorage
    source.SOPInstanceUID = instance_uid(header) or uid.generate_uid(entropy_srcs=[np.packbits(lungs).tobytes().hex()])
    for keyword in ("SeriesInstanceUID", "StudyInstanceUID"):
        invented = uid.generate_uid(entropy_srcs=[source.SOPInstanceUID, keyword])
        setattr(source, keyword, text(header, keyword) or invented)
    for keyword, pattern in _COPIED_IF_VALID.items():
        value = str(header.get(keyword) or "") if keyword.endswith("Name") else text(header, keyword)
        setattr(source, keyword, value if re.fullmatch(pattern, value) else "")
    if issuer := text(header, "IssuerOfPatientID"):
        source.IssuerOfPatientID = issuer
    _copy_lossy_compression(header, source)
    # No spacing: without a frame of reference a SEG has its source's, and ITK refuses pixel measures that lack a plane.
    source.Rows, source.Columns, source.PatientOrientation = 8, 8, ["L", "F"]
    return source


def _copy_lossy_compression(header: Dataset, source: Dataset) -> None:
    method = _LOSSY_METHODS.get(header.file_meta.TransferSyntaxUID)
    if method or text(header, "LossyImageCompression") == "01":
        source.LossyImageCompression = "01"
        if ratios := numbers(header, "LossyImageCompressionRatio"):
            source.LossyImageCompressionRatio = [f"{ratio:.8g}" for ratio in ratios]
        if methods := text(header, "LossyImageCompressionMethod").split() or method:
            source.LossyImageCompressionMethod = methods


def _copy_deidentification(header: Dataset, seg: Dataset) -> None:
    if (removed := text(header, "PatientIdentityRemoved").upper()) not in ("YES", "NO"):
        return
    seg.PatientIdentityRemoved = removed
    described = [
        keyword for keyword in ("DeidentificationMethod", "DeidentificationMethodCodeSequence") if header.get(keyword)
    ]
    for keyword in described:
        seg[keyword] = header[keyword]
    if removed == "YES" and not described:  # One of them is then required.
        seg.DeidentificationMethod = "As the source image, which does not say how"


def _orientation(header: Dataset, turn: Turn) -> list[str]:
    """The source's own where that is valid. Otherwise the directions of its rows and columns, as its pixels show."""
    stated = text(header, "PatientOrientation").split()
    if len(stated) == 2 and stated[0] != stated[1] and all(re.fullmatch("[APLRHF]{1,3}", it) for it in stated):
        return stated
    upright = ["R" if -1 in turn.flips else "L", "H" if -2 in turn.flips else "F"]
    return upright[::-1] if turn.transpose else upright
