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
    """The Dice to expect, or less for a mask that is ruled out."""
    reason: str
    mean_entropy: float
    reliable_ratio: float
    doubts: str
    """What speaks against the mask, whatever the threshold."""
    expected_dice: float
    convention: int
    """The reference's class that the mask was held against."""


def judge(lung_logit: Tensor, findings: Findings, threshold: float) -> Verdict:
    """On a (1, H, W) logit that covers the upright picture."""
    evidence = gather_evidence(lung_logit, findings)
    expected = _expected(evidence, findings)
    faults = [findings.refusal] if findings.refusal else [*findings.unseen_parts, *implausibilities(evidence)]
    confidence, against = min(expected, IMPLAUSIBLE) if faults else expected, "; ".join(faults or doubts(evidence))
    accepted = confidence >= threshold
    reason = "" if accepted else reason_for(against, confidence, threshold)
    entropies = evidence.mean_entropy, evidence.reliable_ratio
    return Verdict(accepted, confidence, reason, *entropies, against, expected, evidence.convention)


def expected_dice_of(lung_logit: Tensor, findings: Findings) -> float:
    return _expected(gather_evidence(lung_logit, findings), findings)


def _expected(evidence: Evidence, findings: Findings) -> float:
    return 0.0 if findings.refusal else round(expected_dice(evidence), 6)


def reason_for(doubts: str, confidence: float, threshold: float) -> str:
    """Of an abstained mask. The figure is rounded down, so that it reads as under the threshold."""
    if confidence in (0, IMPLAUSIBLE) or confidence >= threshold:
        return doubts or "abstained on at an earlier threshold"
    figure = f"expected Dice {math.floor(round(1000 * confidence, 6)) / 1000:.3f} is under {threshold:g}"
    return "; ".join(filter(None, [doubts, figure]))
