"""DICOM SEG: a radiograph's mask as a right and a left lung."""

import hashlib
import io
import re
from pathlib import Path

import highdicom as hd
import numpy as np
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.sr.codedict import codes
from scipy import ndimage

from medtta import __version__
from medtta.imaging.sides import split_sides
from medtta.imaging.turns import Turn
from medtta.io.dicom_header import instance_uid, numbers, read_dicom, sop_class, text
from medtta.io.sources import open_source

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


def lung_seg(mask: np.ndarray, radiograph: Path, *, accepted: bool, turn: Turn | None = None) -> bytes:
    """An abstained mask says so in its series description, its content label and each segment's label.

    `turn` laid the radiograph upright, with the heart on the right of the picture.
    """
    with open_source(radiograph) as file:
        header = read_dicom(file, pixels=False)
    fingerprint = hashlib.sha256(np.packbits(mask).tobytes()).hexdigest()
    source = _source(header, fingerprint)
    if turn is None:  # Rows that run towards the patient's right are a mirror image.
        turn = Turn(flips=(-1,) if text(header, "PatientOrientation").startswith("R") else ())
    right, left = map(turn.undo, _sides(turn.apply(mask)))

    warning = "" if accepted else "ABSTAINED, do not use: "
    seeds = [source.SOPInstanceUID, fingerprint, warning]
    seg = hd.seg.Segmentation(
        source_images=[source],
        pixel_array=np.stack([right, left], axis=-1)[None],
        segmentation_type="BINARY",
        segment_descriptions=[_segment(1, "Right", warning), _segment(2, "Left", warning)],
        series_instance_uid=uid.generate_uid(entropy_srcs=[*seeds, "series"]),
        sop_instance_uid=uid.generate_uid(entropy_srcs=[*seeds, "instance"]),
        series_number=900 if accepted else 999,
        instance_number=1,
        manufacturer="medtta",
        manufacturer_model_name="medtta",
        software_versions=__version__,
        device_serial_number="0",
        series_description=f"{warning}medtta lung masks",
        content_label="LUNGS" if accepted else "ABSTAINED",
        omit_empty_frames=False,
    )
    seg.SpecificCharacterSet, seg.PatientOrientation = "ISO_IR 192", _orientation(header, turn)
    _copy_deidentification(header, seg)
    content = io.BytesIO()
    seg.save_as(content)
    return content.getvalue()


def _sides(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split a coarse copy, which is far quicker, and give each pixel the nearer side."""
    step = max(min(mask.shape) // 200, 1)
    to_first, to_second = (
        ndimage.distance_transform_edt(~side) if side.any() else np.full(side.shape, np.inf)
        for side in split_sides(mask[::step, ::step])
    )
    is_first = (to_first <= to_second).repeat(step, 1).repeat(step, 0)[: mask.shape[0], : mask.shape[1]]
    return mask & is_first, mask & ~is_first


def _source(header: Dataset, fingerprint: str) -> Dataset:
    """The header as highdicom needs it: every patient and study tag present, and valid or empty."""
    source = Dataset()
    source.file_meta = FileMetaDataset()
    source.file_meta.TransferSyntaxUID = header.file_meta.TransferSyntaxUID
    source.SOPClassUID = sop_class(header) or uid.SecondaryCaptureImageStorage
    source.SOPInstanceUID = instance_uid(header) or uid.generate_uid(entropy_srcs=[fingerprint, "SOPInstanceUID"])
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
    source.Rows, source.Columns, source.PatientOrientation = header.Rows, header.Columns, ["L", "F"]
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


def _segment(number: int, side: str, warning: str) -> hd.seg.SegmentDescription:
    return hd.seg.SegmentDescription(
        segment_number=number,
        segment_label=f"{warning}{side} lung",
        segmented_property_category=codes.SCT.AnatomicalStructure,
        segmented_property_type=hd.sr.CodedConcept(
            {"Right": "3341006", "Left": "44029006"}[side], "SCT", f"{side} lung"
        ),
        algorithm_type="AUTOMATIC",
        algorithm_identification=hd.AlgorithmIdentificationSequence(
            "medtta", codes.DCM.ArtificialIntelligence, __version__
        ),
    )
