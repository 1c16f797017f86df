"""`evaluate --require`: what a site asks of a model, and whether it is met."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from medtta.errors import MedttaError
from medtta.evaluation.scoring import Scored
from medtta.evaluation.summaries import Figure, distance, failure, interval_of, mean_of

Asked = str | Mapping[str, float] | None


@dataclass(frozen=True)
class Requirement:
    name: str
    limit: float
    is_least: bool
    """The figure must be at least the limit; otherwise at most."""
    value: float | None
    bound: float | None
    """The end of its 95% interval that is nearer to failing."""
    unit: str
    missed_by: list[str]
    """The scanners whose own mean misses it."""

    def allows(self, value: float | None) -> bool:
        return value is not None and (value >= self.limit if self.is_least else value <= self.limit)

    @property
    def verdict(self) -> str:
        return (
            "not met" if not self.allows(self.value) else "met" if self.allows(self.bound) else "met by the mean only"
        )


def parse_requirements(asked: Asked, classes: Collection[str]) -> dict[str, float]:
    choices = ["dice", "coverage", "failures", "hd95", *(f"dice {it}" for it in classes)]
    pairs = (
        (asked or {}).items()
        if not isinstance(asked, str)
        else [it.partition("=")[::2] for it in asked.split(",") if it.strip()]
    )
    limits = {}
    for given, value in pairs:
        name = next(
            (it for it in choices if it.casefold() == " ".join(given.casefold().replace("_", " ").split())), None
        )
        name = name or next((it for it in choices if it == given.strip()), None)
        if name is None:
            raise MedttaError(f"there is no requirement {given.strip()!r}; choose from: {', '.join(choices)}")
        try:
            limits[name] = float(value)
        except ValueError:
            limits[name] = math.nan
        if not 0 <= limits[name] <= (math.inf if name == "hd95" else 1):
            raise MedttaError(
                f"the requirement {name} needs a number{' from 0 to 1' * (name != 'hd95')}, not {value!r}"
            )
    return limits


def judged(limits: Mapping[str, float], scored: Scored) -> list[Requirement]:
    hd95, unit = distance(scored.scores)
    figures: dict[str, Figure] = {"dice": lambda it: it.dice, "coverage": lambda it: it.accepted}
    figures |= {"failures": failure(scored), "hd95": hd95}
    scanners = sorted({it.scanner for it in scored.scores})

    def one(name: str, limit: float) -> Requirement:
        figure = figures.get(name) or (lambda it: it.classes.get(name.removeprefix("dice ")))
        is_least = name not in ("failures", "hd95")
        ends = interval_of(scored.scores, figure, is_share=name in ("coverage", "failures"))
        whole = Requirement(
            name,
            limit,
            is_least,
            mean_of(scored.scores, figure),
            ends and ends[not is_least],
            unit * (name == "hd95"),
            [],
        )
        means = {it: mean_of([score for score in scored.scores if score.scanner == it], figure) for it in scanners}
        whole.missed_by.extend(it for it, mean in means.items() if mean is not None and not whole.allows(mean))
        return whole

    return [one(*it) for it in limits.items()]
