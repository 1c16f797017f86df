"""A comparison's table: each method's Dice, and its paired differences from `none` and from the best."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from medtta.evaluation.measures import paired_interval
from medtta.evaluation.scoring import Score
from medtta.io.tables import table_text

MEAN = "mean of scanners"
MASK = ""
"""Stands for `dice` among the classes."""


class Trial(NamedTuple):
    """One method under one seed."""

    scores: Sequence[Score]
    adapted: set[str]
    """The scanners."""
    seconds: float


@dataclass(frozen=True)
class Figures:
    """`gain` is the paired difference from `none`. The intervals are 95% bootstrap ones, over radiographs and seeds."""

    dice: float
    dice_low: float
    dice_high: float
    gain: float
    gain_low: float
    gain_high: float
    best: str
    """The method with the highest mean."""
    from_best: float
    from_best_low: float
    from_best_high: float


@dataclass(frozen=True)
class _Named:
    method: str
    scanner: str
    n: int
    adapted: bool


@dataclass(frozen=True)
class MethodScore(Figures, _Named):
    """A row of comparison.csv."""

    seeds: int
    seconds: float
    """For all scanners under one seed, without decoding."""
    classes: dict[str, Figures]


def method_scores(trials: Mapping[str, Sequence[Trial]]) -> list[MethodScore]:
    """For each method a row for each scanner, then one for their mean. All are scored on the same radiographs."""
    first = trials["none"][0].scores
    names = [MASK, *dict.fromkeys(name for it in first for name in it.classes)]
    dice = {name: _dice(trials, name) for name in names}
    scanners = sorted(dice[MASK]["none"])

    def row(method: str, title: str, own: Sequence[str]) -> MethodScore:
        count = sum(dice[MASK][method][it].shape[1] for it in own)
        found = {
            name: _figures(it, method, shared)
            for name, it in dice.items()
            if (shared := [one for one in own if one in it[method]])
        }
        about = _Named(method, title, count, any(not it.adapted.isdisjoint(own) for it in trials[method]))
        cost: dict[str, Any] = {"seeds": len(trials[method]), "seconds": fmean(it.seconds for it in trials[method])}
        return MethodScore(**asdict(about), **asdict(found.pop(MASK)), **cost, classes=found)

    return [row(method, *it) for method in trials for it in [*((one, [one]) for one in scanners), (MEAN, scanners)]]


def _dice(trials: Mapping[str, Sequence[Trial]], name: str) -> dict[str, dict[str, np.ndarray]]:
    """By method and scanner: (seeds, radiographs). A radiograph that got no mask has 0 in each class."""
    scored = {method: [{it.file: it for it in trial.scores} for trial in each] for method, each in trials.items()}
    files = defaultdict(list)
    for it in trials["none"][0].scores:
        if (name == MASK or name in it.classes) and all(it.file in seed for each in scored.values() for seed in each):
            files[it.scanner].append(it.file)

    def of(score: Score) -> float:
        return score.dice if name == MASK else score.classes.get(name, 0)

    return {
        method: {scanner: np.array([[of(seed[it]) for it in own] for seed in each]) for scanner, own in files.items()}
        for method, each in scored.items()
    }


def _figures(dice: Mapping[str, Mapping[str, np.ndarray]], method: str, scanners: Sequence[str]) -> Figures:
    """Each scanner counts the same, whatever its size."""

    def against(other: str | None) -> tuple[float, float, float]:
        groups = [dice[method][it] - (dice[other][it] if other else 0) for it in scanners]
        return fmean(it.mean() for it in groups), *paired_interval(groups)

    best = max(dice, key=lambda name: fmean(dice[name][it].mean() for it in scanners))
    return Figures(*against(None), *against("none"), best, *against(best))


def as_csv(rows: Sequence[MethodScore]) -> str:
    """Each class's figures follow, in columns such as `gain heart`."""
    columns = {f"{it.name} {name}": (name, it.name) for name in rows[-1].classes for it in fields(Figures)}
    cells = [
        {name: value for name, value in asdict(row).items() if name != "classes"}
        | {column: getattr(row.classes.get(name), part, None) for column, (name, part) in columns.items()}
        for row in rows
    ]
    return table_text([*cells[0]], cells)


def as_markdown(rows: Sequence[MethodScore]) -> str:
    return "\n".join(_markdown_lines(rows))


def _markdown_lines(rows: Sequence[MethodScore]) -> Iterator[str]:
    yield "# Comparison\n\nBrackets hold 95% bootstrap intervals, over radiographs and seeds. Differences are paired."
    yield "Seconds are for one seed, without decoding. The best method was picked on these same labels.\n"
    for name in (MASK, *rows[-1].classes):
        yield f"## {_plain(name) or 'The mask'}\n"
        yield "| Scanner | Method | Dice | From none | From the best | Seconds |\n|---|---|---|---|---|---|"
        for row in sorted(rows, key=lambda it: (it.scanner != MEAN, it.scanner)):
            if it := row.classes.get(name) if name else row:
                cells = [
                    _plain(row.scanner),
                    _plain(row.method),
                    f"{it.dice:.3f} ({it.dice_low:.3f} to {it.dice_high:.3f})",
                    difference(it.gain, it.gain_low, it.gain_high) * (row.method != "none"),
                    "best" if it.best == row.method else difference(it.from_best, it.from_best_low, it.from_best_high),
                    f"{row.seconds:.1f}" * (row.scanner == MEAN),
                ]
                yield f"| {' | '.join(cells)} |"
        yield ""


def difference(mean: float, low: float, high: float) -> str:
    return f"{mean:+.3f} ({low:+.3f} to {high:+.3f})"


def _plain(text: str) -> str:
    """Markdown lets any ASCII punctuation be escaped."""
    return re.sub(r"([\\`*_\[\]<>|&~#!$:@])", r"\\\1", " ".join(text.split()))
