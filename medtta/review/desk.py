"""Taking decisions: `medtta.decide`, and what the review page calls."""

import getpass
import hashlib
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from medtta.errors import MedttaError
from medtta.io.atomic import write_atomically
from medtta.io.inventory import quiet_pydicom
from medtta.io.labels.reading import Subject, better_flip, read_lungs, read_mask, read_region
from medtta.io.masks import png
from medtta.io.sources import checksum, read_source
from medtta.io.text import now
from medtta.report.publish import publish
from medtta.store.approved import Approvals, models_mask, models_own
from medtta.store.folders import tables_lock
from medtta.store.journal import Record, all_records
from medtta.store.results import Result, Run, open_run, read_description
from medtta.store.reviews import Decision, Kind, Reviews, subject_of

LONGEST_COMMENT = 2000
CHANGED = "the radiograph has changed since it was segmented; run `medtta adapt` again first"
KINDS: dict[str, Kind] = {"accept": "accepted", "reject": "rejected", "undo": "undone", "comment": "commented"}
Correct = Callable[[Record], np.ndarray]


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
) -> Result:
    """Record a person's decision on one radiograph, and bring masks/ in line. Returns its new row.

    Args:
        file: as results.csv names it; or its path, or its SOP Instance UID.
        decision: `accept`, `reject`, `undo` or `comment`.
        mask: with `accept`, a corrected mask of the lungs, in any format that labels may have.
        reviewer: by default the account's name.
    """
    desk = Desk(Path(run), reviewer)
    correct = (lambda record: desk.read_correction(Path(mask), record)) if mask else None
    with quiet_pydicom():
        result = desk.decide(desk.find(str(file)), decision, comment, correct)
        desk.publish()
    return result


class Desk:
    """One run, held in memory. Other desks, a rerun and the service may work on the same folder."""

    def __init__(self, path: Path, reviewer: str | None = None) -> None:
        self.path, self.reviewer, self._loading = path, reviewer or getpass.getuser(), threading.Lock()
        self.reload()

    def reload(self) -> Run:
        with self._loading:
            run = open_run(self.path)
            self.description, self.records = read_description(self.path), all_records(self.path)
            self.results = {result.file: result for result in run.results}
        return run

    @property
    def input(self) -> Path:
        return Path(self.description["input"])

    def find(self, name: str) -> str:
        """The name in results.csv."""
        by_uid = [file for file, result in self.results.items() if result.scanner and result.sop_uid == name]
        by_name = [file for file in self.results if file.endswith(f"/{name}")]
        path = Path(name).absolute()
        paths = [
            it.relative_to(self.input).as_posix() for it in (path, path.resolve()) if it.is_relative_to(self.input)
        ]
        if exact := [it for it in (name, name.removeprefix("./"), *paths) if it in self.results]:
            return exact[0]
        if len(found := by_uid or by_name) == 1:
            return found[0]
        raise MedttaError(
            f"{name} names {len(found) or 'no'} file{'s' * bool(found)} of {self.path}; give it as in results.csv"
        )

    def decide(
        self, file: str, verb: str, comment: str = "", correct: Correct | None = None, seen: str | None = None
    ) -> Result:
        """`seen` is the revision that the reviewer was shown."""
        if verb.casefold() not in KINDS or (correct and verb.casefold() != "accept"):
            raise MedttaError(
                f"the decision must be accept, with or without a mask, or reject, undo or comment; not {verb!r}"
            )
        if len(comment) > LONGEST_COMMENT:
            raise MedttaError(f"a comment may have {LONGEST_COMMENT} characters at most")
        kind: Kind = "corrected" if correct else KINDS[verb.casefold()]
        with tables_lock(self.path):
            approvals = self.approvals()
            reviews, record = approvals.reviews, self.records.get(file)
            if seen not in (None, reviews.revision(file, record)):
                raise Outdated("this study was decided on elsewhere, or has changed, in the meantime; look at it again")
            self._check(file, kind, comment, record, reviews)
            kept = self._keep(correct(record)) if correct and record else ""
            reviews.add(Decision(now(), self.reviewer, file, kind, comment, kept, subject_of(record, kind)))
            self.results[file] = approvals.bring_about(self.results[file], record)
        return self.results[file]

    def publish(self) -> None:
        """Finish whatever a crash left undone, and write the tables and the page. A rerun under way does both."""
        with tables_lock(self.path):
            if not read_description(self.path)["finished"]:
                return
            approvals = self.approvals()
            for file in approvals.files & self.results.keys():
                self.results[file] = approvals.bring_about(self.results[file], self.records.get(file))
            if approvals.files:
                publish(open_run(self.path))

    def approvals(self) -> Approvals:
        """With the run read again if it has been rerun."""
        present = read_description(self.path)
        if not present["finished"] or present.get("started") != self.description.get("started"):
            self.reload()
        return Approvals(self.path, self.description, Reviews(self.path))

    def present_mask(self, record: Record) -> np.ndarray | None:
        """A standing correction, or else the model's."""
        approvals = self.approvals()
        decision = approvals.reviews.standing(record.result.file, record)
        if decision and decision.mask:
            return approvals.correction(decision)
        path = models_mask(self.path, record)
        return read_mask(path) if path else None

    def read_correction(self, path: Path, record: Record) -> np.ndarray:
        if not path.is_file():
            raise MedttaError(f"the mask {path} does not exist")
        own = models_mask(self.path, record)
        like = read_mask(own or self.path / record.result.abstention_mask)
        try:
            lungs = (read_lungs if self.has_lungs else read_region)(
                [path], Subject(like.shape, record.grid, record.result.sop_uid)
            )
        except MedttaError as error:
            raise MedttaError(f"the mask {path}: {error}") from None
        if own and self.has_lungs and (misplaced := better_flip(lungs, like)):
            raise MedttaError(f"the mask {path} seems to lie the wrong way round: against the model's, {misplaced}")
        return lungs

    @property
    def has_lungs(self) -> bool:
        """Otherwise a mask is all of the model's classes together, and may rightly be empty."""
        return bool(self.description.get("lung_classes") or not self.description.get("classes"))

    def has_changed(self, record: Record) -> bool:
        """A radiograph that is away can't be shown to have."""
        with suppress(OSError, MedttaError):
            return record.checksum not in ("", checksum(read_source(self.input / record.result.file).getvalue()))
        return False

    def _check(self, file: str, kind: Kind, comment: str, record: Record | None, reviews: Reviews) -> None:
        if file not in self.results:
            raise MedttaError(f"{file} is no longer in the run")
        if kind == "undone" and not reviews.latest(file):
            raise MedttaError(f"{file} has no decision to undo")
        if kind == "commented" and not comment.strip():
            raise MedttaError("the comment is empty")
        if kind not in ("accepted", "corrected"):
            return
        if not (record and record.masks):
            raise MedttaError(f"{file} has no mask ({self.results[file].reason}), so it can only be rejected")
        if self.has_changed(record):
            raise MedttaError(f"{file}: {CHANGED}")
        if kind == "accepted" and not all(models_own(self.path, record, name) for name in record.masks):
            raise MedttaError(
                f"the mask of {file} was edited or taken out; give the one to accept to `medtta decide --mask`"
            )

    def _keep(self, lungs: np.ndarray) -> str:
        if self.has_lungs and not lungs.any():
            raise MedttaError("the corrected mask is empty; reject the study instead")
        name = f"reviews/{hashlib.sha256(content := png(lungs)).hexdigest()[:24]}.png"
        write_atomically(self.path / name, content, durable=True)
        return name
