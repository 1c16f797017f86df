"""Each scanner's state on its way from the state folder into a run, and back."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from medtta.store.journal import Journal
from medtta.store.results import Result, ScannerSummary, count_statuses
from medtta.store.state_file import ScannerState, read_description, read_tensors, write_state
from medtta.store.state_folder import StateFolder

FALL = 0.02
FEWEST_FOR_TREND = 5
MOSTLY_ABSTAINED = 0.3


def check_out(scanners: Iterable[str], run: Path, folder: StateFolder | None) -> None:
    """Give the run its own copy of each state, once, so that a resumed run goes on from what it first loaded."""
    for scanner in scanners:
        path = Journal.of(run, scanner).state_file
        if path.exists():
            continue
        if folder and (revision := folder.revision(scanner)):
            saved = folder.file(scanner)
            write_state(path, replace(read_description(saved), progress={"revision": revision}), read_tensors(saved))
        else:
            write_state(path, ScannerState(scanner), {}, durable=False)


def check_in(summary: ScannerSummary, run: Path, folder: StateFolder) -> list[str]:
    """Save what the run learned, unless another run or a reset has changed the saved state since. Returns notes."""
    path = Journal.of(run, summary.scanner).state_file
    if not path.exists():
        return []
    state, tensors = read_description(path), read_tensors(path)
    has_trend = summary.counts["accepted"] + summary.counts["abstained"] >= FEWEST_FOR_TREND
    baseline = state.confidence or (summary.confidence if has_trend else None)
    saved = replace(state, confidence=baseline, progress={})
    target = folder.file(summary.scanner)
    if folder.revision(summary.scanner) == state.progress.get("revision", ""):
        write_state(target, saved, tensors)
    elif not target.exists() or read_description(target) != saved:
        return [f"The saved state of {summary.scanner} has changed since this run began, and was left as it is."]
    write_state(path, replace(state, progress=state.progress | {"revision": folder.revision(summary.scanner)}), tensors)
    return []


def summarise(
    scanner: str, identified_by: dict[str, str], results: Sequence[Result], run: Path, threshold: float
) -> ScannerSummary:
    path = Journal.of(run, scanner).state_file
    state = read_description(path) if path.exists() else ScannerState(scanner)
    counts = count_statuses(results)
    confidences = [result.confidence for result in results if result.confidence]  # Zero: not a frontal chest
    confidence = statistics.fmean(confidences) if confidences else None

    warnings, judged = [], counts["accepted"] + counts["abstained"]
    if judged and (counts["abstained"] > MOSTLY_ABSTAINED * judged or (confidence or 0) < threshold):
        warnings.append(
            f"Confidence is low as a whole: {counts['abstained']} of {judged} radiographs were abstained on."
        )
    if (
        state.confidence
        and confidence
        and len(confidences) >= FEWEST_FOR_TREND
        and confidence < state.confidence - FALL
    ):
        warnings.append(
            f"Confidence has fallen from {state.confidence:.3f} to {confidence:.3f} since the state was saved. "
            "If the scanner has changed, reset its state."
        )
    return ScannerSummary(scanner, identified_by, counts, confidence, state.adapted, state.account, warnings)
