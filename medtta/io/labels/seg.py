"""Labels as DICOM SEG."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from pydicom import Dataset
from pydicom.pixels import pixel_array

from medtta.errors import Unreadable
from medtta.io.dicom_header import numbers, read_dicom, text
from medtta.io.limits import check_shape
from medtta.io.sources import open_source

MAX_SEG_FRAMES = 64
"""For one radiograph."""


def source_uids(path: Path) -> list[str] | None:
    """The images that a SEG refers to, or None for any other DICOM file."""
    with open_source(path) as file:
        seg = read_dicom(file, pixels=False)
    return _references(seg) if text(seg, "Modality") == "SEG" else None


def seg_segments(seg: Dataset, sop_uid: str) -> list[tuple[str, np.ndarray]]:
    """The name and mask of each segment of one radiograph.

    highdicom's reader is not used, since it refuses SEGs with small flaws, as many programs write them.
    """
    check_shape(seg.Rows, seg.Columns)
    names = {item.SegmentNumber: _name(item) for item in seg.SegmentSequence if item.SegmentNumber}
    segments: dict[int, np.ndarray] = {}
    for index, groups in _frames_of(seg, sop_uid):
        frame = _frame(seg, index)
        if seg.SegmentationType == "LABELMAP":
            found = {number: frame == number for number in np.unique(frame).tolist() if number in names}
        else:
            named = next(it.SegmentIdentificationSequence[0] for it in groups if "SegmentIdentificationSequence" in it)
            found = {named.ReferencedSegmentNumber: frame > seg.get("MaximumFractionalValue", 1) // 2}
        for number, mask in found.items():
            segments[number] = segments.get(number, False) | mask
    return [(names[number], mask) for number, mask in segments.items()] or [
        ("", np.zeros((seg.Rows, seg.Columns), bool))
    ]


def _name(segment: Dataset) -> str:
    return f"{text(segment, 'SegmentLabel')} ({text(segment.SegmentedPropertyTypeCodeSequence[0], 'CodeMeaning')})"


def _frames_of(seg: Dataset, sop_uid: str) -> Iterator[tuple[int, list[Dataset]]]:
    """The index and functional groups of each frame that belongs to this radiograph."""
    count = int(max(numbers(seg, "NumberOfFrames"), default=1))
    own = seg.get("PerFrameFunctionalGroupsSequence", [])
    of_several = len({uid for groups in own for uid in _references(groups)}) > 1
    if of_several and sop_uid not in _references(seg):
        raise Unreadable("the SEG is of several images, and this radiograph's SOP Instance UID is none of theirs")
    indices = (
        [index for index, groups in enumerate(own) if sop_uid in _references(groups)] if of_several else range(count)
    )
    if len(indices) > MAX_SEG_FRAMES:
        raise Unreadable(f"the SEG is past the limit of {MAX_SEG_FRAMES} frames for a radiograph")
    for index in indices:
        yield index, [*own[index : index + 1], *seg.SharedFunctionalGroupsSequence]


def _frame(seg: Dataset, index: int) -> np.ndarray:
    if seg.BitsAllocated != 1 or seg.file_meta.TransferSyntaxUID.is_compressed:
        return pixel_array(seg, index=index)
    # Frames of single bits need not start on a byte, and pydicom 3.0 then reads one byte too few.
    size = seg.Rows * seg.Columns
    first_byte, first_bit = divmod(index * size, 8)
    packed = np.frombuffer(seg.PixelData, np.uint8)[first_byte : first_byte + size // 8 + 2]
    return np.unpackbits(packed, bitorder="little")[first_bit : first_bit + size].reshape(seg.Rows, seg.Columns)


def _references(dataset: Dataset) -> list[str]:
    return [str(element.value) for element in dataset.iterall() if element.keyword == "ReferencedSOPInstanceUID"]
