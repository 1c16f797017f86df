"""Reading labels and masks, of any format."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from medtta.anatomy.names import is_background, kind_of
from medtta.errors import MedttaError, Unreadable, one_line
from medtta.imaging.dice import dice
from medtta.io.decoders import in_child_process
from medtta.io.dicom_header import read_dicom
from medtta.io.formats import file_format
from medtta.io.grid import Grid
from medtta.io.labels.drawings import Drawing
from medtta.io.labels.geometry import lay_on
from medtta.io.labels.legend import FILE as LEGEND
from medtta.io.labels.legend import HOW_TO_SAY, Legend
from medtta.io.labels.seg import seg_segments
from medtta.io.labels.values import VOID, Segment, Unclear, choose_lungs, picture_label, split_classes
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
class LabelFile:
    path: Path
    legend: Legend | None = None
    drawing: Drawing | None = None
    """Where the file is a tool's export: what it holds of this one picture."""


@dataclass(frozen=True)
class _Stored:
    segments: list[Segment]
    format: str
    grid: Grid | None = None
    corner: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Label:
    """On the radiograph's grid. Segments without names come in the order of their values."""

    files: list[list[Segment]]
    format: str
    ignored: np.ndarray | None
    """What it marks as `ignore`."""

    @property
    def segments(self) -> list[Segment]:
        return [it for segments in self.files for it in segments]

    @property
    def region(self) -> np.ndarray:
        """Everything that is marked."""
        return np.logical_or.reduce([mask for _, mask in self.segments])

    def lungs(self) -> np.ndarray:
        """Raises `Unreadable` with the cause, also for what can't be a label of lungs."""
        try:
            lungs = np.logical_or.reduce([_lungs_of(segments) for segments in self.files])
        except Unclear as error:
            raise Unreadable(f"{error}; {HOW_TO_SAY}") from None
        if not lungs.any():
            raise Unreadable("it is empty")
        if np.concatenate([lungs[0], lungs[-1], lungs[:, 0], lungs[:, -1]]).mean() > 0.7:
            raise Unreadable("it is inverted, or has no background: it must be 0, or black, outside the lungs")
        return lungs

    def reading(self, taken: Mapping[str, np.ndarray]) -> str:
        """In words: which of its values or segments went into each of the classes that were `taken` from it."""
        parts = []
        for name, mask in (it for it in self.segments if it[1].any()):
            holding = [(it.sum(), called) for called, it in taken.items() if not (mask & ~it).any()]
            parts.append(f"{name or 'the marked part'} as {min(holding)[1] if holding else 'nothing that is scored'}")
        return f"{self.format}: {', '.join(dict.fromkeys(parts)) or 'empty'}"


def read_mask(path: Path) -> np.ndarray:
    """Everything that is marked in one of our own masks, rows first."""
    return np.logical_or.reduce([mask for _, mask in _read(LabelFile(path), Subject(())).segments])


def read_numbers(path: Path) -> np.ndarray:
    """One of our own label maps."""
    file = read_source(path)
    return np.asarray(open_picture(file)) if file_format(path) == "picture" else nifti_values(open_nifti(file))


def read_label(files: Sequence[LabelFile], subject: Subject) -> Label:
    stored = [in_child_process(_read, replace(it, path=it.path.absolute()), subject) for it in files]
    laid = [
        [(name, lay_on(mask, it.grid, subject.shape, subject.grid, it.corner)) for name, mask in it.segments]
        for it in stored
    ]
    ignored = [mask for segments in laid for name, mask in segments if _is_ignored(name)]
    nothing = [("", np.zeros(subject.shape, bool))]
    kept = [[it for it in segments if not _is_no_class(it[0])] or nothing for segments in laid]
    void = " with a void outline" * any(name == VOID for segments in laid for name, _ in segments)
    return Label(kept, stored[0].format + void, np.logical_or.reduce(ignored) if ignored else None)


def _is_ignored(name: str) -> bool:
    return "ignore" in words(name)


def _is_no_class(name: str) -> bool:
    return name.casefold() == VOID or _is_ignored(name) or is_background(name.strip("_"))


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


def _lungs_of(segments: Sequence[Segment]) -> np.ndarray:
    if not (possible := [it for it in segments if kind_of(it[0]) in ("lung", "unknown")]):
        raise Unreadable(f"none of its segments is a lung: the first is {segments[0][0][:40]!r}")
    return choose_lungs(possible)


def _read(label: LabelFile, subject: Subject) -> _Stored:
    path, legend = label.path, label.legend
    split, by = (legend.of_values, f", by {LEGEND}") if legend else (split_classes, "")
    try:
        if label.drawing:
            segments = label.drawing.segments(subject.shape)
            return _Stored(legend.renamed(segments) if legend else segments, label.drawing.format)
        other_picture = _OTHER_PICTURES.get(path.suffix.lower())
        kind = "picture" if other_picture else file_format(path)
        if kind == "itk":
            with open_itk(path) as reader:
                return _itk_label(reader, split, by)
        file = read_source(path)
        if kind == "dicom":
            return _Stored(seg_segments(read_dicom(file, pixels=True), subject.sop_uid), "DICOM SEG")
        if kind == "nifti":
            image = open_nifti(file)
            return _Stored(split(nifti_values(image)), f"NIfTI{by}", nifti_grid(image))
        picture = open_picture(file, [*RADIOGRAPH_FORMATS, *filter(None, [other_picture])])
        return _Stored(
            legend.of_picture(picture) if legend else split_classes(picture_label(picture)), f"{picture.format}{by}"
        )
    except Unclear as error:
        raise Unreadable(f"{error}; {HOW_TO_SAY}") from None
    except MedttaError:
        raise
    except Exception as error:  # Damaged files make the decoders raise every kind there is.
        raise Unreadable(one_line(error)) from error


def _itk_label(reader: Any, split: Callable[[np.ndarray], list[Segment]], by: str) -> _Stored:
    """3D Slicer's .seg.nrrd names its segments, which may lie in several layers."""
    layers = itk_values(reader)
    fields = {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys() if key.startswith("Segment")}
    segments = []
    for number in sorted(int(found[1]) for key in fields if (found := re.fullmatch(r"Segment(\d+)_Name", key))):
        layer = layers[..., int(fields.get(f"Segment{number}_Layer", min(number, layers.shape[-1] - 1)))]
        value = fields.get(f"Segment{number}_LabelValue")
        segments.append((fields[f"Segment{number}_Name"], layer == int(value) if value else layer != 0))
    format = "Slicer's segments" if segments else f"NRRD or MetaImage{by}"
    segments = segments or [segment for layer in np.moveaxis(layers, -1, 0) for segment in split(layer)]
    offset = fields.get("Segmentation_ReferenceImageExtentOffset", "").split()
    corner = (int(offset[1]), int(offset[0])) if offset and reader.GetSize()[2:] in ((), (1,)) else None
    return _Stored(segments, format, itk_grid(reader), corner)
