"""What a run says of each scanner."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from medtta.store.journal import Journal
from medtta.store.results import Result, ScannerSummary, count_statuses
from medtta.store.state_file import ScannerState, read_description

FALL = 0.02
FEWEST_FOR_TREND = 5
MOSTLY_ABSTAINED = 0.3
COMMONEST = 3


def summarise(
    scanner: str, identified_by: dict[str, str], results: Sequence[Result], run: Path, threshold: float
) -> ScannerSummary:
    """Pictures that are no frontal chest are counted, but say nothing of how well the scanner is segmented."""
    path = Journal.of(run, scanner).state_file
    state = read_description(path) if path.exists() else ScannerState(scanner)
    chests = [result for result in results if result.confidence]
    flagged = [result for result in chests if result.status == "abstained"]
    confidence = _mean([result.confidence for result in chests])
    expected = _mean([result.expected_dice_after for result in chests])
    # A reason's figures differ from picture to picture.
    reasons = Counter(part for it in flagged for part in it.reason.split("; ") if not re.search(r"\d\.\d", part))

    warnings = []
    if confidence is None and any(result.status == "abstained" for result in results):
        warnings.append("None of its pictures looks like a frontal chest.")
    if confidence is not None and (
        len(flagged) > MOSTLY_ABSTAINED * len(chests) or (expected or confidence) < threshold
    ):
        warnings.append(f"Confidence is low as a whole: {len(flagged)} of {len(chests)} chests were abstained on.")
    if state.confidence and confidence and len(chests) >= FEWEST_FOR_TREND and confidence < state.confidence - FALL:
        warnings.append(
            f"Confidence has fallen from {state.confidence:.3f} to {confidence:.3f} since the state was saved. "
            "If the scanner has changed, reset its state."
        )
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
    )


def _mean(values: Sequence[float | None]) -> float | None:
    """Rows of format 1 have no expected Dice."""
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
