"""Each radiograph of a run against its label."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from medtta.errors import MedttaError
from medtta.evaluation.measures import hd95, outline
from medtta.imaging.dice import dice
from medtta.io.inventory import quiet_pydicom
from medtta.io.labels import Matches, match_labels, read_mask
from medtta.store.results import Result, Run

FAILURE_DICE = 0.85
THREADS = 4


@dataclass(frozen=True)
class Score:
    file: str
    study_uid: str
    scanner: str
    accepted: bool
    confidence: float
    dice: float
    """0 for a radiograph that got no mask."""
    hd95_mm: float | None = None
    hd95_px: float | None = None


@dataclass(frozen=True)
class LabelProblem:
    """A radiograph that wasn't scored, or with kind `unused`, a label that matches no radiograph."""

    file: str
    kind: Literal["missing", "ambiguous", "wrong size", "unreadable", "unused"]
    detail: str


def score_run(
    run: Run, labels: Path, ignore: Path | None, distances: bool = True
) -> tuple[list[Score], list[LabelProblem]]:
    radiographs = [result for result in run.results if result.scanner]
    uids = {result.file: result.sop_uid for result in radiographs}
    truths, ignores = match_labels(labels, uids), match_labels(ignore, uids) if ignore else Matches()
    wanted = [result for result in radiographs if result.status != "skipped" or result.file in truths.labels]
    with quiet_pydicom(), ThreadPoolExecutor(THREADS) as threads:
        found = list(threads.map(lambda result: _score(run, result, truths, ignores, distances), wanted))

    problems = [item for item in found if isinstance(item, LabelProblem)]
    for kind, matches in (("label", truths), ("ignore mask", ignores)):
        problems += [LabelProblem(name, "unused", f"this {kind} matches no radiograph") for name in matches.unused]
    scores = [item for item in found if isinstance(item, Score)]
    if not scores:
        first = min(problems, key=lambda problem: problem.kind == "missing", default=None)
        why = f"; for one, {first.file}: {first.detail}" if first else ""
        raise MedttaError(f"no radiograph of {run.path} has a usable label in {labels}{why}")
    return scores, problems


def _score(run: Run, result: Result, truths: Matches, ignores: Matches, distances: bool) -> Score | LabelProblem:
    file = result.file
    if rivals := truths.ambiguous.get(file) or ignores.ambiguous.get(file):
        return LabelProblem(file, "ambiguous", rivals)
    if file not in truths.labels:
        return LabelProblem(file, "missing", "no label matches its path, stem or SOP Instance UID")

    paths = {
        "mask": run.path / result.mask if result.mask else None,
        "label": truths.labels[file],
        "ignore mask": ignores.labels.get(file),
    }
    arrays: dict[str, np.ndarray] = {}
    for kind, path in paths.items():
        if path is not None:
            try:
                arrays[kind] = read_mask(path)
            except MedttaError as error:
                return LabelProblem(file, "unreadable", f"the {kind} {path.name}: {error}")
            (rows, columns), expected = arrays[kind].shape, next(iter(arrays.values())).shape
            if (rows, columns) != expected:
                hint = "; is it transposed?" if (columns, rows) == expected else ""
                return LabelProblem(
                    file, "wrong size", f"the {kind} is {columns} x {rows}, not {expected[1]} x {expected[0]}{hint}"
                )

    if arrays["label"].all():
        return LabelProblem(
            file, "unreadable", "the label has no background: it must be 0, or black, outside the lungs"
        )

    known = file, result.study_uid, result.scanner, result.status == "accepted", result.confidence or 0.0
    if "mask" not in arrays:
        return Score(*known, dice=0.0)
    mask, truth, ignored = arrays["mask"], arrays["label"], arrays.get("ignore mask")
    overlap = dice(mask, truth) if ignored is None else dice(mask & ~ignored, truth & ~ignored)
    return Score(*known, float(overlap), *(_distances(result, mask, truth, ignored) if distances else ()))


def _distances(
    result: Result, mask: np.ndarray, truth: np.ndarray, ignored: np.ndarray | None
) -> tuple[float | None, float | None]:
    first, second = outline(mask, ignored), outline(truth, ignored)
    pixels, down, across = hd95(first, second), result.row_spacing, result.column_spacing
    if pixels is None or not (down and across):
        return None, pixels
    return pixels * down if down == across else hd95(first * [down, across], second * [down, across]), pixels
