"""Each radiograph of a run against its label."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

import numpy as np

from medtta.errors import MedttaError
from medtta.evaluation.measures import hd95, outline
from medtta.imaging.dice import dice
from medtta.io.atomic import write_atomically
from medtta.io.inventory import quiet_pydicom
from medtta.io.labels.classes import ClassLabels
from medtta.io.labels.geometry import WrongSize
from medtta.io.labels.matching import Matches, match_labels
from medtta.io.labels.reading import Label, Subject, better_flip, read_label, read_mask, read_numbers
from medtta.io.outlines import as_script, mask_outline
from medtta.store.classes import class_kinds, own_output
from medtta.store.index import Index
from medtta.store.layout import LABEL_OUTLINES, VIEW, view_name
from medtta.store.records import Record
from medtta.store.results import Result

FAILURE_DICE = 0.85
FAILURE_DICE_OF_KIND = {"lung": FAILURE_DICE, "heart": 0.8, "anatomy": 0.6, "unknown": 0.6, "finding": 0.3}
FALSE_ALARM = 0.01
"""A finding on more than this share of a picture whose label has none."""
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
    """Of the lungs; 0 for a radiograph that got no mask. Where no lungs are scored, the mean of its classes'."""
    hd95_mm: float | None = None
    hd95_px: float | None = None
    classes: dict[str, float] = field(default_factory=dict)
    """The Dice of each class that its label holds."""
    false_alarms: dict[str, bool] = field(default_factory=dict)
    """For each finding that its label lacks, whether the mask has it."""
    label_read_as: str = field(default="", compare=False)

    def fails(self, name: str, least_dice: float) -> bool:
        return self.false_alarms.get(name, False) or self.classes.get(name, 1) < least_dice


@dataclass(frozen=True)
class LabelProblem:
    """A radiograph that wasn't scored, or with kind `unused`, a label that matches no radiograph."""

    file: str
    kind: Literal["missing", "ambiguous", "wrong size", "unreadable", "flipped", "edited", "unused"]
    detail: str


@dataclass(frozen=True)
class Scored:
    scores: list[Score]
    problems: list[LabelProblem]
    has_lungs: bool
    """Whether the model and the labels both have lungs."""
    kinds: dict[str, str]
    """Of each class that is labelled."""


def class_labels(folder: Path, sop_uids: Mapping[str, str], kinds: Mapping[str, str]) -> ClassLabels:
    lungs, findings = ([it for it in kinds if kinds[it] in wanted] for wanted in (["lung"], ["finding", "unknown"]))
    return ClassLabels(folder, sop_uids, list(kinds), lungs, findings)


def score_run(
    index: Index,
    results: Sequence[Result],
    labels: Path,
    ignore: Path | None,
    *,
    distances: bool = False,
    outlines: bool = False,
) -> Scored:
    """The model's own masks, whatever people have done since. `outlines` keeps each label's for the viewer."""
    radiographs = [result for result in results if result.scanner]
    uids, kinds = {result.file: result.sop_uid for result in radiographs}, class_kinds(index)
    truths, ignores = class_labels(labels, uids, kinds), match_labels(ignore, uids) if ignore else Matches()
    wanted = [result for result in radiographs if result.status != "skipped" or result.file in truths.files]
    has_lungs = truths.has_lungs and bool(truths.shared.labels or not truths.files)
    scorer = _Scorer(index, truths, ignores, kinds, has_lungs, distances, outlines)
    with quiet_pydicom(), ThreadPoolExecutor(THREADS) as threads:
        found = [item for items in threads.map(scorer.score, wanted) for item in items]

    problems = [item for item in found if isinstance(item, LabelProblem)]
    for kind, matches in (("label", truths.shared), ("ignore mask", ignores)):
        usual = f"this {kind} matches no radiograph"
        problems += [LabelProblem(name, "unused", why or usual) for name, why in matches.unused.items()]
    scores = [item for item in found if isinstance(item, Score)]
    if not scores:
        is_vague = {it: it.kind == "missing" and it.file not in truths.shared.missing for it in problems}
        first = min(problems, key=lambda it: (is_vague[it], it.detail.endswith("no radiograph")), default=None)
        why = f"; for one, {first.file}: {first.detail}" if first else ""
        raise MedttaError(f"no radiograph of {index.run} has a usable label in {labels}{why}")

    # A finding that no label holds was not looked for, unless it has a folder, or is all that the model has.
    labelled = {name for score in scores for name in score.classes}.union(
        truths.own_files, kinds if len(kinds) == 1 else ()
    )
    scores = [
        replace(it, false_alarms={name: alarm for name, alarm in it.false_alarms.items() if name in labelled})
        for it in scores
    ]
    return Scored(scores, problems, has_lungs, {name: kind for name, kind in kinds.items() if name in labelled})


