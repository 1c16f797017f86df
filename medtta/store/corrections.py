"""A person's corrected mask: reading it, and the decision that keeps it."""

from pathlib import Path

import numpy as np

from medtta.errors import MedttaError
from medtta.io import masks
from medtta.io.labels.reading import LabelFile, Subject, better_flip, read_label, read_mask
from medtta.io.text import now
from medtta.store.index import Index
from medtta.store.layout import PNG, folder_of
from medtta.store.objects import add_object, has_object
from medtta.store.own_files import write_own
from medtta.store.records import Decision, Kind, Record


def own_output(run: Path, record: Record, *folders: str) -> Path | None:
    """The model's, from the first of `folders` that has it."""
    names = (name for folder in folders for output, name in record.outputs.items() if folder_of(output) == folder)
    return next((run / name for name in names if has_object(run, name)), None)


def present_mask(index: Index, record: Record) -> np.ndarray | None:
    """The latest correction that stands, or else the model's."""
    correction = index.approval(record).correction
    path = index.run / correction if correction else own_output(index.run, record, "masks")
    return read_mask(path) if path else None


def has_lungs(index: Index) -> bool:
    """Otherwise a mask is all of the model's classes together, and may rightly be empty."""
    return bool(index.fact("lung_classes") or not index.fact("classes"))


def read_correction(index: Index, record: Record, path: Path) -> np.ndarray:
    if (of_its_size := own_output(index.run, record, "masks", "uncertain")) is None:
        raise MedttaError("the run has lost this radiograph's mask; `medtta adapt` makes it again")
    like = read_mask(of_its_size)
    subject = Subject(like.shape, record.grid, record.result.sop_uid)
    label = read_label([LabelFile(path)], subject)
    if not has_lungs(index):
        return label.region
    if misplaced := better_flip(lungs := label.lungs(), like):
        raise MedttaError(f"it seems to lie the wrong way round: against the model's, {misplaced}")
    return lungs


def new_decision(
    index: Index, record: Record, kind: Kind, reviewer: str, comment: str, corrected: np.ndarray | None = None
) -> Decision:
    """An acceptance or a rejection is of the mask that there is now, which may be an earlier correction."""
    standing = index.approval(record)
    picture, correction, copy = record.picture, standing.correction, ""
    if kind == "undone":
        if (latest := standing.decision or standing.lapsed) is None:
            raise MedttaError(f"{record.file} has no decision to undo")
        picture = latest.picture
    if corrected is not None:
        correction = add_object(index.run, content := masks.png(corrected), durable=True)
        write_own(index.run, copy := f"reviews/{Path(correction).name}{PNG}", content, durable=True)
    about = f"x{picture}"  # With a letter first, a spreadsheet leaves it as text.
    return Decision(now(), reviewer, record.file, kind, comment, copy, about, picture, record.mask_hash, correction)
