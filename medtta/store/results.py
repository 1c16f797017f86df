"""A run's results, and the tables that hold them."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal

from medtta.errors import MedttaError
from medtta.io.tables import read_table, table_text
from medtta.store.applied import Applied
from medtta.store.folders import read_marker
from medtta.store.migrations import check_format

Status = Literal["accepted", "abstained", "skipped", "failed"]
STATUSES: tuple[Status, ...] = ("accepted", "abstained", "skipped", "failed")


@dataclass(frozen=True, slots=True)
class ClassResult:
    """Each of these is a column of results.csv for each class, such as `confidence heart`."""

    confidence: float | None = None
    reason: str = ""
    expected_dice_before: float | None = None
    expected_dice_after: float | None = None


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
    classes: dict[str, ClassResult] = field(default_factory=dict)
    """By name. Empty for a model whose one class is the lungs."""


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
        """Worst first. A file with no study UID is a study of its own."""
        studies: dict[str, list[Result]] = defaultdict(list)
        for result in sorted(filter(needs_review, self.results), key=worst_first):
            studies[result.study_uid or f"/{result.file}"].append(result)
        return [
            Flag(
                worst.study_uid, worst.scanner, worst.status, worst.confidence, worst.reason, worst.file, 1 + len(rest)
            )
            for worst, *rest in studies.values()
        ]


def needs_review(result: Result) -> bool:
    return is_doubtful(result) and not result.review


def is_doubtful(result: Result) -> bool:
    return result.status == "abstained" or (result.status == "failed" and not result.other_view)


def worst_first(result: Result) -> tuple[float, str]:
    """Failures, then doubtful chests, then the pictures that are no frontal chest, whose confidence is 0."""
    return -1 if result.confidence is None else result.confidence or 2, result.file


def count_statuses(results: Iterable[Result]) -> dict[str, int]:
    counts = Counter(result.status for result in results)
    return {status: counts[status] for status in STATUSES}


def as_table(kind: type, rows: Sequence[Any], header: bool = True) -> str:
    columns = [column.name for column in fields(kind)]
    return table_text(columns, ({column: getattr(row, column) for column in columns} for row in rows), header)


def results_table(results: Sequence[Result], classes: Collection[str], header: bool = True) -> str:
    of_classes = {f"{part} {name}": (name, part) for part in _CLASS_READERS for name in classes}
    rows = (
        {column: getattr(it, column) for column in _READERS}
        | {column: getattr(it.classes.get(name), part, None) for column, (name, part) in of_classes.items()}
        for it in results
    )
    return table_text([*_READERS, *of_classes], rows, header)


def read_description(run: Path) -> dict[str, Any]:
    description = read_marker(run / "run.json", "format_version", "model_hash", "settings", "finished")
    check_format(description["format_version"], run / "run.json")
    return description


def open_run(run: str | Path) -> Run:
    """Read a finished run folder."""
    path = Path(run)
    if not (path / "run.json").exists():
        raise MedttaError(f"{path} is not a run folder; `medtta adapt --out` makes one")
    description = read_description(path)
    if not description["finished"]:
        raise MedttaError(f"the run in {path} has not finished; the same `medtta adapt` command finishes it")
    reviewed: dict[str, Any] = {applied.file: applied.columns for applied in Applied.all_of(path)}
    return Run(
        path,
        description["settings"]["method"],
        description["model"],
        description["model_hash"],
        description["threshold"],
        [replace(it, **reviewed[it.file]) if it.file in reviewed else it for it in read_results(path)],
        [ScannerSummary(**scanner) for scanner in description["scanners"]],
        description["notes"],
    )


def read_results(run: Path) -> list[Result]:
    try:
        return [_result(row) for row in read_table(run / "results.csv")]
    except OSError, TypeError, ValueError:
        raise MedttaError(
            f"{run / 'results.csv'} is missing or damaged; the same `medtta adapt` command rewrites it"
        ) from None


def flagged(run: str | Path) -> list[Flag]:
    """The studies of a run that a person must look at, worst first."""
    return open_run(run).flagged


def _result(row: dict[str, str]) -> Result:
    values: dict[str, Any] = {name: _READERS[name](cell) for name, cell in row.items() if name in _READERS}
    classes: dict[str, dict[str, Any]] = defaultdict(dict)
    for (part, _, name), cell in ((column.partition(" "), cell) for column, cell in row.items()):
        if name and part in _CLASS_READERS:
            classes[name][part] = _CLASS_READERS[part](cell)
    values["classes"] = {name: ClassResult(**parts) for name, parts in classes.items()}
    return Result(**dict[str, Any](study_uid="", scanner="") | values)


_READERS, _CLASS_READERS = (
    {column.name: float if column.type == float | None else str for column in fields(kind) if column.name != "classes"}
    for kind in (Result, ClassResult)
)
