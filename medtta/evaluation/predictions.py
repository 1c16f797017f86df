"""The masks that are scored: a run's own, or those that another tool made."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from medtta.anatomy.names import kind_of
from medtta.errors import MedttaError, NotRadiograph, Unreadable
from medtta.imaging.labelmaps import as_labelmap
from medtta.imaging.turns import Turn
from medtta.io.decoders import in_child_process
from medtta.io.inventory import Entry
from medtta.io.labels.classes import ClassLabels
from medtta.io.labels.reading import Subject, read_mask, read_numbers
from medtta.io.outlines import from_script
from medtta.io.radiograph import read_radiograph
from medtta.io.shrink import Shrink
from medtta.pipeline.scan import take_survey
from medtta.settings import Settings
from medtta.store.classes import class_kinds, own_output
from medtta.store.index import Index
from medtta.store.layout import VIEW
from medtta.store.objects import read_object
from medtta.store.records import left_out, result_for
from medtta.store.results import Result


class Lost(MedttaError):
    """The run no longer has the model's own mask."""


@dataclass(frozen=True)
class Prediction:
    mask: np.ndarray
    numbers: np.ndarray | None
    """The label map, for several classes."""
    subject: Subject
    turn: Turn = Turn()
    view: Mapping[str, Any] = field(default_factory=dict)
    """What the viewer shows: a small picture, and the outlines from before adapting."""


@dataclass(frozen=True)
class Predictions:
    place: Path
    input: Path
    results: Sequence[Result]
    kinds: dict[str, str]
    """Of the classes, in the order of their numbers. Empty for the lungs alone."""
    read: Callable[[Result], Prediction | None]
    """None for a radiograph that got no mask."""


def of_run(index: Index, results: Sequence[Result]) -> Predictions:
    """The model's own masks, whatever people have done since."""

    def read(result: Result) -> Prediction | None:
        if not result.has_mask or (record := index.record(result.file)) is None:
            return None
        mask_path, numbers = (own_output(index.run, record, it) for it in ("masks", "labelmaps"))
        if mask_path is None:
            raise Lost("the model's own mask is lost; `medtta adapt` makes it again")
        mask, view = read_mask(mask_path), {}
        with suppress(KeyError, ValueError):
            view = from_script(read_object(index.run, record.outputs[f"previews{VIEW}"]) or b"")
        subject = Subject(mask.shape, record.grid, result.sop_uid)
        return Prediction(mask, read_numbers(numbers) if numbers else None, subject, record.turn, view)

    return Predictions(index.run, Path(index.located("input") or ""), results, class_kinds(index), read)


def of_another_tool(folder: Path, images: Path, classes: Sequence[str], not_input: Sequence[Path]) -> Predictions:
    """Its masks are matched and read as labels are. All count as accepted."""
    survey = take_survey(images, Settings(), [it.resolve() for it in (*not_input, folder)])
    entries = {
        it.file: it for it in survey.entries if not (isinstance(it.problem, NotRadiograph) or it.other_view == "label")
    }
    kinds: dict[str, str] = {name: kind_of(name) for name in classes}
    masks = class_labels(folder, {file: it.sop_uid for file, it in entries.items()}, kinds)
    if not masks.files:
        raise MedttaError(f"no radiograph of {images} has a mask in {folder}")

    def row(entry: Entry) -> Result:
        if entry.file in masks.files and not entry.problem:
            return result_for(entry, "accepted", confidence=1.0)
        why = masks.shared.ambiguous.get(entry.file, "no mask matches it")
        return left_out(entry, entry.problem or (NotRadiograph if entry.other_view else Unreadable)(why))

    def read(result: Result) -> Prediction | None:
        if not result.has_mask:
            return None
        shape = in_child_process(read_radiograph, survey.root / result.file, Shrink(64)).shape
        subject = Subject(shape, entries[result.file].grid, result.sop_uid)
        label, nothing = masks.label(result.file, subject), np.zeros(shape, bool)
        found = masks.read(result.file, subject, label) if kinds else {}
        parts = [found.get(name, nothing) for name in kinds]
        if masks.has_lungs:
            mask = masks.lungs_in(result.file, label) if label and label.region.any() else nothing
        else:
            mask = np.logical_or.reduce(parts)
        lungs = [place for place, kind in enumerate(kinds.values()) if kind == "lung"]
        return Prediction(mask, as_labelmap(parts, lungs) if kinds else None, subject)

    return Predictions(folder, survey.root, [*map(row, entries.values())], kinds, read)


def class_labels(folder: Path, sop_uids: Mapping[str, str], kinds: Mapping[str, str]) -> ClassLabels:
    lungs, findings = ([it for it in kinds if kinds[it] in wanted] for wanted in (["lung"], ["finding", "unknown"]))
    return ClassLabels(folder, sop_uids, list(kinds), lungs, findings)
