"""What a run says of each scanner."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from datetime import date
from pathlib import Path
from statistics import fmean, median

from medtta.pipeline.drift import drift_warnings
from medtta.store.history import History
from medtta.store.journal import Journal, Record
from medtta.store.results import ClassResult, Result, ScannerSummary, count_statuses
from medtta.store.state_file import ScannerState, read_description

MOSTLY_ABSTAINED = 0.3
COMMONEST = 3


def history_of(scanner: str, records: Iterable[Record], run: Path) -> History:
    """What its state knew before this run, and then the run's frontal chests. Those of one batch go by their pixels."""
    state = _state(scanner, run)
    new = (it for it in records if it.result.confidence and it.time > state.progress.get("since", 0))
    chests = sorted(new, key=lambda it: (it.time, it.checksum))
    days = [
        (str(date.fromtimestamp(it.time)), it.result.confidence or 0, it.result.status == "abstained") for it in chests
    ]
    by_class = _by_class([it.result for it in chests])
    return state.history.extended(days).with_classes(
        {name: [it.confidence or 0 for it in found] for name, found in by_class.items()}
    )


def summarise(
    scanner: str,
    identified_by: dict[str, str],
    results: Sequence[Result],
    run: Path,
    threshold: float,
    history: History,
) -> ScannerSummary:
    """Pictures that are no frontal chest are counted, but say nothing of how well the scanner is segmented."""
    state = _state(scanner, run)
    chests = [result for result in results if result.confidence]
    flagged = [result for result in chests if result.status == "abstained"]
    confidence = _mean([result.confidence for result in chests])
    expected = _mean([result.expected_dice_after for result in chests])
    by_class = _by_class(chests)
    usual = (
        median(it.confidence or 0 for it in chests) if by_class else expected
    )  # Neither follows a few that are cut off.
    # A reason's figures differ from picture to picture.
    reasons = Counter(part for it in flagged for part in it.reason.split("; ") if not re.search(r"\d\.\d", part))

    warnings = []
    if confidence is None and any(result.status == "abstained" for result in results):
        warnings.append("None of its pictures looks like a frontal chest.")
    if confidence is not None and (len(flagged) > MOSTLY_ABSTAINED * len(chests) or (usual or confidence) < threshold):
        warnings.append(f"Confidence is low as a whole: {len(flagged)} of {len(chests)} chests were abstained on.")
    warnings += drift_warnings(history)
    return ScannerSummary(
        scanner,
        identified_by,
        count_statuses(results),
        confidence,
        state.adapted,
        state.account,
        warnings,
        threshold=threshold,
        expected_dice_before=_mean([result.expected_dice_before for result in chests]),
        expected_dice_after=expected,
        flagged_share=len(flagged) / len(chests) if chests else None,
        reasons=dict(reasons.most_common(COMMONEST)),
        days=history.days,
        classes={name: _class_figures(found, threshold) for name, found in by_class.items()},
    )


def _by_class(chests: Iterable[Result]) -> dict[str, list[ClassResult]]:
    found = defaultdict(list)
    for name, it in (pair for chest in chests for pair in chest.classes.items()):
        found[name].append(it)
    return found


def _class_figures(found: Sequence[ClassResult], threshold: float) -> dict[str, float | None]:
    parts = "confidence", "expected_dice_before", "expected_dice_after"
    means = {part: _mean([getattr(it, part) for it in found]) for part in parts}
    return means | {"flagged_share": fmean((it.confidence or 0) < threshold for it in found)}


def worst_first(summaries: Iterable[ScannerSummary]) -> list[ScannerSummary]:
    """Those without chests come last."""
    return sorted(summaries, key=lambda it: (it.expected_dice_after or it.confidence or 2, it.scanner))


def _state(scanner: str, run: Path) -> ScannerState:
    path = Journal.of(run, scanner).state_file
    return read_description(path) if path.exists() else ScannerState(scanner)


def _mean(values: Sequence[float | None]) -> float | None:
    """Rows of format 1 have no expected Dice."""
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
