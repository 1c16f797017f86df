"""From evidence to a confidence, a verdict and its reason."""

import math
from dataclasses import dataclass

from torch import Tensor

from medtta.abstention.confidence import expected_dice
from medtta.abstention.evidence import Evidence, gather_evidence
from medtta.abstention.reasons import doubts, implausibilities
from medtta.anatomy.reference import Findings

IMPLAUSIBLE = 0.5
"""The most confidence that a mask can have once it is ruled out. It lies under every threshold that can be set."""


@dataclass(frozen=True)
class Verdict:
    accepted: bool
    confidence: float
    """The Dice to expect."""
    reason: str
    mean_entropy: float
    reliable_ratio: float
    doubts: str
    """What speaks against the mask, whatever the threshold."""


def judge(lung_logit: Tensor, findings: Findings, threshold: float) -> Verdict:
    """On a (1, H, W) logit that covers the upright picture."""
    evidence = gather_evidence(lung_logit, findings)
    confidence, faults = _assess(evidence, findings)
    against = faults or doubts(evidence)
    accepted, text = confidence >= threshold, "; ".join(against)
    reason = "" if accepted else reason_for(text, confidence, threshold)
    return Verdict(accepted, confidence, reason, evidence.mean_entropy, evidence.reliable_ratio, text)


def confidence_of(lung_logit: Tensor, findings: Findings) -> float:
    return _assess(gather_evidence(lung_logit, findings), findings)[0]


def _assess(evidence: Evidence, findings: Findings) -> tuple[float, list[str]]:
    """The confidence, and whatever rules the mask out."""
    if findings.refusal:
        return 0.0, [findings.refusal]
    faults = [*findings.unseen_parts, *implausibilities(evidence)]
    return round(min(expected_dice(evidence), IMPLAUSIBLE if faults else 1), 6), faults


def reason_for(doubts: str, confidence: float, threshold: float) -> str:
    """Of an abstained mask. The figure is rounded down, so that it reads as under the threshold."""
    if confidence in (0, IMPLAUSIBLE) or confidence >= threshold:
        return doubts or "abstained on at an earlier threshold"
    figure = f"expected Dice {math.floor(round(1000 * confidence, 6)) / 1000:.3f} is under {threshold:g}"
    return "; ".join(filter(None, [doubts, figure]))
