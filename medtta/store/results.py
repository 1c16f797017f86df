"""A run's results, and the tables that hold them."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import astuple, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from medtta.io.tables import table_text
from medtta.reasons import NO_FRONTAL_CHEST

Status = Literal["accepted", "abstained", "skipped", "failed"]
STATUSES: tuple[Status, ...] = ("accepted", "abstained", "skipped", "failed")


@dataclass(frozen=True, slots=True)
class ClassResult:
    """Each of these is a column of results.csv for each class, such as `confidence heart`."""

    confidence: float | None = None
    reason: str = ""
    expected_dice_before: float | None = None
    expected_dice_after: float | None = None
    reason_code: str = ""
    review: str = ""
    """As the study's, unless this class was rejected alone."""


@dataclass(frozen=True, slots=True)
class Result:
    """A row of results.csv. `file` is relative to the input, and the other paths to the run folder."""

    file: str
    study_uid: str
    scanner: str
    status: Status
    reason: str = ""
    confidence: float | None = None
    mean_entropy: float | None = None
    reliable_ratio: float | None = None
    mask: str = ""
    abstention_mask: str = ""
    probabilities: str = ""
    preview: str = ""
    sop_uid: str = ""
    other_view: str = ""
    row_spacing: float | None = None
    column_spacing: float | None = None
    expected_dice_before: float | None = None
    """Of the unadapted model's mask."""
    expected_dice_after: float | None = None
    """Of the lungs, even where they are ruled out. For a model without lungs, the mean of its classes'."""
    note: str = ""
    labelmap: str = ""
    review: str = ""
    """A person's standing decision: accepted, rejected or corrected."""
    reason_code: str = ""
    cardiothoracic_ratio: float | None = None
    """Where lungs and heart are both approved."""
    view: str = ""
    spacing_kind: str = ""
    classes: dict[str, ClassResult] = field(default_factory=dict)
    """By name. Empty for a model whose one class is the lungs."""

    @property
    def has_mask(self) -> bool:
        return self.status in ("accepted", "abstained")

    @property
    def is_chest(self) -> bool:
        """It was segmented, and is an upright frontal chest."""
        return self.has_mask and self.reason_code not in NO_FRONTAL_CHEST

    def as_list(self) -> list[Any]:
        return [*(getattr(self, it) for it in COLUMNS), {name: astuple(it) for name, it in self.classes.items()}]

    @classmethod
    def from_list(cls, values: list[Any]) -> Result:
        values[-1] = {name: ClassResult(*parts) for name, parts in values[-1].items()}
        return cls(*values)


COLUMNS = [column.name for column in fields(Result)][:-1]


@dataclass(frozen=True)
class Flag:
    """A row of flagged.csv: a study that a person must look at, described by its worst radiograph."""

    study_uid: str
    scanner: str
    status: Status
    confidence: float | None
    reason: str
    file: str
    radiographs: int
    """How many of the study's radiographs were abstained on or failed."""
    reason_code: str


@dataclass(frozen=True)
class ScannerSummary:
    scanner: str
    identified_by: dict[str, str]
    counts: dict[str, int]
    confidence: float | None
    """The mean over its frontal chests."""
    adapted: bool
    account: str
    warnings: list[str]
    threshold: float | None = None
    expected_dice_before: float | None = None
    expected_dice_after: float | None = None
    flagged_share: float | None = None
    """Of its frontal chests."""
    reasons: dict[str, int] = field(default_factory=dict)
    """The commonest, each with how many radiographs it was given for."""
    days: dict[str, dict[str, float]] = field(default_factory=dict)
    """As in `History`."""
    classes: dict[str, dict[str, float | None]] = field(default_factory=dict)
    """For each: mean `confidence`, `expected_dice_before` and `expected_dice_after`, and its `flagged_share`."""


@dataclass(frozen=True)
class Run:
    path: Path
    method: str
    model: str
    model_hash: str
    threshold: float
    results: list[Result]
    scanners: list[ScannerSummary]
    notes: list[str]

    @property
    def counts(self) -> dict[str, int]:
        return count_statuses(self.results)

    @property
    def flagged(self) -> list[Flag]:
        return flags_of(self.results)


def flags_of(results: Iterable[Result]) -> list[Flag]:
    """Worst first. A file with no study UID is a study of its own."""
    studies: dict[str, list[Result]] = defaultdict(list)
    for result in sorted(filter(needs_review, results), key=lambda it: (rank(it), it.file)):
        studies[result.study_uid or f"/{result.file}"].append(result)
    return [
        Flag(it.study_uid, it.scanner, it.status, it.confidence, it.reason, it.file, 1 + len(rest), it.reason_code)
        for it, *rest in studies.values()
    ]


def needs_review(result: Result) -> bool:
    return is_doubtful(result) and not result.review


def is_doubtful(result: Result) -> bool:
    return result.status == "abstained" or (result.status == "failed" and not result.other_view)


def rank(result: Result) -> float:
    """Worst first: failures, doubtful chests, doubtful pictures of anything else, the rest, and what was skipped."""
    group = 0 if is_doubtful(result) else 2 if result.status == "skipped" else 1
    return 10 * group + ((result.confidence or 0) if result.is_chest else 2 if result.has_mask else -1)


def count_statuses(results: Iterable[Result]) -> dict[str, int]:
    counts = Counter(result.status for result in results)
    return {status: counts[status] for status in STATUSES}


def as_table(kind: type, rows: Sequence[Any], header: bool = True) -> str:
    columns = [column.name for column in fields(kind)]
    return table_text(columns, ({column: getattr(row, column) for column in columns} for row in rows), header)


def results_table(results: Sequence[Result], classes: Collection[str], header: bool = True) -> str:
    of_classes = {f"{part.name} {name}": (name, part.name) for part in fields(ClassResult) for name in classes}
    rows = (
        {column: getattr(it, column) for column in COLUMNS}
        | {column: getattr(it.classes.get(name), part, None) for column, (name, part) in of_classes.items()}
        for it in results
    )
    return table_text([*COLUMNS, *of_classes], rows, header)
