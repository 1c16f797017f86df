"""What the index holds: what the model made of each file, and what people said of it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from medtta.abstention.trust import Rule, Trust, Verdict, verdict_on
from medtta.errors import FileProblem, NotRadiograph
from medtta.imaging.measurements import Measured
from medtta.imaging.turns import Turn
from medtta.io.grid import Grid
from medtta.io.inventory import Entry
from medtta.io.text import digest
from medtta.reasons import Reason
from medtta.settings import MIN_CONFIDENCE
from medtta.store.layout import SEG, Output, folder_of
from medtta.store.results import Result, Status
from medtta.store.state_file import ScannerState

Kind = Literal["accepted", "rejected", "corrected", "undone", "commented"]
REVIEW_COLUMNS = ("time", "reviewer", "file", "decision", "comment", "mask", "about")


@dataclass(frozen=True, slots=True)
class Record:
    result: Result
    """As it was first judged, and without paths. `approval` gives the row that holds now."""
    version: str
    """Of the input file, as `Entry.version`."""
    time: float = 0.0
    """When its run was started or, in the service, when it was processed."""
    checksum: str = ""
    """Of the input file."""
    identity: str = ""
    """Of its pixels, as `Radiograph.identity`, where that is known."""
    outputs: Mapping[Output, str] = field(default_factory=dict)
    """The object of each."""
    trusts: Mapping[str, Trust] = field(default_factory=dict)
    grid: Grid = Grid()
    turn: Turn = Turn()
    """What laid the picture upright."""
    rule: Rule = Rule(MIN_CONFIDENCE)
    acquired: float = 0.0
    """As `Entry.acquired`."""
    measured: Measured = field(default_factory=Measured)
    has_both_walls: bool = True
    """As in `Completeness`."""
    was_fitted_on: bool = False
    """Its scanner's frozen state learned from it, so it may fare better than later radiographs will."""

    @property
    def file(self) -> str:
        return self.result.file

    @property
    def key(self) -> str:
        """As `Entry.key`."""
        return self.version.rpartition("-")[2]

    @property
    def picture(self) -> str:
        """What decisions are about."""
        return (self.identity or self.key) if self.outputs else digest(f"without a mask: {self.file}")

    @property
    def pictures(self) -> tuple[str, str]:
        """With what it went by while its identity wasn't known."""
        return self.picture, self.key if self.outputs else self.picture

    @property
    def mask_hash(self) -> str:
        """Tells this mask from any other of the same picture. A SEG won't do, since it holds its time and header."""
        telling = [
            it for it in self.outputs if folder_of(it) in ("masks", "labelmaps", "uncertain") and not it.endswith(SEG)
        ]
        return digest(repr([self.outputs[it] for it in sorted(telling)]))

    @property
    def verdict(self) -> Verdict:
        return verdict_on(self.trusts, self.rule)

    @property
    def masks(self) -> list[Output]:
        return [output for output in self.outputs if folder_of(output) == "masks"]

    def as_json(self) -> str:
        """Without `rule` and `acquired`, which have columns of their own."""
        about = self.version, self.time, self.checksum, self.identity, self.outputs, self.trusts, self.grid
        return json.dumps(
            [
                self.result.as_list(),
                *about,
                self.turn.transpose,
                self.turn.flips,
                self.measured,
                self.has_both_walls,
                self.was_fitted_on,
            ]
        )

    @classmethod
    def from_json(cls, text: str, rule: str, acquired: float) -> Record:
        row, version, time, checksum, identity, outputs, stored, grid, transpose, flips, measured, *flags = json.loads(
            text
        )
        trusts = {
            name: Trust(it[0], *([Reason(*one) for one in part] for part in it[1:])) for name, it in stored.items()
        }
        placed = Grid(*grid), Turn(transpose, tuple(flips))
        return cls(
            Result.from_list(row),
            version,
            time,
            checksum,
            identity,
            outputs,
            trusts,
            *placed,
            Rule(*json.loads(rule)),
            acquired,
            Measured(*measured),
            *flags,
        )


@dataclass(frozen=True)
class Decision:
    """Also an undo or a comment."""

    time: str
    reviewer: str
    file: str
    """What the picture was called then."""
    decision: Kind
    comment: str = ""
    mask: str = ""
    """The visible copy of a correction that it made."""
    about: str = ""
    picture: str = ""
    mask_hash: str = ""
    """Of the model's mask, as it was then."""
    correction: str = ""
    """The object of the mask that was decided on, unless that was the model's."""
    left: Mapping[Output, str] = field(default_factory=dict)
    """For a decision that was made by editing the folder: the person's own file, or nothing where they took one out."""
    classes: Mapping[str, str] = field(default_factory=dict)
    """With a correction, in a run of several classes: the object of each."""
    rejected: Sequence[str] = ()
    """The classes that were rejected alone."""
    has_mask: bool = True
    """False where a lung was, so that `masks/` can't hold the lungs."""
    is_spot_check: bool = False
    measured: Sequence[Any] = ()
    """The `Measured` of a correction."""

    @property
    def edition(self) -> str:
        """Tells one correction from another. Nothing for the model's own masks."""
        return self.correction + (digest(repr([self.classes, [*self.rejected]])) if self.classes else "")


@dataclass(frozen=True)
class Scanner:
    """A run's own copy of a scanner's state, so that a resumed run goes on from what it first loaded."""

    name: str
    identified_by: dict[str, str]
    state: ScannerState
    """With its history as it was before the run."""
    tensors: str = ""
    """An object, once it has learned anything."""
    sample: str = ""
    """A hash of the files that it was last fitted for."""
    revisions: Sequence[str] = ("",)
    """Those of its file in the state folder that this run has read or written."""
    saved: str = ""
    """A hash of what that file holds."""
    since: float = 0.0
    """Radiographs from before this time are no part of its history."""


def result_for(entry: Entry, status: Status, **columns: Any) -> Result:
    down, across = entry.spacing or (None, None)
    columns |= {"sop_uid": entry.sop_uid, "other_view": entry.other_view, "row_spacing": down, "column_spacing": across}
    columns |= {"view": entry.view, "spacing_kind": entry.spacing_kind if entry.spacing else ""}
    return Result(entry.file, entry.study_uid, entry.scanner, status, **columns)


def left_out(entry: Entry, problem: FileProblem) -> Result:
    return _because_of(result_for(entry, "failed"), problem)


def without_mask(record: Record, problem: FileProblem) -> Record:
    it = record.result
    bare = Result(it.file, it.study_uid, it.scanner, "failed", sop_uid=it.sop_uid, other_view=it.other_view)
    return Record(_because_of(bare, problem), record.version, record.time)


def _because_of(result: Result, problem: FileProblem) -> Result:
    status: Status = "skipped" if isinstance(problem, NotRadiograph) else "failed"
    return replace(result, status=status, reason=str(problem), reason_code=problem.reason.code)
