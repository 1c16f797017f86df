"""Taking decisions: `medtta.decide`, and what the review page calls."""

import getpass
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from medtta.errors import MedttaError
from medtta.io.inventory import quiet_pydicom
from medtta.io.sources import checksum, read_source
from medtta.models.structures import LUNGS, Structure, named
from medtta.report.publish import write_reviews, write_tables
from medtta.settings import Settings
from medtta.store.classes import class_kinds, own_output
from medtta.store.corrections import LOST, Correction, as_it_stands, has_lungs, new_decision, read_correction
from medtta.store.folders import is_writable
from medtta.store.index import Index
from medtta.store.opening import open_index
from medtta.store.records import Kind, Record
from medtta.store.results import Result
from medtta.store.views import sync_views

LONGEST_COMMENT = 2000
CHANGED = "the radiograph has changed since it was segmented; run `medtta adapt` again first"
KINDS: dict[str, Kind] = {"accept": "accepted", "reject": "rejected", "undo": "undone", "comment": "commented"}
Correct = Callable[[Record], Correction]


class Outdated(MedttaError):
    """The reviewer decided on something that no longer stands as they saw it."""


def decide(
    run: str | Path,
    file: str | Path,
    decision: str,
    *,
    mask: str | Path | None = None,
    comment: str = "",
    reviewer: str | None = None,
    classes: str | Sequence[str] = (),
) -> Result:
    """Record a person's decision on one radiograph, and bring masks/ in line. Returns its new row.

    Args:
        file: as results.csv names it; or its path, or its SOP Instance UID.
        decision: `accept`, `reject`, `undo` or `comment`.
        mask: with `accept`, a corrected mask of the lungs or of several classes, in any format that labels may have.
        reviewer: by default the account's name.
        classes: accept or reject only these. Accepting some rejects the others, and rejecting some accepts the others.
    """
    with open_index(Path(run), to_change=True) as index, quiet_pydicom(), index.lock:
        correct = (lambda record: _read(index, record, Path(mask))) if mask else None
        if classes:
            correct, decision = _some_classes(index, correct, classes, decision.casefold()), "accept"
        result = take_decision(index, _find(index, str(file)), decision, reviewer, comment, correct)
        write_tables(index)
    return result


def take_decision(
    index: Index,
    file: str,
    verb: str,
    reviewer: str | None,
    comment: str = "",
    correct: Correct | None = None,
    seen: str | None = None,
    is_spot_check: bool = False,
) -> Result:
    """`seen` is the `revision` that the reviewer was shown. Of the tables, only reviews.csv is brought up to date."""
    if verb.casefold() not in KINDS or (correct and verb.casefold() != "accept"):
        raise MedttaError(
            f"the decision must be accept, with or without a mask, or reject, undo or comment; not {verb!r}"
        )
    if len(comment) > LONGEST_COMMENT:
        raise MedttaError(f"a comment may have {LONGEST_COMMENT} characters at most")
    if not is_writable(index.run):
        raise MedttaError(f"the run in {index.run} is read-only")
    kind: Kind = "corrected" if correct else KINDS[verb.casefold()]
    with index.lock:
        index.check_finished()
        if (record := index.record(file)) is None:
            raise MedttaError(f"{file} is no longer in the run")
        _check(index, record, kind, comment)
        corrected = correct(record) if correct else None  # First, since the mask may lie in a folder that will change.
        if corrected and set(corrected.rejected) == corrected.classes.keys():
            kind, corrected = "rejected", None
        if corrected and has_lungs(index) and not corrected.rejected and not corrected.mask(index).any():
            raise MedttaError("the corrected mask is empty; reject the study instead")
        sync_views(index, [file])
        if seen not in (None, revision(index, record)):
            raise Outdated("this study was decided on elsewhere, or has changed, in the meantime; look at it again")
        if _repeats(index, record, kind, corrected):
            if not comment.strip():
                return index.result(file)
            kind, corrected = "commented", None
        comment = _with_classes(index, record, corrected, comment) if corrected else comment
        new = new_decision(index, record, kind, reviewer or getpass.getuser(), comment, corrected)
        index.add_decision(replace(new, is_spot_check=is_spot_check))
        sync_views(index)
        write_reviews(index, new)
        return index.result(file)


