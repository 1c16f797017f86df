"""`medtta.evaluate`: Dice, HD95 and coverage for each scanner and group, and the acceptance report."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from medtta.errors import MedttaError
from medtta.evaluation.acceptance import acceptance_page
from medtta.evaluation.groups import Group, groupings, groups_of
from medtta.evaluation.measures import risk_curve
from medtta.evaluation.predictions import Predictions, of_another_tool, of_run
from medtta.evaluation.requirements import Asked, Requirement, judged, parse_requirements
from medtta.evaluation.sampling import is_sample, weighted
from medtta.evaluation.scoring import LabelProblem, Score, Scored, score_run
from medtta.evaluation.summaries import ScannerScore, summarise
from medtta.io.atomic import write_atomically
from medtta.io.inventory import quiet_pydicom
from medtta.io.outlines import as_script
from medtta.io.tables import table_text
from medtta.report.publish import write_tables
from medtta.settings import split_at_commas
from medtta.store.evaluation_files import results_digest
from medtta.store.folders import claim_folder, is_writable
from medtta.store.index import Index
from medtta.store.layout import LABEL_OUTLINES, VIEW, view_name
from medtta.store.opening import open_index
from medtta.store.own_files import Ledger, set_aside
from medtta.store.results import as_table

OVERALL = "overall"
CURVE_POINTS = 200
CLASS_COLUMNS = {
    "classes": "dice",
    "false_alarms": "false_alarms",
    "class_failures_accepted": "failures_accepted",
    "classes_before": "dice_before",
}


@dataclass(frozen=True)
class Evaluation:
    scanners: list[ScannerScore]
    overall: ScannerScore
    """All radiographs pooled. Those of a `sample` are weighted by their scanners' sizes."""
    mean_of_scanners: float
    risk_coverage: list[tuple[float, float]]
    """Coverage, and mean 1 - Dice at it."""
    files: list[Score]
    problems: list[LabelProblem]
    groups: list[Group]
    requirements: list[Requirement]

    @property
    def meets_requirements(self) -> bool:
        """By their means."""
        return all(it.allows(it.value) for it in self.requirements)


def evaluate(
    run: str | Path | None = None,
    *,
    labels: str | Path,
    ignore: str | Path | None = None,
    out: str | Path | None = None,
    by: str | Sequence[str] = (),
    require: Asked = None,
    masks: str | Path | None = None,
    images: str | Path | None = None,
    classes: str | Sequence[str] = (),
) -> Evaluation:
    """Score a finished run. Writes evaluation.csv and acceptance.html beside its results, and adds to its report.

    Args:
        labels: a folder of masks, or a labelling tool's export.
        ignore: a folder of masks of the pixels to leave out of the score.
        out: a folder to write the scores to instead. The run is then left as it is.
        by: also score each group of a DICOM keyword, of `age`, or of `FILE.csv:COLUMN`.
        require: limits, as `dice=0.95,coverage=0.9,failures=0.02`.
        masks, images: in place of a run, another tool's masks and their radiographs.
        classes: of those masks, in the order of their numbers, unless they are of the lungs alone.
    """
    truths, ignores, elsewhere = Path(labels), Path(ignore) if ignore else None, Path(out) if out else None
    if (masks or images or classes) and (run or not (masks and images and out)):
        raise MedttaError("to score another tool's masks, give --masks, --images and --out, and no run")
    if not (run or masks):
        raise MedttaError("give a run folder, or --masks with --images and --out")
    if run and elsewhere and elsewhere.resolve() == Path(run).resolve():
        elsewhere = None
    if run and not elsewhere and Path(run).exists() and not is_writable(Path(run)):
        raise MedttaError(f"the run in {run} is read-only; give --out a folder for the scores")

    with ExitStack() as held, quiet_pydicom():
        index = held.enter_context(open_index(Path(run), to_change=not elsewhere)) if run else None
        if index:
            predictions = of_run(index, index.results())
        else:
            not_input = [it for it in (elsewhere, truths, ignores) if it]
            predictions = of_another_tool(Path(masks or ""), Path(images or ""), split_at_commas(classes), not_input)
        limits = parse_requirements(require, predictions.kinds)
        grouping = groupings(split_at_commas(by), [it.file for it in predictions.results])
        if elsewhere:
            held.enter_context(claim_folder(elsewhere, marker="evaluation.json", kind="evaluation"))
        scored = _scored(index, predictions, truths, ignores)
        evaluation = _evaluation(scored, [*groups_of(scored, predictions.input, grouping)], judged(limits, scored))
        page = acceptance_page(evaluation, scored, predictions, index.description if index else None)
        if elsewhere or not index:
            _write(elsewhere or Path(), evaluation, page)
            return evaluation
        for file, outline in scored.outlines.items():
            write_atomically(
                index.run / view_name(LABEL_OUTLINES, file, VIEW), as_script({"outlines": {"label": outline}})
            )
        with index.lock:
            index.check_finished()
            index.note(_evaluated=results_digest(predictions.results), _label_outlines=LABEL_OUTLINES)
            _write(index.run, evaluation, page)
            write_tables(index)
    return evaluation


