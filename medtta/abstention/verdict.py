"""From evidence to a confidence, a verdict and its reason."""

import math
from dataclasses import dataclass, field

from torch import Tensor

from medtta.abstention.confidence import expected_dice
from medtta.abstention.evidence import Evidence, gather_evidence
from medtta.abstention.reasons import doubts, implausibilities
from medtta.anatomy.reference import Findings

IMPLAUSIBLE = 0.5
"""The most confidence that a mask can have once it is ruled out. It lies under every threshold that can be set."""
CLEAR = 0.925
"""A mask that reaches this against the reference's first view alone needs no second."""
OWN_MASK = 0.005
"""A mask that differs less than this from that view may be the reference's own, and so is no second opinion."""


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
    """The channel of `findings` that the mask was held against."""
    findings: Findings = field(repr=False, compare=False)
    """Of the views that it took."""


def judge(lung_logit: Tensor, findings: Findings, threshold: float, is_own: bool = False) -> Verdict:
    """On a (1, H, W) logit that covers the upright picture. `is_own`: it is known to be the reference's."""
    evidence, findings = _enough_evidence(lung_logit, findings, is_own)
    expected = _expected(evidence, findings)
    faults = [findings.refusal] if findings.refusal else [*findings.unseen_parts, *implausibilities(evidence)]
    confidence, against = min(expected, IMPLAUSIBLE) if faults else expected, "; ".join(faults or doubts(evidence))
    accepted = confidence >= threshold
    reason = "" if accepted else reason_for(against, confidence, threshold)
    entropies = evidence.mean_entropy, evidence.reliable_ratio
    return Verdict(accepted, confidence, reason, *entropies, against, expected, evidence.convention, findings)


def expected_dice_of(lung_logit: Tensor, findings: Findings) -> float:
    return _expected(gather_evidence(lung_logit, findings), findings)


def _enough_evidence(lung_logit: Tensor, findings: Findings, is_own: bool) -> tuple[Evidence, Findings]:
    if not is_own:
        evidence = gather_evidence(lung_logit, glance := findings.at_a_glance)
        if evidence.disagreement > OWN_MASK and expected_dice(evidence) >= CLEAR and not glance.unseen_parts:
            return evidence, glance
    return gather_evidence(lung_logit, findings), findings


def _expected(evidence: Evidence, findings: Findings) -> float:
    return 0.0 if findings.refusal else round(expected_dice(evidence), 6)


def reason_for(doubts: str, confidence: float, threshold: float) -> str:
    """Of an abstained mask. The figure is rounded down, so that it reads as under the threshold."""
    if confidence in (0, IMPLAUSIBLE) or confidence >= threshold:
        return doubts or "abstained on at an earlier threshold"
    figure = f"expected Dice {math.floor(round(1000 * confidence, 6)) / 1000:.3f} is under {threshold:g}"
    return "; ".join(filter(None, [doubts, figure]))
