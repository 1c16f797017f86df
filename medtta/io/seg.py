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
from medtta.io.dicom_header import pixel_spacing, read_dicom, text

_COPIED_IF_VALID = {
    **dict.fromkeys(("PatientName", "ReferringPhysicianName"), r"[^=]{1,64}(=[^=]{0,64}){0,2}"),
    **dict.fromkeys(("AccessionNumber", "StudyID"), ".{1,16}"),
    "PatientID": ".+",  # Valid or not, it is what files the SEG under its patient.
    "PatientBirthDate": r"(18|19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])",
    "StudyDate": r"(18|19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])",
    "StudyTime": r"([01]\d|2[0-3])([0-5]\d([0-5]\d(\.\d{1,6})?)?)?",
    "PatientSex": "[MFO]",
}


def lung_seg(mask: np.ndarray, radiograph: Path, *, accepted: bool) -> bytes:
    """An abstained mask says so in its series description, its content label and each segment's label."""
    with radiograph.open("rb") as file:
        header = read_dicom(file, pixels=False)
    fingerprint = hashlib.sha256(np.packbits(mask).tobytes()).hexdigest()
    source = _source(header, fingerprint)
    right, left = _sides(mask)
    if source.PatientOrientation[0] == "R":  # Rows run towards the patient's right.
        right, left = left, right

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
    seg.SpecificCharacterSet, seg.PatientOrientation = "ISO_IR 192", source.PatientOrientation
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
    source.SOPClassUID = text(header, "SOPClassUID") or uid.SecondaryCaptureImageStorage
    for keyword in ("SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID"):
        setattr(source, keyword, text(header, keyword) or uid.generate_uid(entropy_srcs=[fingerprint, keyword]))
    for keyword, pattern in _COPIED_IF_VALID.items():
        setattr(source, keyword, text(header, keyword) if re.fullmatch(pattern, text(header, keyword)) else "")
    for keyword in ("IssuerOfPatientID", "LossyImageCompression"):
        if text(header, keyword):
            setattr(source, keyword, text(header, keyword))
    source.Rows, source.Columns = header.Rows, header.Columns
    source.PatientOrientation = ["R" if text(header, "PatientOrientation").startswith("R") else "L", "F"]
    if spacing := pixel_spacing(header):
        source.PixelSpacing = [f"{step:.8g}" for step in spacing]
    return source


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