@dataclass(frozen=True)
class _Scorer:
    index: Index
    truths: ClassLabels
    ignores: Matches
    kinds: dict[str, str]
    has_lungs: bool
    distances: bool
    outlines: bool

    def score(self, result: Result) -> list[Score | LabelProblem]:
        file, shared, ignores = result.file, self.truths.shared, self.ignores
        if rivals := shared.ambiguous.get(file) or ignores.ambiguous.get(file):
            return [LabelProblem(file, "ambiguous", rivals)]
        if file not in (shared.labels if self.has_lungs else self.truths.files):
            return [LabelProblem(file, "missing", shared.missing.get(file, NO_MATCH))]
        score = Score(
            file, result.study_uid, result.scanner, result.status == "accepted", result.confidence or 0.0, 0.0
        )
        if not result.has_mask or (record := self.index.record(file)) is None:
            return [score]
        if (mask_path := own_output(self.index.run, record, "masks")) is None:
            return [LabelProblem(file, "edited", "the model's own mask is lost; `medtta adapt` makes it again")]

        reading, truth, label = "its mask", None, None
        try:
            mask = read_mask(mask_path)
            subject = Subject(mask.shape, record.grid, result.sop_uid)
            if file in shared.labels:
                reading = f"the label {shared.labels[file][0].path.name}"
                label = self.truths.label(file, subject)
            if label and self.has_lungs:
                truth = self.truths.lungs_in(file, label)
                if misplaced := better_flip(truth, mask):
                    return [LabelProblem(file, "flipped", f"{reading}: {misplaced}")]
            reading = "its ignore mask"
            ignoring = read_label(ignores.labels[file], subject) if file in ignores.labels else None
            ignored = _union(
                *((ignoring.region, ignoring.ignored) if ignoring else ()), label.ignored if label else None
            )
        except MedttaError as error:
            return [_unreadable(file, reading, error)]
        if truth is None or label is None:
            return [self._without_lungs(score, record, subject, mask, label, ignored)]
        if ignored is not None and not (truth & ~ignored).any():
            return [LabelProblem(file, "unreadable", "its ignore mask covers all of the lungs")]

        problems, classes = [], {}
        try:
            classes = self.truths.read(file, subject, label) if self.kinds else {}
        except MedttaError as error:
            problems.append(_unreadable(file, "only its lungs are scored, not each class", error))
        # In a label map, a clavicle or an opacity hides whether there is lung beneath it.
        hidden = [
            it & ~truth & mask for name, it in classes.items() if self._overlies(name) and not self.truths.own_files
        ]
        ignored = _union(ignored, *hidden)
        score = replace(self._by_class(score, record, classes, mask, ignored), dice=_dice(mask, truth, ignored))
        score = replace(score, label_read_as=label.reading({"lung": truth} | classes))
        self._keep_outline(record, truth)
        if self.distances:
            score = replace(score, **_distances(result, mask, truth, ignored))
        return [score, *problems]

    def _without_lungs(
        self,
        score: Score,
        record: Record,
        subject: Subject,
        mask: np.ndarray,
        label: Label | None,
        ignored: np.ndarray | None,
    ) -> Score | LabelProblem:
        try:
            classes = self.truths.read(score.file, subject, label)
        except MedttaError as error:
            return _unreadable(score.file, "its label", error)
        score = self._by_class(score, record, classes, mask, ignored)
        if not (figures := [*score.classes.values(), *(not it for it in score.false_alarms.values())]):
            return LabelProblem(score.file, "unreadable", f"its label holds none of: {', '.join(self.kinds)}")
        self._keep_outline(record, np.logical_or.reduce(list(classes.values())))
        return replace(
            score, dice=fmean(figures), label_read_as=label.reading(classes) if label else "a folder for each class"
        )

    def _by_class(
        self, score: Score, record: Record, truths: dict[str, np.ndarray], mask: np.ndarray, ignored: np.ndarray | None
    ) -> Score:
        if not (truths and (path := own_output(self.index.run, record, "labelmaps"))):
            return score
        numbers = read_numbers(path)
        found = {name: numbers == number for number, name in enumerate(self.kinds, 1)}
        if len(self.truths.lungs) == 1:
            found[self.truths.lungs[0]] = mask
        else:  # The label map doesn't say which lung lies beneath another class.
            ignored = _union(ignored, *(it for name, it in found.items() if self._overlies(name)))
        labelled = [name for name in self.kinds if name in truths]
        return replace(
            score,
            classes={
                name: _dice(found[name], truths[name], ignored if name in self.truths.lungs else None)
                for name in labelled
                if truths[name].any()
            },
            false_alarms={
                name: bool(found[name].mean() > FALSE_ALARM)
                for name in labelled
                if name in self.truths.findings and not truths[name].any()
            },
        )

    def _overlies(self, name: str) -> bool:
        return self.kinds[name] not in ("lung", "heart")

    def _keep_outline(self, record: Record, truth: np.ndarray) -> None:
        if self.outlines:
            label = {"outlines": {"label": mask_outline(record.turn.apply(truth), OUTLINE_SIDE)}}
            write_atomically(self.index.run / view_name(LABEL_OUTLINES, record.file, VIEW), as_script(label))


def _unreadable(file: str, reading: str, error: MedttaError) -> LabelProblem:
    return LabelProblem(file, "wrong size" if isinstance(error, WrongSize) else "unreadable", f"{reading}: {error}")


def _union(*masks: np.ndarray | None) -> np.ndarray | None:
    present = [it for it in masks if it is not None]
    return np.logical_or.reduce(present) if present else None


def _dice(mask: np.ndarray, truth: np.ndarray, ignored: np.ndarray | None) -> float:
    return float(dice(mask, truth) if ignored is None else dice(mask & ~ignored, truth & ~ignored))


def _distances(result: Result, mask: np.ndarray, truth: np.ndarray, ignored: np.ndarray | None) -> dict[str, Any]:
    first, second = outline(mask, ignored), outline(truth, ignored)
    pixels, down, across = hd95(first, second), result.row_spacing, result.column_spacing
    if pixels is None or not (down and across):
        return {"hd95_px": pixels}
    millimetres = pixels * down if down == across else hd95(first * [down, across], second * [down, across])
    return {"hd95_mm": millimetres, "hd95_px": pixels}