def _scored(index: Index | None, predictions: Predictions, labels: Path, ignore: Path | None) -> Scored:
    scored = score_run(predictions, labels, ignore, in_full=True)
    if not (index and is_sample(index, scored.scores)):
        return scored
    sizes = Counter(it.scanner for it in predictions.results if it.is_chest)
    picked = set(index.fact("_sampled"))
    problems = [it for it in scored.problems if it.kind != "missing" or it.file in picked]
    return replace(scored, scores=weighted(scored.scores, sizes), problems=problems)


def _evaluation(scored: Scored, groups: list[Group], requirements: list[Requirement]) -> Evaluation:
    by_scanner = defaultdict(list)
    for score in scored.scores:
        by_scanner[score.scanner].append(score)
    rows = [summarise(scanner, by_scanner[scanner], scored) for scanner in sorted(by_scanner)]
    overall, mean = summarise(OVERALL, scored.scores, scored), float(np.mean([row.dice for row in rows]))
    return Evaluation(rows, overall, mean, _curve(scored.scores), scored.scores, scored.problems, groups, requirements)


def _write(folder: Path, evaluation: Evaluation, page: str) -> None:
    def cells(row: ScannerScore | Score) -> dict[str, Any]:
        return {name: value for name, value in vars(row).items() if name not in CLASS_COLUMNS} | {
            f"{heading} {name}": getattr(row, part).get(name)
            for part, heading in CLASS_COLUMNS.items()
            if hasattr(row, part)
            for name in getattr(evaluation.overall, part)
        }

    ledger = Ledger(folder)
    ledger.write("evaluation.json", json.dumps({"format_version": 1} | asdict(evaluation)))
    groups = [
        {"tag": it.tag, "value": it.value, **cells(it.score), "clearly_worse": it.clearly_worse}
        for it in evaluation.groups
    ]
    tables = {
        "evaluation.csv": [*map(cells, [*evaluation.scanners, evaluation.overall])],
        "evaluation_groups.csv": groups,
    }
    for name, rows in (tables | {"evaluation_files.csv": [*map(cells, evaluation.files)]}).items():
        if rows:
            ledger.write(name, table_text(list(rows[0]), rows))
        elif (folder / name).exists():  # It may be of other labels.
            set_aside(folder, name)
    ledger.write("label_problems.csv", as_table(LabelProblem, evaluation.problems))
    ledger.write("acceptance.html", page)


def _curve(scores: Sequence[Score]) -> list[tuple[float, float]]:
    risks = risk_curve(np.array([it.dice for it in scores]), np.array([it.confidence for it in scores]))
    kept = np.unique(np.linspace(0, len(risks) - 1, CURVE_POINTS).round().astype(int))
    return [(float((index + 1) / len(risks)), float(risks[index])) for index in kept]
