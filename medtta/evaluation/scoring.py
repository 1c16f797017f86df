"""Each radiograph of a run against its label."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from medtta.errors import MedttaError
from medtta.evaluation.measures import hd95, outline
from medtta.imaging.dice import dice
from medtta.io.grid import Grid
from medtta.io.inventory import quiet_pydicom
from medtta.io.labels.geometry import WrongSize
from medtta.io.labels.matching import Matches, match_labels
from medtta.io.labels.reading import Subject, better_flip, read_lungs, read_mask, read_region
from medtta.store.journal import MASK_FOLDERS, Record, all_records
from medtta.store.own_files import is_unchanged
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
    kind: Literal["missing", "ambiguous", "wrong size", "unreadable", "flipped", "edited", "unused"]
    detail: str


def score_run(
    run: Run, labels: Path, ignore: Path | None, distances: bool = True
) -> tuple[list[Score], list[LabelProblem]]:
    radiographs, records = [result for result in run.results if result.scanner], all_records(run.path)
    uids = {result.file: result.sop_uid for result in radiographs}
    truths, ignores = match_labels(labels, uids), match_labels(ignore, uids) if ignore else Matches()
    wanted = [result for result in radiographs if result.status != "skipped" or result.file in truths.labels]

    def score(result: Result) -> Score | LabelProblem:
        return _score(run, result, records.get(result.file), truths, ignores, distances)

    with quiet_pydicom(), ThreadPoolExecutor(THREADS) as threads:
        found = list(threads.map(score, wanted))

    problems = [item for item in found if isinstance(item, LabelProblem)]
    for kind, matches in (("label", truths), ("ignore mask", ignores)):
        usual = f"this {kind} matches no radiograph"
        problems += [LabelProblem(name, "unused", why or usual) for name, why in matches.unused.items()]
    scores = [item for item in found if isinstance(item, Score)]
    if not scores:
        is_vague = {it: it.kind == "missing" and it.file not in truths.missing for it in problems}
        first = min(problems, key=lambda it: (is_vague[it], it.detail.endswith("no radiograph")), default=None)
        why = f"; for one, {first.file}: {first.detail}" if first else ""
        raise MedttaError(f"no radiograph of {run.path} has a usable label in {labels}{why}")
    return scores, problems


def _score(
    run: Run, result: Result, record: Record | None, truths: Matches, ignores: Matches, distances: bool
) -> Score | LabelProblem:
    file = result.file
    if rivals := truths.ambiguous.get(file) or ignores.ambiguous.get(file):
        return LabelProblem(file, "ambiguous", rivals)
    if file not in truths.labels:
        return LabelProblem(
            file, "missing", truths.missing.get(file, "no label matches its path, stem or SOP Instance UID")
        )
    known = file, result.study_uid, result.scanner, result.status == "accepted", result.confidence or 0.0
    if result.status in ("failed", "skipped"):
        return Score(*known, dice=0.0)
    if (mask_path := _models_mask(run.path, result, record)) is None:
        return LabelProblem(file, "edited", "its mask was edited or taken out, so it is no longer the model's")

    reading = f"the mask {mask_path.name}"
    try:
        mask = read_mask(mask_path)
        subject = Subject(mask.shape, record.grid if record else Grid(), result.sop_uid)
        reading = f"the label {truths.labels[file][0].name}"
        truth = read_lungs(truths.labels[file], subject)
        if misplaced := better_flip(truth, mask):
            return LabelProblem(file, "flipped", f"{reading}: {misplaced}")
        reading = "its ignore mask"
        ignored = read_region(ignores.labels[file], subject) if file in ignores.labels else None
    except MedttaError as error:
        return LabelProblem(file, "wrong size" if isinstance(error, WrongSize) else "unreadable", f"{reading}: {error}")
    if ignored is not None and not (truth & ~ignored).any():
        return LabelProblem(file, "unreadable", "its ignore mask covers all of the lungs")

    overlap = dice(mask, truth) if ignored is None else dice(mask & ~ignored, truth & ~ignored)
    return Score(*known, float(overlap), *(_distances(result, mask, truth, ignored) if distances else ()))


def _models_mask(run: Path, result: Result, record: Record | None) -> Path | None:
    """In any format that is as the model made it, also where a person has moved it to the other folder."""
    if record is None or not any(record.masks.values()):  # Format 1 kept no checksums.
        return run / result.mask if result.mask else None
    for name, written in record.masks.items():
        for path in (run / folder / name.partition("/")[2] for folder in MASK_FOLDERS):
            if is_unchanged(path, written):
                return path
    return None


def _distances(
    result: Result, mask: np.ndarray, truth: np.ndarray, ignored: np.ndarray | None
) -> tuple[float | None, float | None]:
    first, second = outline(mask, ignored), outline(truth, ignored)
    pixels, down, across = hd95(first, second), result.row_spacing, result.column_spacing
    if pixels is None or not (down and across):
        return None, pixels
    return pixels * down if down == across else hd95(first * [down, across], second * [down, across]), pixels
