"""Each radiograph of a run against its label."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np

from medtta.errors import MedttaError
from medtta.evaluation.measures import hd95, outline
from medtta.imaging.dice import dice
from medtta.imaging.turns import Turn
from medtta.io.atomic import write_atomically
from medtta.io.inventory import quiet_pydicom
from medtta.io.labels.classes import ClassLabels
from medtta.io.labels.geometry import WrongSize
from medtta.io.labels.matching import Matches, match_labels
from medtta.io.labels.reading import Subject, better_flip, read_lungs, read_mask, read_numbers, read_region
from medtta.report.outlines import as_script, mask_outline
from medtta.store.approved import models_mask, models_own
from medtta.store.journal import Record, all_records
from medtta.store.layout import LABEL_OUTLINES, output_name
from medtta.store.results import Result, Run, read_description

FAILURE_DICE = 0.85
THREADS = 4
OUTLINE_SIDE = 400
NO_MATCH = "no label matches its path, stem or SOP Instance UID"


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
    classes: dict[str, float] = field(default_factory=dict)
    """For a model of several classes, the Dice of each that is labelled."""


@dataclass(frozen=True)
class LabelProblem:
    """A radiograph that wasn't scored, or with kind `unused`, a label that matches no radiograph."""

    file: str
    kind: Literal["missing", "ambiguous", "wrong size", "unreadable", "flipped", "edited", "unused"]
    detail: str


def score_run(
    run: Run, labels: Path, ignore: Path | None, in_full: bool = True
) -> tuple[list[Score], list[LabelProblem]]:
    """`in_full` adds distances and each class's Dice, and keeps each label's outline in the run for its viewer."""
    radiographs = [result for result in run.results if result.scanner]
    uids, description = {result.file: result.sop_uid for result in radiographs}, read_description(run.path)
    truths, ignores = match_labels(labels, uids), match_labels(ignore, uids) if ignore else Matches()
    wanted = [result for result in radiographs if result.status != "skipped" or result.file in truths.labels]
    names = description.get("classes", {}) if in_full else {}
    lungs = [names[str(number)] for number in description["lung_classes"]] if names else []
    classes = ClassLabels(labels, uids, list(names.values()), lungs) if names else None
    scorer = _Scorer(run.path, all_records(run.path), truths, ignores, classes, in_full)
    with quiet_pydicom(), ThreadPoolExecutor(THREADS) as threads:
        found = [item for items in threads.map(scorer.score, wanted) for item in items]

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


@dataclass(frozen=True)
class _Scorer:
    run: Path
    records: dict[str, Record]
    truths: Matches
    ignores: Matches
    classes: ClassLabels | None
    in_full: bool

    def score(self, result: Result) -> list[Score | LabelProblem]:
        file, truths, ignores = result.file, self.truths, self.ignores
        if rivals := truths.ambiguous.get(file) or ignores.ambiguous.get(file):
            return [LabelProblem(file, "ambiguous", rivals)]
        if file not in truths.labels:
            return [LabelProblem(file, "missing", truths.missing.get(file, NO_MATCH))]
        known = file, result.study_uid, result.scanner, result.status == "accepted", result.confidence or 0.0
        if result.status in ("failed", "skipped"):
            return [Score(*known, dice=0.0)]
        record = self.records.get(file) or Record(result, "", {result.mask: ""})
        if (mask_path := models_mask(self.run, record)) is None:
            return [LabelProblem(file, "edited", "its mask was edited or taken out, so it is no longer the model's")]

        reading = f"the mask {mask_path.name}"
        try:
            mask = read_mask(mask_path)
            subject = Subject(mask.shape, record.grid, result.sop_uid)
            reading = f"the label {truths.labels[file][0].name}"
            truth = read_lungs(truths.labels[file], subject)
            if misplaced := better_flip(truth, mask):
                return [LabelProblem(file, "flipped", f"{reading}: {misplaced}")]
            reading = "its ignore mask"
            ignored = read_region(ignores.labels[file], subject) if file in ignores.labels else None
        except MedttaError as error:
            return [_unreadable(file, reading, error)]
        if ignored is not None and not (truth & ~ignored).any():
            return [LabelProblem(file, "unreadable", "its ignore mask covers all of the lungs")]
        if not self.in_full:
            return [Score(*known, _dice(mask, truth, ignored))]

        label = {"outlines": {"label": mask_outline((record.turn or Turn()).apply(truth), OUTLINE_SIDE)}}
        write_atomically(self.run / output_name(LABEL_OUTLINES, file, "view"), as_script(label))
        score = Score(*known, _dice(mask, truth, ignored), *_distances(result, mask, truth, ignored))
        try:
            return [replace(score, classes=self._by_class(record, subject, ignored))]
        except MedttaError as error:
            return [score, _unreadable(file, "only its lungs are scored, not each class", error)]

    def _by_class(self, record: Record, subject: Subject, ignored: np.ndarray | None) -> dict[str, float]:
        file, name = record.result.file, record.result.labelmap
        if not (self.classes and name and (path := models_own(self.run, record, name))):
            return {}
        truths, numbers = self.classes.read(file, self.truths.labels[file], subject), read_numbers(path)
        return {
            name: _dice(numbers == number, truths[name], ignored if name in self.classes.lungs else None)
            for number, name in enumerate(self.classes.names, 1)
            if name in truths
        }


def _unreadable(file: str, reading: str, error: MedttaError) -> LabelProblem:
    return LabelProblem(file, "wrong size" if isinstance(error, WrongSize) else "unreadable", f"{reading}: {error}")


def _dice(mask: np.ndarray, truth: np.ndarray, ignored: np.ndarray | None) -> float:
    return float(dice(mask, truth) if ignored is None else dice(mask & ~ignored, truth & ~ignored))


def _distances(
    result: Result, mask: np.ndarray, truth: np.ndarray, ignored: np.ndarray | None
) -> tuple[float | None, float | None]:
    first, second = outline(mask, ignored), outline(truth, ignored)
    pixels, down, across = hd95(first, second), result.row_spacing, result.column_spacing
    if pixels is None or not (down and across):
        return None, pixels
    return pixels * down if down == across else hd95(first * [down, across], second * [down, across]), pixels
