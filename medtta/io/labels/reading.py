"""Reading labels and masks, of any format."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from medtta.anatomy.names import kind_of
from medtta.errors import MedttaError, Unreadable, one_line
from medtta.imaging.dice import dice
from medtta.io.decoders import under_limits
from medtta.io.dicom_header import read_dicom
from medtta.io.formats import file_format
from medtta.io.grid import Grid
from medtta.io.labels.geometry import lay_on
from medtta.io.labels.seg import seg_segments
from medtta.io.labels.values import Segment, choose_lungs, picture_label, split_classes
from medtta.io.names import words
from medtta.io.pictures import RADIOGRAPH_FORMATS, open_picture
from medtta.io.sources import read_source
from medtta.io.volumes import itk_grid, itk_values, nifti_grid, nifti_values, open_itk, open_nifti

_OTHER_PICTURES = {".gif": "GIF", ".webp": "WEBP", ".pgm": "PPM", ".pbm": "PPM", ".ppm": "PPM", ".jp2": "JPEG2000"}
FITS_FLIPPED = 0.85
FLIPPED_GAIN = 0.06
_FLIPS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "mirrored left to right": np.fliplr,
    "flipped top to bottom": np.flipud,
    "turned half round": lambda mask: mask[::-1, ::-1],
    "transposed": np.transpose,
    "turned a quarter to the left": np.rot90,
    "turned a quarter to the right": lambda mask: np.rot90(mask, 3),
}


@dataclass(frozen=True)
class Subject:
    """The radiograph that a label is read for."""

    shape: tuple[int, ...]
    grid: Grid = Grid()
    sop_uid: str = ""


@dataclass(frozen=True)
class _Label:
    segments: list[Segment]
    grid: Grid | None = None
    corner: tuple[int, ...] | None = None


def read_mask(path: Path) -> np.ndarray:
    """Everything that is marked in one of our own masks, rows first."""
    return np.logical_or.reduce([mask for _, mask in _read(path, "").segments])


def read_numbers(path: Path) -> np.ndarray:
    """One of our own label maps."""
    file = read_source(path)
    return np.asarray(open_picture(file)) if file_format(path) == "picture" else nifti_values(open_nifti(file))


def read_segments(paths: Sequence[Path], subject: Subject) -> list[Segment]:
    """Every class of a label, on the radiograph's grid. Those without names come in the order of their values."""
    labels = [under_limits(_read, path.absolute(), subject.sop_uid) for path in paths]
    return [(name, _laid(mask, label, subject)) for label in labels for name, mask in label.segments]


def read_region(paths: Sequence[Path], subject: Subject) -> np.ndarray:
    """Everything that is marked, on the radiograph's grid."""
    return np.logical_or.reduce([mask for _, mask in read_segments(paths, subject)])


def read_lungs(paths: Sequence[Path], subject: Subject) -> np.ndarray:
    """The lungs, on the radiograph's grid.

    Raises:
        Unreadable: with the cause, also for what can't be a label of lungs.
    """
    labels = [under_limits(_read, path.absolute(), subject.sop_uid) for path in paths]
    lungs = np.logical_or.reduce([_lungs_of(label, subject) for label in labels])
    if not lungs.any():
        raise Unreadable("it is empty")
    if np.concatenate([lungs[0], lungs[-1], lungs[:, 0], lungs[:, -1]]).mean() > 0.7:
        raise Unreadable("it is inverted, or has no background: it must be 0, or black, outside the lungs")
    return lungs


def better_flip(label: np.ndarray, prediction: np.ndarray) -> str:
    """How a label was probably misplaced, if it fits a prediction far better so. Otherwise nothing."""
    step = max(min(label.shape) // 128, 1)
    prediction = prediction[::step, ::step]
    flipped = {name: flip(label) for name, flip in _FLIPS.items()}
    fits = {name: dice(it[::step, ::step], prediction) for name, it in flipped.items() if it.shape == label.shape}
    best, as_it_is = max(fits, key=fits.__getitem__), dice(label[::step, ::step], prediction)
    if fits[best] < max(FITS_FLIPPED, as_it_is + FLIPPED_GAIN):
        return ""
    return f"it fits far better {best} (Dice {fits[best]:.2f} against {as_it_is:.2f})"


def _lungs_of(label: _Label, subject: Subject) -> np.ndarray:
    segments = [
        (name, mask)
        for name, mask in label.segments
        if kind_of(name) in ("lung", "unknown") and "ignore" not in words(name)
    ]
    if not segments:
        raise Unreadable(f"none of its segments is a lung: the first is {label.segments[0][0][:40]!r}")
    return choose_lungs([(name, _laid(mask, label, subject)) for name, mask in segments])


def _laid(mask: np.ndarray, label: _Label, subject: Subject) -> np.ndarray:
    return lay_on(mask, label.grid, subject.shape, subject.grid, label.corner)


def _read(path: Path, sop_uid: str) -> _Label:
    try:
        other_picture = _OTHER_PICTURES.get(path.suffix.lower())
        kind = "picture" if other_picture else file_format(path)
        if kind == "itk":
            with open_itk(path) as reader:
                return _itk_label(reader)
        file = read_source(path)
        if kind == "dicom":
            return _Label(seg_segments(read_dicom(file, pixels=True), sop_uid))
        if kind == "nifti":
            image = open_nifti(file)
            return _Label(split_classes(nifti_values(image)), nifti_grid(image))
        formats = [*RADIOGRAPH_FORMATS, *filter(None, [other_picture])]
        return _Label(split_classes(picture_label(open_picture(file, formats))))
    except MedttaError:
        raise
    except Exception as error:  # Damaged files make the decoders raise every kind there is.
        raise Unreadable(one_line(error)) from error


def _itk_label(reader: Any) -> _Label:
    """3D Slicer's .seg.nrrd names its segments, which may lie in several layers."""
    layers = itk_values(reader)
    fields = {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys() if key.startswith("Segment")}
    segments = []
    for number in sorted(int(found[1]) for key in fields if (found := re.fullmatch(r"Segment(\d+)_Name", key))):
        layer = layers[..., int(fields.get(f"Segment{number}_Layer", min(number, layers.shape[-1] - 1)))]
        value = fields.get(f"Segment{number}_LabelValue")
        segments.append((fields[f"Segment{number}_Name"], layer == int(value) if value else layer != 0))
    segments = segments or [segment for layer in np.moveaxis(layers, -1, 0) for segment in split_classes(layer)]
    offset = fields.get("Segmentation_ReferenceImageExtentOffset", "").split()
    corner = (int(offset[1]), int(offset[0])) if offset and reader.GetSize()[2:] in ((), (1,)) else None
    return _Label(segments, itk_grid(reader), corner)
