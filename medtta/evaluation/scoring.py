"""Each radiograph of a run against its label."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

import numpy as np

from medtta.errors import MedttaError
from medtta.evaluation.measures import hd95, outline
from medtta.evaluation.predictions import Lost, Prediction, Predictions, class_labels
from medtta.imaging.dice import dice
from medtta.io.inventory import quiet_pydicom
from medtta.io.labels.classes import ClassLabels
from medtta.io.labels.geometry import WrongSize
from medtta.io.labels.matching import Matches, match_labels
from medtta.io.labels.reading import Label, better_flip, read_label
from medtta.io.outlines import filled, mask_outline
from medtta.progress import counted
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
    dice_before: float | None = None
    """Of the unadapted model's mask, from the outline that the viewer keeps. That is true to about 0.003."""
    classes_before: dict[str, float] = field(default_factory=dict)
    weight: float = 1.0
    """How many radiographs it stands for, where the labels are of a sample."""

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
    outlines: dict[str, str]
    """Of each upright label."""


def score_run(predictions: Predictions, labels: Path, ignore: Path | None, *, in_full: bool = False) -> Scored:
    """`in_full` adds the distances, the Dice from before adapting, and each label's outline."""
    radiographs, kinds = [result for result in predictions.results if result.scanner], predictions.kinds
    uids = {result.file: result.sop_uid for result in radiographs}
    truths, ignores = class_labels(labels, uids, kinds), match_labels(ignore, uids) if ignore else Matches()
    wanted = [result for result in radiographs if result.status != "skipped" or result.file in truths.files]
    has_lungs = truths.has_lungs and bool(truths.shared.labels or not truths.files)
    scorer = _Scorer(predictions.read, truths, ignores, kinds, has_lungs, in_full, {})
    with quiet_pydicom(), ThreadPoolExecutor(THREADS) as threads:
        each = counted("Scoring: radiograph", threads.map(scorer.score, wanted), len(wanted))
        found = [item for items in each for item in items]

    problems = [item for item in found if isinstance(item, LabelProblem)]
    for kind, matches in (("label", truths.shared), ("ignore mask", ignores)):
        usual = f"this {kind} matches no radiograph"
        problems += [LabelProblem(name, "unused", why or usual) for name, why in matches.unused.items()]
    scores = [item for item in found if isinstance(item, Score)]
    if not scores:
        is_vague = {it: it.kind == "missing" and it.file not in truths.shared.missing for it in problems}
        first = min(problems, key=lambda it: (is_vague[it], it.detail.endswith("no radiograph")), default=None)
        why = f"; for one, {first.file}: {first.detail}" if first else ""
        raise MedttaError(f"no radiograph of {predictions.place} has a usable label in {labels}{why}")

    # A finding that no label holds was not looked for, unless it has a folder, or is all that the model has.
    labelled = {name for score in scores for name in score.classes}.union(
        truths.own_files, kinds if len(kinds) == 1 else ()
    )
    scores = [
        replace(it, false_alarms={name: alarm for name, alarm in it.false_alarms.items() if name in labelled})
        for it in scores
    ]
    return Scored(
        scores, problems, has_lungs, {name: kind for name, kind in kinds.items() if name in labelled}, scorer.outlines
    )


@dataclass(frozen=True)
class _Scorer:
    read: Callable[[Result], Prediction | None]
    truths: ClassLabels
    ignores: Matches
    kinds: dict[str, str]
    has_lungs: bool
    in_full: bool
    outlines: dict[str, str]

    def score(self, result: Result) -> list[Score | LabelProblem]:
        file, shared, ignores = result.file, self.truths.shared, self.ignores
        if rivals := shared.ambiguous.get(file) or ignores.ambiguous.get(file):
            return [LabelProblem(file, "ambiguous", rivals)]
        if file not in (shared.labels if self.has_lungs else self.truths.files):
            return [LabelProblem(file, "missing", shared.missing.get(file, NO_MATCH))]
        score = Score(
            file, result.study_uid, result.scanner, result.status == "accepted", result.confidence or 0.0, 0.0
        )
        reading, truth, label = "its mask", None, None
        try:
            if (made := self.read(result)) is None:
                return [score]
            mask, subject = made.mask, made.subject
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
        except Lost as error:
            return [LabelProblem(file, "edited", str(error))]
        except MedttaError as error:
            return [_unreadable(file, reading, error)]
        if truth is None or label is None:
            return [self._without_lungs(score, made, label, ignored)]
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
        score = replace(self._by_class(score, made, classes, ignored), dice=_dice(mask, truth, ignored))
        score = replace(score, label_read_as=label.reading({"lung": truth} | classes))
        if self.in_full:
            score = replace(self._in_full(score, made, truth, ignored), **_distances(result, mask, truth, ignored))
        return [score, *problems]

    def _without_lungs(
        self, score: Score, made: Prediction, label: Label | None, ignored: np.ndarray | None
    ) -> Score | LabelProblem:
        try:
            classes = self.truths.read(score.file, made.subject, label)
        except MedttaError as error:
            return _unreadable(score.file, "its label", error)
        score = self._by_class(score, made, classes, ignored)
        if not (figures := [*score.classes.values(), *(not it for it in score.false_alarms.values())]):
            return LabelProblem(score.file, "unreadable", f"its label holds none of: {', '.join(self.kinds)}")
        if self.in_full:
            self.outlines[score.file] = mask_outline(
                made.turn.apply(np.logical_or.reduce([*classes.values()])), OUTLINE_SIDE
            )
        how = label.reading(classes) if label else "a folder for each class"
        return replace(score, dice=fmean(figures), label_read_as=how)

    def _by_class(
        self, score: Score, made: Prediction, truths: dict[str, np.ndarray], ignored: np.ndarray | None
    ) -> Score:
        if not truths or made.numbers is None:
            return score
        found, mask = {name: made.numbers == number for number, name in enumerate(self.kinds, 1)}, made.mask
        if self.in_full:
            before = made.view.get("classes_before", {})
            own = {
                name: _dice_of_outline(before[name], made, it, None)
                for name, it in truths.items()
                if name in before and it.any()
            }
            score = replace(score, classes_before=own)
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

    def _in_full(self, score: Score, made: Prediction, truth: np.ndarray, ignored: np.ndarray | None) -> Score:
        self.outlines[score.file] = mask_outline(made.turn.apply(truth), OUTLINE_SIDE)
        before = made.view.get("outlines", {}).get("before")
        return replace(score, dice_before=None if before is None else _dice_of_outline(before, made, truth, ignored))


def _dice_of_outline(upright: str, made: Prediction, truth: np.ndarray, ignored: np.ndarray | None) -> float:
    step = max(min(truth.shape) // OUTLINE_SIDE, 1)
    small, left_out = (
        it if it is None else made.turn.apply(it)[step // 2 :: step, step // 2 :: step] for it in (truth, ignored)
    )
    assert small is not None
    return _dice(filled(upright, small.shape), small, left_out)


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
