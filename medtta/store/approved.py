"""Making masks/ and labelmaps/ hold what a person approved, in every format of the run."""

import io
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Final

import numpy as np

from medtta.anatomy.names import kind_of, names_lung
from medtta.errors import MedttaError
from medtta.imaging.labelmaps import as_labelmap, with_other_lungs
from medtta.imaging.turns import Turn
from medtta.io import masks
from medtta.io.labels.reading import read_mask, read_numbers
from medtta.io.labels.values import Segment
from medtta.io.sources import checksum
from medtta.io.text import digest
from medtta.io.volumes import open_nifti
from medtta.store.applied import Applied
from medtta.store.journal import Record
from medtta.store.layout import (
    BEFORE_REVIEW,
    CORRECTED,
    IF_ABSTAINED,
    LABELMAP_FOLDERS,
    MASK_FOLDERS,
    PATH_COLUMNS,
    SUFFIXES,
    folder_of,
    moved,
    output_name,
)
from medtta.store.own_files import is_unchanged, size_of, write_own
from medtta.store.results import Result
from medtta.store.reviews import LAPSED, Decision, Reviews


def models_own(run: Path, record: Record, name: str) -> Path | None:
    """One of the model's outputs as it was written, wherever a person or a decision has moved it."""
    places = [run / BEFORE_REVIEW / moved(name, True), run / name, run / moved(name, True), run / moved(name, False)]
    written = record.outputs[name]  # Format 1 kept no checksums.
    return next((path for path in places if (is_unchanged(path, written) if written else size_of(path))), None)


def models_mask(run: Path, record: Record) -> Path | None:
    """In the first format that is as the model made it."""
    return next(filter(None, (models_own(run, record, name) for name in record.masks)), None)


@dataclass(frozen=True)
class Approvals:
    """Hold the run's `tables_lock`."""

    run: Path
    description: Mapping[str, Any]
    reviews: Reviews

    @cached_property
    def files(self) -> set[str]:
        """Those with rows in reviews.csv, or that had some before a person took them out."""
        return {*self.reviews.by_file, *(applied.file for applied in Applied.all_of(self.run))}

    def bring_about(self, result: Result, record: Record | None) -> Result:
        """Put a radiograph's files as its standing decision says, or as the model left them. Returns its row."""
        applied, decision = Applied.read(self.run, result.file), self.reviews.standing(result.file, record)
        if decision and applied.decision == digest(repr(decision)):
            return replace(result, **applied.columns)  # type: ignore[arg-type]
        own = record.result if record else replace(result, note="")
        columns: dict[str, Any] = {column: getattr(own, column) for column in (*PATH_COLUMNS, "note")} | {"review": ""}
        if decision:
            applied = self._apply(decision, record, applied.without_approved_files(self.run))
            columns |= {it: _place(columns[it], applied) for it in PATH_COLUMNS} | {"review": decision.decision}
        else:
            applied.withdraw(self.run)
            applied = Applied(result.file)
            columns["note"] = "; ".join(filter(None, [own.note, LAPSED if self.reviews.latest(result.file) else ""]))
        replace(applied, decision=digest(repr(decision)) if decision else "", columns=columns).save(self.run)
        return replace(result, **columns)

    def _apply(self, decision: Decision, record: Record | None, applied: Applied) -> Applied:
        if record is None:
            return applied
        names = [name for name in record.outputs if folder_of(moved(name, True)) in IF_ABSTAINED]
        applied = applied.with_moved(self.run, [moved(name, True) for name in names])
        if decision.decision == "accepted":
            found = {name: path for name in names if (path := models_own(self.run, record, name))}
            contents = {moved(name, True): _checked(name, path.read_bytes()) for name, path in found.items()}
        elif decision.decision == "corrected":
            lungs = self.correction(decision)
            names = [name for name in names if folder_of(name) in (*MASK_FOLDERS, *LABELMAP_FOLDERS)]
            contents = {moved(name, True): it for name in names if (it := self._corrected(name, record, lungs))}
            contents[output_name(CORRECTED, decision.file, "png")] = masks.png(lungs)
        else:
            return applied
        applied = replace(applied, written={name: checksum(it) for name, it in contents.items()}).save(self.run)
        for name, content in contents.items():
            write_own(self.run, name, content, durable=True)
        return applied

    def correction(self, decision: Decision) -> np.ndarray:
        if (
            ".." in Path(decision.mask).parts
            or Path(decision.mask).is_absolute()
            or not size_of(self.run / decision.mask)
        ):
            raise MedttaError(
                f"reviews.csv names the correction {decision.mask} of {decision.file}, which is not in {self.run}; "
                "put it back, or undo that decision"
            )
        return read_mask(self.run / decision.mask)

    def _corrected(self, name: str, record: Record, lungs: np.ndarray) -> bytes | None:
        """The model's file gives the header and the other classes."""
        own, turn, values = models_own(self.run, record, name), record.turn or Turn(), lungs
        if name.endswith(SUFFIXES["seg"]):
            return self._corrected_seg(own, record, lungs)
        if folder_of(name) in LABELMAP_FOLDERS:
            if own is None:
                return None
            numbers, classes = read_numbers(own), self.description["classes"]
            indices = [number - 1 for number in self.description["lung_classes"]]
            segments = [(name, numbers == int(number)) for number, name in classes.items()]
            values = as_labelmap(_with_correction(segments, indices, lungs, turn), indices)
        if name.endswith(SUFFIXES["png"]):
            return masks.png(values)
        return masks.nifti(values, record.grid, open_nifti(io.BytesIO(own.read_bytes())) if own else None)

    def _corrected_seg(self, own: Path | None, record: Record, lungs: np.ndarray) -> bytes:
        from medtta.io.seg import new_seg, read_segments, restated  # highdicom is slow to import.

        standing: Final = "corrected"
        if own is None:
            return new_seg(lungs, (), Path(self.description["input"]) / record.result.file, standing, record.turn)
        segments = read_segments(own.read_bytes())
        indices = [index for index, (name, _) in enumerate(segments) if names_lung(name.rpartition("(")[2])]
        return restated(own.read_bytes(), standing, _with_correction(segments, indices, lungs, record.turn or Turn()))


def _with_correction(segments: list[Segment], lungs: list[int], mask: np.ndarray, turn: Turn) -> list[np.ndarray]:
    """The mask is of the classes at the places `lungs`, or without any of all. What lies over a lung stays."""
    names = {index: name for index, (name, _) in enumerate(segments) if index in lungs or not lungs}
    hearts = [index for index, (name, _) in enumerate(segments) if kind_of(name.rpartition("(")[2]) == "heart"]
    return with_other_lungs([it for _, it in segments], names, mask, turn, hearts)


def _checked(name: str, content: bytes) -> bytes:
    if not name.endswith(SUFFIXES["seg"]):
        return content
    from medtta.io.seg import restated

    return restated(content, "checked")


def _place(name: str, applied: Applied) -> str:
    """Of the approved file, or without one of the model's."""
    if moved(name, True) in applied.written:
        return moved(name, True)
    return f"{BEFORE_REVIEW}/{name}" if name in applied.moved else name
