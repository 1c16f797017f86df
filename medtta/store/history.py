"""How a scanner's confidence has gone: by day, and for its first and latest radiographs. No identifiers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

BASELINE = 150
LATEST = 100
PRESENT = 25
"""How many of the latest radiographs make the present figure."""
MOST_DAYS = 730


@dataclass(frozen=True)
class History:
    days: dict[str, dict[str, float]] = field(default_factory=dict)
    """For each date of processing: `count`, mean `confidence`, and the share `flagged`."""
    count: int = 0
    first: list[float] = field(default_factory=list)
    latest: list[float] = field(default_factory=list)
    classes: dict[str, History] = field(default_factory=dict)
    """Each class's own, without days."""

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> History:
        return replace(cls(**values), classes={name: cls(**it) for name, it in values.get("classes", {}).items()})

    def with_classes(self, confidences: Mapping[str, list[float]]) -> History:
        extended = {name: self.classes.get(name, History())._followed_by(new) for name, new in confidences.items()}
        return replace(self, classes=self.classes | extended)

    def _followed_by(self, new: list[float]) -> History:
        first, latest = (self.first + new)[:BASELINE], (self.latest + new)[-LATEST:]
        return replace(self, count=self.count + len(new), first=first, latest=latest)

    def extended(self, chests: Sequence[tuple[str, float, bool]]) -> History:
        """By each chest's date, confidence and whether it was flagged, in order."""
        days = {date: dict(day) for date, day in self.days.items()}
        for date, confidence, is_flagged in chests:
            day = days.setdefault(date, {"count": 0, "confidence": 0.0, "flagged": 0.0})
            day["count"] += 1
            day["confidence"] += (confidence - day["confidence"]) / day["count"]
            day["flagged"] += (is_flagged - day["flagged"]) / day["count"]
        kept = dict(sorted(days.items())[-MOST_DAYS:])
        return replace(self, days=kept)._followed_by([confidence for _, confidence, _ in chests])

    def before_latest(self, count: int) -> list[float]:
        """The first radiographs, without any of the latest `count`."""
        return self.first[: max(self.count - count, 0)]

    @property
    def baseline(self) -> float | None:
        return fmean(self.first[: max(self.count - PRESENT, PRESENT)]) if self.count else None

    @property
    def present(self) -> float | None:
        return fmean(self.latest[-PRESENT:]) if self.count else None