def _repeats(index: Index, record: Record, kind: Kind, corrected: Correction | None) -> bool:
    """Whether that decision already stands."""
    if not (standing := index.approval(record)).decision or kind in ("undone", "commented"):
        return False
    if corrected and (present := as_it_stands(index, record)) and standing.correction:
        return (
            standing.is_approved
            and not corrected.changed_from(present)
            and {*corrected.rejected} == {*present.rejected}
        )
    return not corrected and standing.is_approved == (kind == "accepted")


def _with_classes(index: Index, record: Record, corrected: Correction, comment: str) -> str:
    """In a run of several classes, the comment says which were touched."""
    touched = {"corrected": corrected.changed_from(as_it_stands(index, record)), "rejected": corrected.rejected}
    said = "; ".join(f"{', '.join(names)} {how}" for how, names in touched.items() if names and class_kinds(index))
    return f"{comment} ({said})".strip() if said else comment


def _some_classes(index: Index, correct: Correct | None, classes: str | Sequence[str], verb: str) -> Correct:
    if verb not in ("accept", "reject"):
        raise MedttaError("--classes can be given only with accept or reject")
    structures = [
        Structure(0, name, "lung" if kind == "lung" else "unknown") for name, kind in class_kinds(index).items()
    ]
    chosen = [it.name for it in named(Settings.load({"classes": classes}).classes, structures or [LUNGS], "classes")]

    def with_rejections(record: Record) -> Correction:
        if (masks := correct(record) if correct else as_it_stands(index, record)) is None:
            raise MedttaError(LOST)
        rejected = [
            it
            for it in masks.classes
            if (it in chosen or it in masks.rejected if verb == "reject" else it not in chosen)
        ]
        return replace(masks, rejected=rejected)

    return with_rejections


def revision(index: Index, record: Record) -> str:
    """Changes with the radiograph, its mask, or anything that is said of it."""
    return f"{len(index.decisions_on(record))}-{record.picture}-{record.mask_hash}"


def input_of(index: Index) -> Path:
    return Path(index.located("input") or "")


def has_changed(index: Index, record: Record) -> bool:
    """A radiograph that is away can't be shown to have."""
    with suppress(OSError, MedttaError):
        return record.checksum not in ("", checksum(read_source(input_of(index) / record.file).getvalue()))
    return False


def _find(index: Index, name: str) -> str:
    """The name in results.csv."""
    path, root = Path(name).absolute(), input_of(index)
    paths = [it.relative_to(root).as_posix() for it in (path, path.resolve()) if it.is_relative_to(root)]
    if exact := next(filter(index.record, (name, name.removeprefix("./"), *paths)), None):
        return exact
    found = index.column("SELECT file FROM results WHERE sop_uid = ? AND scanner != '' AND NOT is_removed", name)
    if len(found := found or [it for it in index.column("SELECT file FROM rows") if it.endswith(f"/{name}")]) == 1:
        return found[0]
    raise MedttaError(
        f"{name} names {len(found) or 'no'} file{'s' * bool(found)} of {index.run}; give it as in results.csv"
    )


def _read(index: Index, record: Record, path: Path) -> Correction:
    if not path.is_file():
        raise MedttaError(f"the mask {path} does not exist")
    try:
        return read_correction(index, record, path)
    except MedttaError as error:
        raise MedttaError(f"the mask {path}: {error}") from None


def _check(index: Index, record: Record, kind: Kind, comment: str) -> None:
    if kind == "commented" and not comment.strip():
        raise MedttaError("the comment is empty")
    if kind not in ("accepted", "corrected"):
        return
    if not record.masks:
        raise MedttaError(f"{record.file} has no mask ({record.result.reason}), so it can only be rejected")
    if has_changed(index, record):
        raise MedttaError(f"{record.file}: {CHANGED}")
    if kind == "accepted" and not (index.approval(record).correction or own_output(index.run, record, "masks")):
        raise MedttaError(f"the run has lost the mask of {record.file}; `medtta adapt` makes it again")
