"""From radiographs' scores to one row: means, shares and their intervals."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from medtta.evaluation.measures import interval, normalised_aurc, share_interval
from medtta.evaluation.scoring import FAILURE_DICE, FAILURE_DICE_OF_KIND, Score, Scored

Figure = Callable[[Score], float | None]
"""Of one radiograph; None where it doesn't count."""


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
    dice_before: float | None = None
    classes_before: dict[str, float] = field(default_factory=dict)


def mean_of(scores: Sequence[Score], figure: Figure) -> float | None:
    values, weights = _columns(scores, figure)
    return float(np.average(values, weights=weights)) if len(values) else None


def interval_of(scores: Sequence[Score], figure: Figure, is_share: bool = False) -> tuple[float, float] | None:
    values, weights = _columns(scores, figure)
    return (share_interval if is_share else interval)(values, weights) if len(values) else None


def _columns(scores: Sequence[Score], figure: Figure) -> tuple[np.ndarray, np.ndarray]:
    pairs = [(value, it.weight) for it in scores if (value := figure(it)) is not None]
    values, weights = np.array(pairs, float).reshape(-1, 2).T
    return values, weights


def failure(scored: Scored) -> Figure:
    """Of an accepted mask."""
    least = {name: FAILURE_DICE_OF_KIND[kind] for name, kind in scored.kinds.items()}

    def fails(it: Score) -> bool:
        return it.dice < FAILURE_DICE if scored.has_lungs else any(it.fails(*each) for each in least.items())

    return lambda it: fails(it) if it.accepted else None


def distance(scores: Sequence[Score]) -> tuple[Figure, str]:
    """HD95, and its unit."""
    in_mm = all(it.hd95_mm is not None for it in scores if it.hd95_px is not None)
    return (lambda it: it.hd95_mm if in_mm else it.hd95_px), "mm" if in_mm else "px"


def summarise(name: str, scores: Sequence[Score], scored: Scored) -> ScannerScore:
    def by_class(figure: Callable[[Score, str], float | None]) -> dict[str, float]:
        means = {called: mean_of(scores, lambda it: figure(it, called)) for called in scored.kinds}  # noqa: B023
        return {called: it for called, it in means.items() if it is not None}

    def class_failure(it: Score, called: str) -> bool | None:
        counts = it.accepted and (called in it.classes or called in it.false_alarms)
        return it.fails(called, FAILURE_DICE_OF_KIND[scored.kinds[called]]) if counts else None

    (dice, weights), (hd95, unit) = _columns(scores, lambda it: it.dice), distance(scores)
    return ScannerScore(
        name,
        len(scores),
        float(np.average(dice, weights=weights)),
        *interval(dice, weights),
        hd95=mean_of(scores, hd95),
        hd95_unit=unit,
        coverage=mean_of(scores, lambda it: it.accepted) or 0.0,
        dice_accepted=mean_of(scores, lambda it: it.dice if it.accepted else None),
        failures_accepted=mean_of(scores, failure(scored)),
        normalised_aurc=normalised_aurc(dice, np.array([it.confidence for it in scores])),
        classes=by_class(lambda it, called: it.classes.get(called)),
        false_alarms=by_class(lambda it, called: it.false_alarms.get(called)),
        class_failures_accepted=by_class(class_failure),
        dice_before=mean_of(scores, lambda it: it.dice_before),
        classes_before=by_class(lambda it, called: it.classes_before.get(called)),
    )
