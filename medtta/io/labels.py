"""Finding and reading the labels of radiographs: PNG, NIfTI, NRRD or DICOM SEG."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import numpy as np
from pydicom import Dataset
from pydicom.pixels import iter_pixels

from medtta.errors import MedttaError, Unreadable, one_line
from medtta.io.dicom_header import numbers, read_dicom, text
from medtta.io.formats import file_format
from medtta.io.inventory import quiet_pydicom
from medtta.io.limits import check_bytes, check_shape
from medtta.io.pictures import nifti_values, picture_values
from medtta.io.walk import walk

MAX_SEG_FRAMES = 64
_ITK_SUFFIXES = (".nrrd", ".mha")
_SUFFIX = re.compile(r"(\.seg)?\.(png|jpe?g|nii|nii\.gz|nrrd|mha|dcm|dicom|ima|img)$")


@dataclass
class Matches:
    """Which label belongs to which radiograph, by the radiograph's relative path."""

    labels: dict[str, Path] = field(default_factory=dict)
    ambiguous: dict[str, str] = field(default_factory=dict)
    unused: list[str] = field(default_factory=list)


def match_labels(folder: Path, sop_uids: Mapping[str, str]) -> Matches:
    """Match by relative path, then by SOP Instance UID, then by file stem. The first way that finds any decides."""
    if not folder.is_dir():
        raise MedttaError(f"the folder {folder} does not exist")
    names = [name for name, _ in walk(folder) if not PurePosixPath(name).name.startswith(".")]
    by_path, by_uid, by_stem = (defaultdict[str, list[str]](list) for _ in range(3))
    known_uids, subjects = set(sop_uids.values()), {}
    with quiet_pydicom():
        for name in names:
            if (sources := _source_uids(folder / name)) is not None:
                subjects[name] = known_uids.intersection(sources)
                by_path[_bare(name)].append(name)
                by_stem[_stem(name)].append(name)
                for sop_uid in {*sources, _stem(name)}:
                    by_uid[sop_uid].append(name)

    matches, used = Matches(), set()
    ways = [
        (by_path, {file: file.casefold() for file in sop_uids}),
        (by_path, {file: _bare(file) for file in sop_uids}),
        (by_uid, sop_uids),
        (by_stem, {file: _stem(file) for file in sop_uids}),
    ]
    for index, keys in ways:
        claims: dict[str, list[str]] = defaultdict(list)
        for file, key in keys.items():
            if key and file not in matches.labels and file not in matches.ambiguous:
                claims[key].append(file)
        for key, files in claims.items():
            found = [name for name in index.get(key, []) if name not in used]
            # A SEG that says which radiograph it is of belongs to no other, whatever its name.
            found = [
                name for name in found if not subjects[name] or any(sop_uids[it] in subjects[name] for it in files)
            ]
            used.update(found)
            if len(found) == 1 == len(files):
                matches.labels[files[0]] = folder / found[0]
            elif found:
                rivals = f"{len(files)} radiographs match {', '.join(found[:3])}"
                matches.ambiguous |= dict.fromkeys(
                    files, rivals if len(files) > 1 else f"{', '.join(found[:3])} all match"
                )
    matches.unused = sorted(set(names) - used)
    return matches


def _bare(name: str) -> str:
    """Only known suffixes go: a file named by its UID has dots, but no suffix."""
    return _SUFFIX.sub("", name.casefold())


def _stem(name: str) -> str:
    return _bare(_bare(PurePosixPath(name).name))


def _source_uids(path: Path) -> list[str] | None:
    """The images that a SEG refers to; nothing for other labels; None for a file that is no label."""
    try:
        if path.suffix.lower() in _ITK_SUFFIXES or file_format(path) != "dicom":
            return []
        with path.open("rb") as file:
            seg = read_dicom(file, pixels=False)
        if text(seg, "Modality") != "SEG":
            return None
        return [str(element.value) for element in seg.iterall() if element.keyword == "ReferencedSOPInstanceUID"]
    except Exception:  # A damaged label still matches by name, and is reported when it is read.
        return [] if _SUFFIX.search(path.name.casefold()) else None


def read_mask(path: Path) -> np.ndarray:
    """True wherever the file is not zero, rows first."""
    try:
        check_bytes(path.stat().st_size)
        if path.suffix.lower() in _ITK_SUFFIXES:
            return _itk_values(path) != 0
        kind = file_format(path)
        if kind == "dicom":
            with path.open("rb") as file:
                return _seg_mask(read_dicom(file, pixels=True))
        values = nifti_values(path) if kind == "nifti" else picture_values(path)
        values = values.max(-1) if values.ndim == 3 else values
        is_lossy = path.suffix.lower() in (".jpg", ".jpeg")
        return (
            values > values.max() / 2 if is_lossy or (values.dtype.kind == "f" and values.max() <= 1) else values != 0
        )
    except MedttaError:
        raise
    except Exception as error:  # Damaged files make the decoders raise every kind there is.
        raise Unreadable(one_line(error)) from error


def _itk_values(path: Path) -> np.ndarray:
    import SimpleITK  # Slow to import, and most labels don't need it.

    reader = SimpleITK.ImageFileReader()
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    sides = [side for side in reader.GetSize() if side > 1]
    if len(sides) != 2:
        raise Unreadable(f"a label of shape {reader.GetSize()} is not one 2D picture")
    check_shape(sides[1], sides[0])
    return SimpleITK.GetArrayFromImage(reader.Execute()).reshape(sides[1], sides[0], -1).any(-1)


def _seg_mask(seg: Dataset) -> np.ndarray:
    """The union of the segments that are named as lungs, or of all if none is."""
    check_shape(seg.Rows, seg.Columns)
    if max(numbers(seg, "NumberOfFrames"), default=1) > MAX_SEG_FRAMES:
        raise Unreadable(f"the SEG is past the limit of {MAX_SEG_FRAMES} frames")
    segments = {
        item.SegmentNumber: text(item, "SegmentLabel") + text(item.SegmentedPropertyTypeCodeSequence[0], "CodeMeaning")
        for item in seg.SegmentSequence
        if item.SegmentNumber
    }
    lungs = [number for number, name in segments.items() if "lung" in name.casefold()] or list(segments)
    mask = np.zeros((seg.Rows, seg.Columns), bool)
    for index, frame in enumerate(iter_pixels(seg)):
        if seg.SegmentationType == "LABELMAP":
            mask |= np.isin(frame, lungs)
            continue
        groups = [
            *seg.get("PerFrameFunctionalGroupsSequence", [])[index : index + 1],
            *seg.SharedFunctionalGroupsSequence,
        ]
        named = next(
            group.SegmentIdentificationSequence[0] for group in groups if "SegmentIdentificationSequence" in group
        )
        if named.ReferencedSegmentNumber in lungs:
            mask |= frame > seg.get("MaximumFractionalValue", 1) // 2
    return mask
