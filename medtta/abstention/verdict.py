"""From each class's assessment to a confidence, a verdict and its reason."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from torch import Tensor

from medtta.anatomy.assessment import Assessed, Assessment
from medtta.anatomy.lung_evidence import on_grid
from medtta.imaging.entropy import UNCERTAIN_LOGIT, entropy_of_logit
from medtta.settings import MIN_CONFIDENCE

IMPLAUSIBLE = 0.5
"""The most confidence that a mask can have once it is ruled out. It lies under every threshold that can be set."""


@dataclass(frozen=True)
class Trust:
    """In one class."""

    confidence: float
    doubts: str
    """What speaks against its mask, whatever the threshold."""


@dataclass(frozen=True)
class Decision:
    accepted: bool
    confidence: float
    """The lowest of the classes that are needed."""
    reason: str
    reasons: dict[str, str]
    """For every class. Empty where it is trusted."""


@dataclass(frozen=True)
class Verdict(Decision):
    classes: dict[str, Trust]
    mean_entropy: float
    reliable_ratio: float
    assessed: Assessed = field(repr=False, compare=False)


def judge(assessed: Assessed, mask_logit: Tensor, threshold: float, needed: Collection[str] = ()) -> Verdict:
    """`needed` are the classes that must be trusted; by default all."""
    classes = {name: _trust(it) for name, it in assessed.classes.items()}
    logit = on_grid(mask_logit)[0]
    return Verdict(
        **vars(decide(classes, threshold, needed)),
        classes=classes,
        mean_entropy=float(entropy_of_logit(logit).mean()),
        reliable_ratio=float((logit.abs() >= UNCERTAIN_LOGIT).float().mean()),
        assessed=assessed,
    )


def decide(classes: Mapping[str, Trust], threshold: float, needed: Collection[str] = ()) -> Decision:
    """A picture is accepted if each class that is needed reaches the threshold."""
    is_named = list(classes) != ["lung"]
    reasons = {
        name: _reason(it, threshold, name if is_named else "") if it.confidence < threshold else ""
        for name, it in classes.items()
    }
    needed = sorted(needed or classes, key=lambda name: classes[name].confidence)
    parts = dict.fromkeys(part for name in needed for part in reasons[name].split("; ") if part)
    return Decision(not parts, classes[needed[0]].confidence, "; ".join(parts), reasons)


def _reason(trust: Trust, threshold: float, name: str) -> str:
    """Of an abstained mask. The figure is rounded down, so that it reads as under the threshold."""
    if trust.confidence in (0, IMPLAUSIBLE) and trust.doubts:
        return trust.doubts
    figure = f"{math.floor(round(1000 * trust.confidence, 6)) / 1000:.3f}"
    stated = f"confidence {figure} in the {name}" if name else f"expected Dice {figure}"
    return "; ".join(filter(None, [trust.doubts, f"{stated} is under {threshold:g}"]))


def _trust(assessment: Assessment) -> Trust:
    """One threshold serves all classes, so each one's error is scaled: what is just enough gives the default."""
    scaled = 1 - (1 - assessment.expected_dice) * (1 - MIN_CONFIDENCE) / (1 - assessment.enough)
    confidence = round(scaled, 6) if assessment.expected_dice else 0.0
    faults = assessment.faults
    return Trust(min(confidence, IMPLAUSIBLE) if faults else confidence, "; ".join(faults or assessment.doubts))
