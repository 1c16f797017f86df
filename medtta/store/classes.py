"""Each class's mask of a radiograph: the model's, or as a person has corrected it."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from medtta.imaging.labelmaps import with_other_lungs
from medtta.io.labels.reading import read_mask, read_numbers
from medtta.store.index import Index
from medtta.store.layout import SEG, folder_of
from medtta.store.objects import has_object, read_object
from medtta.store.records import Decision, Record

Classes = dict[str, np.ndarray]
LUNGS = "lung"
"""The one class of a run that has no other."""


def own_output(run: Path, record: Record, *folders: str) -> Path | None:
    """The model's, from the first of `folders` that has it."""
    names = (name for folder in folders for output, name in record.outputs.items() if folder_of(output) == folder)
    return next((run / name for name in names if has_object(run, name)), None)


def class_kinds(index: Index) -> dict[str, str]:
    """Of a run's classes, in the order of their numbers. Empty if its one class is the lungs."""
    kinds = index.fact("class_kinds")
    return {name: kinds[number] for number, name in index.fact("classes", {}).items()}


def in_mask(kinds: Mapping[str, str]) -> list[str]:
    """The classes that make up `masks/`: the lungs, or without them all."""
    return [name for name, kind in kinds.items() if kind == "lung"] or [*kinds] or [LUNGS]


def exclusive_classes(index: Index) -> list[str]:
    """Organs of a softmax, of which a pixel can be only one."""
    kinds, overlapping = class_kinds(index), index.fact("_overlapping", [])
    return [name for name, kind in kinds.items() if kind in ("lung", "heart") and name not in overlapping]


def present_classes(index: Index, record: Record, decision: Decision | None) -> Classes | None:
    """On the file's own grid, rejected ones too. None if the run has lost them."""
    run, kinds = index.run, class_kinds(index)
    if decision and (
        objects := decision.classes or (decision.correction and not kinds and {LUNGS: decision.correction})
    ):
        is_there = all(read_object(run, it) for it in objects.values())
        return {name: read_mask(run / it) for name, it in objects.items()} if is_there else None
    own = _models_classes(index, record, kinds)
    if not (own and decision and decision.correction):
        return own
    return (
        with_mask(index, record, own, read_mask(run / decision.correction))
        if read_object(run, decision.correction)
        else None
    )


def with_mask(index: Index, record: Record, classes: Classes, mask: np.ndarray) -> Classes:
    """With another mask of the lungs, or without them of all classes. What lies over a lung stays."""
    kinds, names = class_kinds(index), [*classes]
    parts = {names.index(it): it for it in in_mask(kinds)}
    hearts = [place for place, it in enumerate(names) if kinds.get(it) == "heart" and place not in parts]
    return dict(zip(names, with_other_lungs([*classes.values()], parts, mask, record.turn, hearts), strict=True))


def _models_classes(index: Index, record: Record, kinds: Mapping[str, str]) -> Classes | None:
    """A SEG keeps what overlaps. A label map doesn't, but the mask says where there is lung beneath."""
    if kinds and (seg := record.outputs.get(f"masks{SEG}")) and (content := read_object(index.run, seg)):
        from medtta.io.seg import read_segments  # highdicom is slow to import.

        if len(segments := read_segments(content)) == len(kinds):
            return {name: mask for name, (_, mask) in zip(kinds, segments, strict=True)}
    mask, labelmap = (own_output(index.run, record, it) for it in ("masks", "labelmaps"))
    if not mask or (kinds and not labelmap):
        return None
    if not labelmap:
        return {LUNGS: read_mask(mask)}
    numbers, names = read_numbers(labelmap), [*kinds]
    shown = [numbers == number for number in range(1, len(names) + 1)]
    lungs = {names.index(it): it for it in names if kinds[it] == "lung"}
    return dict(
        zip(names, with_other_lungs(shown, lungs, read_mask(mask), record.turn) if lungs else shown, strict=True)
    )
