"""`medtta.calibrate`: a site's own threshold, with a guarantee, by Learn-then-Test (arXiv:2110.01052)."""

import math
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
from scipy.special import bdtr

from medtta.errors import MedttaError
from medtta.evaluation.scoring import FAILURE_DICE, score_run
from medtta.settings import MIN_CONFIDENCE
from medtta.store import state_file
from medtta.store.calibration import conditions
from medtta.store.journal import Journal
from medtta.store.results import Run, open_run, read_description
from medtta.store.state_folder import HashOnly, StateFolder

THRESHOLDS = (0.6, 0.8, 0.85, 0.88, MIN_CONFIDENCE, 0.92, 0.94, 0.95)
"""Fixed before any label is seen. Each one more costs labels, since the error level is shared among them."""


@dataclass(frozen=True)
class Calibration:
    """With probability `confidence`, at most `rate` of the masks accepted at `threshold` are under `dice`."""

    threshold: float
    dice: float
    rate: float
    confidence: float
    labelled: int
    accepted: int
    failures: int
    notes: tuple[str, ...] = ()


def calibrate(
    run: str | Path,
    *,
    labels: str | Path,
    state: str | Path,
    ignore: str | Path | None = None,
    dice: float = FAILURE_DICE,
    rate: float = 0.05,
    confidence: float = 0.9,
    below_default: bool = False,
) -> Calibration:
    """Choose the lowest threshold that keeps the promise, and store it in `state` for later runs.

    The promise holds for radiographs drawn as the labelled ones were, so label a random sample. It lapses for a
    scanner whose state or settings change. Only `below_default` lets it accept masks that the default wouldn't.
    """
    for name, value in (("dice", dice), ("rate", rate), ("confidence", confidence)):
        if not 0 < value < 1:
            raise MedttaError(f"{name} must lie between 0 and 1, not {value}")
    finished = open_run(run)
    cases, problems = score_run(finished, Path(labels), Path(ignore) if ignore else None, in_full=False)
    one_a_study = {case.study_uid or case.file: case for case in cases}  # Two films of one study are not two trials.
    scores = np.array([(case.confidence, case.dice) for case in one_a_study.values()])
    confidences, failed = scores[:, 0], scores[:, 1] < dice
    candidates = [it for it in THRESHOLDS if below_default or it >= MIN_CONFIDENCE]
    threshold = choose_threshold(confidences, failed, rate, confidence, candidates)
    if threshold is None:
        raise MedttaError(_why_not(confidences, failed, rate, confidence, candidates))

    accepted = confidences >= threshold
    notes = tuple(f"{problem.file}: {problem.detail}" for problem in problems if problem.kind != "missing")
    counts = len(scores), int(accepted.sum()), int(failed[accepted].sum())
    calibration = Calibration(threshold, dice, rate, confidence, *counts, notes)
    _store(calibration, finished, {case.scanner for case in cases}, StateFolder(Path(state)))
    return calibration


def _store(calibration: Calibration, run: Run, scanners: Collection[str], folder: StateFolder) -> None:
    """With the states that were calibrated, where the folder has none for those scanners."""
    stored = {name: value for name, value in asdict(calibration).items() if name != "notes"}
    description = read_description(run.path)
    with folder.claimed():
        folder.bind(HashOnly(run.model_hash), run.method)
        for summary in run.scanners if description["settings"]["episode"] == "never" else ():
            path = Journal.of(run.path, summary.scanner).state_file
            if summary.scanner in scanners and path.exists() and not folder.revision(summary.scanner):
                state = replace(state_file.read_description(path), progress={})
                is_folder = "folder" in summary.identified_by
                folder.save(summary.scanner, state, state_file.read_tensors(path), is_folder=is_folder)
        folder.store_calibration(stored | {"conditions": conditions(run.path, description, scanners)})


def choose_threshold(
    confidences: np.ndarray,
    failed: np.ndarray,
    rate: float,
    confidence: float,
    candidates: Sequence[float] = THRESHOLDS,
) -> float | None:
    """An exact binomial test at each threshold, with Bonferroni's correction, since the risk need not be monotone."""
    for threshold in candidates:
        accepted = confidences >= threshold
        if accepted.any() and bdtr(int(failed[accepted].sum()), int(accepted.sum()), rate) <= _level(confidence):
            return threshold
    return None


def labels_needed(rate: float, confidence: float) -> int:
    """The fewest accepted masks that can prove the promise, if none of them fails."""
    return math.ceil(math.log(_level(confidence)) / math.log1p(-rate))


def _level(confidence: float) -> float:
    return (1 - confidence) / len(THRESHOLDS)


def _why_not(
    confidences: np.ndarray, failed: np.ndarray, rate: float, confidence: float, candidates: Sequence[float]
) -> str:
    promise = f"at most {rate:.1%} failures with {confidence:.0%} confidence"
    fewest = labels_needed(rate, confidence)
    for times in np.geomspace(1.02, 1000, 350):  # The same results, from a larger sample
        for threshold in candidates:
            accepted = confidences >= threshold
            failures, count = math.ceil(times * failed[accepted].sum()), int(times * accepted.sum())
            if count > failures and bdtr(failures, count, rate) <= _level(confidence):
                return (
                    f"{len(failed)} labelled studies are too few to promise {promise}: it takes at least {fewest}, "
                    f"and about {math.ceil(times * len(failed))} with results like these"
                )
    return (
        f"no threshold can promise {promise}: {failed.sum()} of {len(failed)} labelled masks fail, or too few have "
        f"any confidence. Such a promise takes at least {fewest} good, accepted masks"
    )
