"""From each class's confidence to a verdict. It needs no picture, so a finished run can take another threshold."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from medtta.reasons import Reason, because


class Trust(NamedTuple):
    """In one class."""

    confidence: float
    faults: Sequence[Reason] = ()
    """What rules its mask out."""
    doubts: Sequence[Reason] = ()
    """What else speaks against it, whatever the threshold."""


class Rule(NamedTuple):
    threshold: float
    needed: Sequence[str] = ()
    """The classes that must reach the threshold; by default all."""


class Verdict(NamedTuple):
    accepted: bool
    confidence: float
    """The lowest of the classes that are needed."""
    reasons: list[Reason]
    by_class: dict[str, list[Reason]]
    """Empty for a class that is trusted."""


def verdict_on(trusts: Mapping[str, Trust], rule: Rule) -> Verdict:
    is_named = list(trusts) != ["lung"]
    by_class = {name: _reasons(it, rule.threshold, name * is_named) for name, it in trusts.items()}
    needed = rule.needed if rule.needed and trusts.keys() >= set(rule.needed) else trusts  # A class may be renamed.
    worst_first = sorted(needed, key=lambda name: trusts[name].confidence)
    reasons = [reason for name in worst_first for reason in by_class[name]]
    return Verdict(not reasons, trusts[worst_first[0]].confidence, reasons, by_class)


def _reasons(trust: Trust, threshold: float, name: str) -> list[Reason]:
    if trust.faults or trust.confidence >= threshold:
        return list(trust.faults)
    figure = math.floor(round(1000 * trust.confidence, 6)) / 1000  # Down, so that it reads as under the threshold
    code = "low_confidence" if name else "low_expected_dice"
    return [*trust.doubts, because(code, figure=figure, threshold=threshold, name=name)]
