"""DICOM SEG: a radiograph's masks, a segment each, and what they say of their own standing."""

import hashlib
import io
import re
from collections.abc import Sequence
from pathlib import Path

import highdicom as hd
import numpy as np
from pydicom import Dataset, uid
from pydicom.valuerep import format_number_as_ds

from medtta import __version__
from medtta.anatomy.names import names_lung
from medtta.imaging.sides import full_size_sides
from medtta.imaging.turns import Turn
from medtta.io.derived import (
    SIDES_IN_DOUBT,
    WARNING,
    Edition,
    Standing,
    as_bytes,
    copy_patient_and_study,
    filed_under,
    minimal_source,
    state_edition,
)
from medtta.io.dicom_header import is_mirrored, itk_grid, numbers, pixel_spacing, read_dicom, text
from medtta.io.labels.seg import seg_segments
from medtta.io.labels.values import Segment
from medtta.io.seg_codes import describe_segment
from medtta.io.sources import open_source

FRAME_STEP = 0.0001
"""In millimetres. ITK refuses frames that lie at exactly one place."""
_LOSSY_METHODS = {uid.JPEGBaseline8Bit: "ISO_10918_1", uid.JPEGExtended12Bit: "ISO_10918_1"}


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
    source = minimal_source(header, hashlib.sha256(np.packbits(lungs)).hexdigest())
    _copy_lossy_compression(header, source)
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
    seg.PatientOrientation = _orientation(header, turn)
    copy_patient_and_study(header, seg)
    _give_a_plane(seg, header)
    _set_frames(seg, [mask for *_, mask in classes])
    return _finished(seg, Edition(standing))


def read_segments(content: bytes) -> list[Segment]:
    """Of one of our own SEGs."""
    return seg_segments(read_dicom(io.BytesIO(content), pixels=True), "")


def restated(content: bytes, edition: Edition, masks: Sequence[np.ndarray | None] = ()) -> bytes:
    """The model's own SEG as a new instance, with another standing and perhaps other masks. None drops a segment."""
    return _finished(read_dicom(io.BytesIO(content), pixels=True), edition, masks)


def _finished(seg: Dataset, edition: Edition, masks: Sequence[np.ndarray | None] = ()) -> bytes:
    source = seg.SourceImageSequence[0].ReferencedSOPInstanceUID
    root = repr([source, filed_under(seg), hashlib.sha256(seg.PixelData).hexdigest()])
    follows_own = edition.earlier == Edition("accepted") and seg.ContentLabel != "ABSTAINED"
    has_lungs = any(names_lung(it.SegmentedPropertyTypeCodeSequence[0].CodeMeaning) for it in seg.SegmentSequence)
    state_edition(seg, edition, "lung masks" if has_lungs else "masks", root, seg.SOPInstanceUID * follows_own)
    seg.ContentLabel = (
        ("LUNGS" if has_lungs else "MASKS") if edition.standing == "accepted" else edition.standing.upper()
    )
    for segment in seg.SegmentSequence:
        segment.SegmentLabel = WARNING * (edition.standing == "abstained") + segment.SegmentLabel.removeprefix(WARNING)
        segment.SegmentAlgorithmType = "SEMIAUTOMATIC" if edition.standing == "corrected" else "AUTOMATIC"
    if masks:
        if len(kept := [place for place, it in enumerate(masks) if it is not None]) < len(masks):
            _keep_segments(seg, kept)
        _set_frames(seg, [it for it in masks if it is not None])
    return as_bytes(seg)


def _keep_segments(seg: Dataset, places: Sequence[int]) -> None:
    """An empty segment would say that its class is absent. Those that stay must be numbered from 1."""
    seg.SegmentSequence = [seg.SegmentSequence[it] for it in places]
    seg.PerFrameFunctionalGroupsSequence = [seg.PerFrameFunctionalGroupsSequence[it] for it in places]
    seg.NumberOfFrames = len(places)
    for number, (segment, frame) in enumerate(
        zip(seg.SegmentSequence, seg.PerFrameFunctionalGroupsSequence, strict=True), 1
    ):
        segment.SegmentNumber = frame.SegmentIdentificationSequence[0].ReferencedSegmentNumber = number
        content = frame.FrameContentSequence[0]
        content.DimensionIndexValues = [number, *np.atleast_1d(content.DimensionIndexValues).tolist()[1:]]
        if "PlanePositionSequence" in frame:
            frame.PlanePositionSequence[0].ImagePositionPatient = [0, 0, f"{(number - 1) * FRAME_STEP:.4f}"]


def _set_frames(seg: Dataset, masks: Sequence[np.ndarray]) -> None:
    frames = np.stack(masks)
    packed = np.packbits(frames, axis=None, bitorder="little").tobytes()
    seg.Rows, seg.Columns, seg.PixelData = *frames.shape[1:], packed + bytes(len(packed) % 2)
    seg.SegmentsOverlap = "YES" if np.count_nonzero(frames) > np.count_nonzero(frames.any(0)) else "NO"


def _give_a_plane(seg: Dataset, header: Dataset) -> None:
    """A radiograph has none, but OHIF and Slicer load no SEG without. This is the one on which ITK lays the picture."""
    by_itk, measures, orientation = itk_grid(header).spacing, Dataset(), Dataset()
    spacing = by_itk if by_itk != (1, 1) else pixel_spacing(header) or by_itk
    measures.PixelSpacing, measures.SliceThickness = [format_number_as_ds(float(it)) for it in spacing], 1
    orientation.ImageOrientationPatient = [1, 0, 0, 0, 1, 0]
    shared = seg.SharedFunctionalGroupsSequence[0]
    shared.PixelMeasuresSequence, shared.PlaneOrientationSequence = [measures], [orientation]
    for index, frame in enumerate(seg.PerFrameFunctionalGroupsSequence):
        frame.PlanePositionSequence = [position := Dataset()]
        position.ImagePositionPatient = [0, 0, f"{index * FRAME_STEP:.4f}"]
    if frame_of_reference := text(header, "FrameOfReferenceUID"):
        seg.FrameOfReferenceUID = frame_of_reference
        seg.PositionReferenceIndicator = text(header, "PositionReferenceIndicator")[:64]


def _copy_lossy_compression(header: Dataset, source: Dataset) -> None:
    method = _LOSSY_METHODS.get(header.file_meta.TransferSyntaxUID)
    if method or text(header, "LossyImageCompression") == "01":
        source.LossyImageCompression = "01"
        if ratios := numbers(header, "LossyImageCompressionRatio"):
            source.LossyImageCompressionRatio = [f"{ratio:.8g}" for ratio in ratios]
        if methods := text(header, "LossyImageCompressionMethod").split() or method:
            source.LossyImageCompressionMethod = methods


def _orientation(header: Dataset, turn: Turn) -> list[str]:
    """The source's own where that is valid. Otherwise the directions of its rows and columns, as its pixels show."""
    stated = text(header, "PatientOrientation").split()
    if len(stated) == 2 and stated[0] != stated[1] and all(re.fullmatch("[APLRHF]{1,3}", it) for it in stated):
        return stated
    upright = ["R" if -1 in turn.flips else "L", "H" if -2 in turn.flips else "F"]
    return upright[::-1] if turn.transpose else upright
