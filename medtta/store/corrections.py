"""A person's corrected masks: reading them, and the decision that keeps them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from medtta.errors import MedttaError
from medtta.imaging.dice import dice
from medtta.imaging.measurements import Measured, measure
from medtta.io import masks
from medtta.io.labels.classes import named_classes
from medtta.io.labels.reading import Label, LabelFile, Subject, better_flip, read_label, read_mask
from medtta.io.text import now
from medtta.store.classes import (
    LUNGS,
    Classes,
    class_kinds,
    exclusive_classes,
    in_mask,
    own_output,
    present_classes,
    with_mask,
)
from medtta.store.index import Index
from medtta.store.layout import PNG
from medtta.store.objects import add_object
from medtta.store.own_files import write_own
from medtta.store.records import Decision, Kind, Record

LOST = "the run has lost this radiograph's mask; `medtta adapt` makes it again"


@dataclass(frozen=True)
class Correction:
    classes: Classes
    """All of the run's, changed or not."""
    rejected: Sequence[str] = ()

    def mask(self, index: Index) -> np.ndarray:
        """What belongs in `masks/`."""
        parts = in_mask(class_kinds(index))
        return np.logical_or.reduce(
            [self.classes[it] for it in [it for it in parts if it not in self.rejected] or parts]
        )

    def changed_from(self, other: Correction | None) -> list[str]:
        return [name for name, it in self.classes.items() if not (other and np.array_equal(it, other.classes[name]))]


def measure_approved(masks: Correction, kinds: Mapping[str, str], record: Record) -> Measured:
    measured = measure(
        {name: it for name, it in masks.classes.items() if name not in masks.rejected}, kinds, record.turn
    )
    lacks_a_lung = any(kinds[it] == "lung" for it in masks.rejected)
    return measured._replace(cardiothoracic_ratio=None) if lacks_a_lung else measured


def as_it_stands(index: Index, record: Record) -> Correction | None:
    """The latest correction, or else the model's masks. None if they are lost."""
    decision = index.approval(record).decision
    classes = present_classes(index, record, decision)
    return Correction(classes, decision.rejected if decision else ()) if classes else None


def has_lungs(index: Index) -> bool:
    """Otherwise a mask is all of the model's classes together, and may rightly be empty."""
    return bool(index.fact("lung_classes") or not index.fact("classes"))


def read_correction(index: Index, record: Record, path: Path) -> Correction:
    """From a label of some classes, by their names or the run's own numbers; or else of the lungs."""
    if (of_its_size := own_output(index.run, record, "masks", "uncertain")) is None:
        raise MedttaError(LOST)
    like, kinds = read_mask(of_its_size), class_kinds(index)
    label = read_label([LabelFile(path)], Subject(like.shape, record.grid, record.result.sop_uid))
    present = as_it_stands(index, record) or (None if kinds else Correction({LUNGS: like}))
    if present is None:
        raise MedttaError(LOST)
    if given := kinds and _classes_in(label, present.classes, in_mask(kinds)):
        new = Correction(_over(index, given, present.classes), [it for it in present.rejected if it not in given])
    else:
        classes = with_mask(index, record, present.classes, label.lungs() if has_lungs(index) else label.region)
        new = Correction(classes, [it for it in present.rejected if it not in in_mask(kinds)])
    if has_lungs(index) and (misplaced := better_flip(new.mask(index), like)):
        raise MedttaError(f"it seems to lie the wrong way round: against the model's, {misplaced}")
    return new


def _classes_in(label: Label, present: Classes, parts: Sequence[str]) -> Classes:
    """Numbers are the run's own if each class is more like the model's of that number than like any other."""
    if named := named_classes(label.segments, [*present]):
        return named
    names = {str(number): name for number, name in enumerate(present, 1)}
    given = {names[number]: mask for number, mask in label.segments if number in names}
    if len(given) < max(len(label.segments), 2) or not given.keys() - set(parts):
        return {}
    step = max(min(label.region.shape) // 256, 1)
    for name, mask in given.items():
        likeness = {other: float(dice(mask[::step, ::step], it[::step, ::step])) for other, it in present.items()}
        if max(likeness.values()) > max(likeness[name], 0.5):
            return {}
    return dict.fromkeys(present, np.zeros_like(label.region)) | given


def _over(index: Index, given: Classes, present: Classes) -> Classes:
    """A label map can't show the lung beneath a clavicle, so there the lung stays as it was."""
    kinds, exclusive = class_kinds(index), exclusive_classes(index)
    covering = [it for name, it in given.items() if kinds[name] != "lung" and name not in exclusive]
    nothing = np.zeros_like(next(iter(given.values())))
    covered = np.logical_or.reduce([nothing, *covering])
    claimed = np.logical_or.reduce([nothing, *(it for name, it in given.items() if name in exclusive)])
    kept = {name: it & ~claimed if name in exclusive else it for name, it in present.items()}
    return kept | {name: it | (present[name] & covered) if kinds[name] == "lung" else it for name, it in given.items()}


def new_decision(
    index: Index, record: Record, kind: Kind, reviewer: str, comment: str, corrected: Correction | None = None
) -> Decision:
    """An acceptance or a rejection is of the masks that there are now, which may be an earlier correction."""
    standing, picture = index.approval(record), record.picture
    if kind == "undone":
        if (latest := standing.decision or standing.lapsed) is None:
            raise MedttaError(f"{record.file} has no decision to undo")
        picture = latest.picture
    about = f"x{picture}"  # With a letter first, a spreadsheet leaves it as text.
    new = Decision(now(), reviewer, record.file, kind, comment, "", about, picture, record.mask_hash)
    if corrected is None:
        old = standing.decision or new
        return replace(
            new,
            correction=old.correction,
            classes=old.classes,
            rejected=old.rejected,
            has_mask=old.has_mask,
            measured=old.measured,
        )

    def keep(mask: np.ndarray) -> str:
        return add_object(index.run, masks.png(mask), durable=True)

    correction, kinds = keep(mask := corrected.mask(index)), class_kinds(index)
    write_own(index.run, copy := f"reviews/{Path(correction).name}{PNG}", masks.png(mask), durable=True)
    return replace(
        new,
        mask=copy,
        correction=correction,
        classes={name: keep(it) for name, it in corrected.classes.items() if kinds},
        rejected=[*corrected.rejected],
        measured=measure_approved(corrected, kinds, record),
        has_mask=not any(kinds[it] == "lung" for it in corrected.rejected),
    )
