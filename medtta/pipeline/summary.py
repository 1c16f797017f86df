"""What a run says of each scanner, and of itself."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from datetime import date
from functools import cache
from statistics import fmean, median
from typing import Any

from medtta.pipeline.drift import drift_warnings
from medtta.reasons import UNDER_THRESHOLD
from medtta.report.publish import write_tables
from medtta.store.database import as_text
from medtta.store.edits import BY_HAND
from medtta.store.history import History
from medtta.store.index import Index
from medtta.store.records import Scanner
from medtta.store.results import ClassResult, Result, Run, ScannerSummary, count_statuses
from medtta.store.scanner_states import save_state
from medtta.store.state_folder import StateFolder

MOSTLY_ABSTAINED = 0.3
COMMONEST = 3


def write_summary(
    index: Index,
    results: Sequence[Result],
    thresholds: Mapping[str, float],
    saved: StateFolder | None,
    notes: list[str],
    **facts: Any,
) -> Run:
    """Summarise each scanner of `thresholds`, save its state, and write the tables with these further `facts`."""
    by_scanner, summaries, trends = defaultdict(list), [], {}
    for result in results:
        by_scanner[result.scanner].append(result)
    arrivals = _arrivals(index, results)
    for name, threshold in thresholds.items():
        if scanner := index.scanner(name):
            history = _history(scanner, arrivals[name])
            summaries.append(_summary(index, name, scanner, by_scanner[name], threshold, history))
            trends[name] = history.baseline, history.present, bool(drift_warnings(history))
            notes = notes + (save_state(index, name, history, saved) if saved else [])
    summaries.sort(key=lambda it: (it.expected_dice_after or it.confidence or 2, it.scanner))  # Worst first
    with index.lock:
        notes = notes + _decision_notes(index)
        index.note(finished=True, scanners=[asdict(it) for it in summaries], notes=notes, _trends=trends, **facts)
        write_tables(index)
    return index.as_run(results)


def _arrivals(index: Index, results: Iterable[Result]) -> dict[str, list[tuple[float, Result]]]:
    """Each scanner's frontal chests, with their times. Those of one batch go by acquisition, or else by a hash."""
    chests, found = {it.file: it for it in results if it.is_chest}, defaultdict(list)
    statement = "SELECT file, time FROM results WHERE NOT is_removed ORDER BY time, acquired, picture"
    for file, time in index.stream(statement):
        if chest := chests.get(as_text(file)):
            found[chest.scanner].append((time, chest))
    return found


def _history(scanner: Scanner, arrivals: Sequence[tuple[float, Result]]) -> History:
    """What its state knew before this run, and then the run's own."""
    new, day = [it for it in arrivals if it[0] > scanner.since], cache(lambda time: str(date.fromtimestamp(time)))
    days = [(day(time), it.confidence or 0, it.status == "abstained") for time, it in new]
    by_class = {name: [it.confidence or 0 for it in found] for name, found in _by_class(it for _, it in new).items()}
    return scanner.state.history.extended(days).with_classes(by_class)


def _summary(
    index: Index, name: str, scanner: Scanner, results: Sequence[Result], threshold: float, history: History
) -> ScannerSummary:
    """Pictures that are no frontal chest are counted, but say nothing of how well the scanner is segmented."""
    chests = [result for result in results if result.is_chest]
    flagged = [result for result in chests if result.status == "abstained"]
    confidence = _mean([result.confidence for result in chests])
    expected, by_class = _mean([result.expected_dice_after for result in chests]), _by_class(chests)
    usual = (
        median(it.confidence or 0 for it in chests) if by_class else expected
    )  # Neither follows a few cut-off films.

    warnings = []
    if not chests and any(it.has_mask or it.reason_code == "other_view" for it in results):
        warnings.append("None of its pictures looks like a frontal chest.")
    if confidence is not None and (len(flagged) > MOSTLY_ABSTAINED * len(chests) or (usual or confidence) < threshold):
        warnings.append(f"Confidence is low as a whole: {len(flagged)} of {len(chests)} frontal chests were flagged.")
    return ScannerSummary(
        name,
        scanner.identified_by,
        count_statuses(results),
        confidence,
        scanner.state.adapted,
        scanner.state.account,
        warnings + drift_warnings(history),
        threshold=threshold,
        expected_dice_before=_mean([result.expected_dice_before for result in chests]),
        expected_dice_after=expected,
        flagged_share=len(flagged) / len(chests) if chests else None,
        reasons=_commonest_reasons(index, flagged),
        days=history.days,
        classes={name: _class_figures(found, threshold) for name, found in by_class.items()},
    )


def _commonest_reasons(index: Index, flagged: Iterable[Result]) -> dict[str, int]:
    """Without the figures, which differ from picture to picture."""
    counts = Counter[str]()
    for record in filter(None, (index.record(it.file) for it in flagged)):
        counts.update(dict.fromkeys((str(it) for it in record.verdict.reasons if it.code not in UNDER_THRESHOLD), 1))
    return dict(counts.most_common(COMMONEST))


def _decision_notes(index: Index) -> list[str]:
    decided = "SELECT DISTINCT results.file FROM decisions JOIN results ON {} WHERE NOT is_removed"
    links = "results.file = decisions.file", "results.picture = decisions.picture"
    files = {file for link in links for file in index.column(decided.format(link))}
    approvals = [index.approval(record) for record in map(index.record, files) if record]
    counts = {
        "Decisions that have lapsed, since their radiographs or masks have changed": sum(
            bool(it.lapsed) for it in approvals
        ),
        "Masks that a person edited, moved or took out, which count as decisions and are in reviews.csv": sum(
            bool(it.decision and it.decision.reviewer == BY_HAND) for it in approvals
        ),
    }
    return [f"{what}: {count}." for what, count in counts.items() if count]


def _by_class(chests: Iterable[Result]) -> dict[str, list[ClassResult]]:
    found = defaultdict(list)
    for name, it in (pair for chest in chests for pair in chest.classes.items()):
        found[name].append(it)
    return found


def _class_figures(found: Sequence[ClassResult], threshold: float) -> dict[str, float | None]:
    parts = "confidence", "expected_dice_before", "expected_dice_after"
    means = {part: _mean([getattr(it, part) for it in found]) for part in parts}
    return means | {"flagged_share": fmean((it.confidence or 0) < threshold for it in found)}


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
