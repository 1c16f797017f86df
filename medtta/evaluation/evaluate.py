"""`medtta.evaluate`: a run's Dice, HD95 and coverage for each scanner."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean

import numpy as np

from medtta.errors import MedttaError
from medtta.evaluation.measures import interval, normalised_aurc, risk_curve
from medtta.evaluation.scoring import FAILURE_DICE, FAILURE_DICE_OF_KIND, LabelProblem, Score, Scored, score_run
from medtta.io.tables import table_text
from medtta.report.publish import write_tables
from medtta.store.evaluation_files import results_digest
from medtta.store.folders import claim_folder, is_writable
from medtta.store.layout import LABEL_OUTLINES
from medtta.store.opening import open_index
from medtta.store.own_files import Ledger
from medtta.store.results import as_table

OVERALL = "overall"
CURVE_POINTS = 200
CLASS_COLUMNS = {"classes": "dice", "false_alarms": "false_alarms", "class_failures_accepted": "failures_accepted"}


@dataclass(frozen=True)
class ScannerScore:
    """A row of evaluation.csv."""

    scanner: str
    n: int
    dice: float
    """Over all labelled radiographs, abstained ones too."""
    dice_low: float
    dice_high: float
    hd95: float | None
    hd95_unit: str
    """`mm`, or `px` if any radiograph lacks a pixel spacing."""
    coverage: float
    dice_accepted: float | None
    failures_accepted: float | None
    """The share of accepted masks with lungs under Dice 0.85; or without lungs to score, with any class failing."""
    normalised_aurc: float | None
    classes: dict[str, float]
    """The mean Dice of each class, over the radiographs whose label holds it."""
    false_alarms: dict[str, float]
    """For each finding, the share of the radiographs without it whose mask has it."""
    class_failures_accepted: dict[str, float]
    """For each class, the share of accepted masks that are a false alarm, or under the Dice for its kind."""


@dataclass(frozen=True)
class Evaluation:
    scanners: list[ScannerScore]
    overall: ScannerScore
    """All radiographs pooled."""
    mean_of_scanners: float
    risk_coverage: list[tuple[float, float]]
    """Coverage, and mean 1 - Dice at it."""
    files: list[Score]
    problems: list[LabelProblem]


def evaluate(
    run: str | Path, *, labels: str | Path, ignore: str | Path | None = None, out: str | Path | None = None
) -> Evaluation:
    """Score a finished run. Writes evaluation.csv beside its results, and adds the scores to its report.

    Args:
        labels: a folder of masks: pictures, NIfTI, NRRD, MetaImage or DICOM SEG.
        ignore: a folder of masks of the pixels to leave out of the score.
        out: a folder to write the scores to instead. The run is then left as it is.
    """
    run, ignore = Path(run), Path(ignore) if ignore else None
    is_elsewhere = out is not None and Path(out).resolve() != run.resolve()
    if not is_elsewhere and run.exists() and not is_writable(run):
        raise MedttaError(f"the run in {run} is read-only; give --out a folder for the scores")
    with ExitStack() as held:
        index = held.enter_context(open_index(run, to_change=not is_elsewhere))
        if out and is_elsewhere:
            held.enter_context(claim_folder(Path(out), marker="evaluation.json", kind="evaluation"))
        results = index.results()
        evaluation = _evaluation(
            score_run(index, results, Path(labels), ignore, distances=True, outlines=not is_elsewhere)
        )
        if out and is_elsewhere:
            _write(Path(out), evaluation)
            return evaluation
        with index.lock:
            index.check_finished()
            index.note(_evaluated=results_digest(results), _label_outlines=LABEL_OUTLINES)
            _write(run, evaluation)
            write_tables(index)
    return evaluation


def _evaluation(scored: Scored) -> Evaluation:
    by_scanner = defaultdict(list)
    for score in scored.scores:
        by_scanner[score.scanner].append(score)
    rows = [_summarise(scanner, by_scanner[scanner], scored) for scanner in sorted(by_scanner)]
    overall, mean = _summarise(OVERALL, scored.scores, scored), float(np.mean([row.dice for row in rows]))
    return Evaluation(rows, overall, mean, _curve(scored.scores), scored.scores, scored.problems)


def _write(folder: Path, evaluation: Evaluation) -> None:
    ledger = Ledger(folder)
    ledger.write("evaluation.json", json.dumps({"format_version": 1} | asdict(evaluation)))
    ledger.write("evaluation.csv", _with_class_columns([*evaluation.scanners, evaluation.overall], evaluation))
    ledger.write("evaluation_files.csv", _with_class_columns(evaluation.files, evaluation))
    ledger.write("label_problems.csv", as_table(LabelProblem, evaluation.problems))


def _with_class_columns(rows: Sequence[ScannerScore] | Sequence[Score], evaluation: Evaluation) -> str:
    cells = [
        {name: value for name, value in vars(row).items() if name not in CLASS_COLUMNS}
        | {
            f"{heading} {name}": getattr(row, part).get(name)
            for part, heading in CLASS_COLUMNS.items()
            if hasattr(row, part)
            for name in getattr(evaluation.overall, part)
        }
        for row in rows
    ]
    return table_text(list(cells[0]), cells)


def _summarise(scanner: str, scores: Sequence[Score], scored: Scored) -> ScannerScore:
    dice, confidence = _columns(scores)
    accepted = dice[[score.accepted for score in scores]]
    measured = [score for score in scores if score.hd95_px is not None]
    least = {name: FAILURE_DICE_OF_KIND[kind] for name, kind in scored.kinds.items()}
    trusted = [score for score in scores if score.accepted]
    failed = np.array([any(it.fails(*each) for each in least.items()) for it in trusted])
    in_mm = all(score.hd95_mm is not None for score in measured)
    distances = np.array([score.hd95_mm if in_mm else score.hd95_px for score in measured])
    return ScannerScore(
        scanner,
        len(scores),
        float(dice.mean()),
        *interval(dice),
        hd95=_mean(distances),
        hd95_unit="mm" if in_mm else "px",
        coverage=len(accepted) / len(scores),
        dice_accepted=_mean(accepted),
        failures_accepted=_mean(accepted < FAILURE_DICE if scored.has_lungs else failed),
        normalised_aurc=normalised_aurc(dice, confidence),
        classes=_means({name: [it.classes[name] for it in scores if name in it.classes] for name in least}),
        false_alarms=_means(
            {name: [it.false_alarms[name] for it in scores if name in it.false_alarms] for name in least}
        ),
        class_failures_accepted=_means(
            {
                name: [it.fails(name, least[name]) for it in trusted if name in it.classes or name in it.false_alarms]
                for name in least
            }
        ),
    )


def _means(by_class: Mapping[str, Sequence[float]]) -> dict[str, float]:
    return {name: fmean(values) for name, values in by_class.items() if values}


def _curve(scores: Sequence[Score]) -> list[tuple[float, float]]:
    risks = risk_curve(*_columns(scores))
    kept = np.unique(np.linspace(0, len(risks) - 1, CURVE_POINTS).round().astype(int))
    return [(float((index + 1) / len(risks)), float(risks[index])) for index in kept]


def _columns(scores: Sequence[Score]) -> tuple[np.ndarray, np.ndarray]:
    return np.array([score.dice for score in scores]), np.array([score.confidence for score in scores])


def _mean(values: np.ndarray) -> float | None:
    return float(values.mean()) if len(values) else None
