"""From evidence to a confidence, a verdict and reasons in plain words."""

from dataclasses import dataclass

from torch import Tensor

from medtta.abstention.confidence import expected_dice
from medtta.abstention.evidence import Evidence, gather_evidence
from medtta.anatomy.reference import Findings

IMPLAUSIBLE = 0.5
"""The most confidence that an implausible mask can have. It lies under every threshold that can be set."""


@dataclass(frozen=True)
class Verdict:
    accepted: bool
    confidence: float
    """The Dice to expect."""
    reason: str
    mean_entropy: float
    reliable_ratio: float


def judge(lung_logit: Tensor, picture: Tensor, findings: Findings, threshold: float) -> Verdict:
    """On a (1, H, W) logit that covers the upright picture."""
    evidence, refusal = gather_evidence(lung_logit, picture, findings.lungs), findings.refusal
    confidence = 0.0 if refusal or not evidence.lungs else expected_dice(evidence)
    reasons = [refusal] if refusal else _impossible(evidence)
    confidence = round(min(confidence, IMPLAUSIBLE) if reasons else confidence, 6)
    if confidence < threshold and not reasons:
        reasons = [*_doubts(evidence), f"expected Dice {confidence:.3f} is under {threshold:g}"]
    return Verdict(not reasons, confidence, "; ".join(reasons), evidence.mean_entropy, evidence.reliable_ratio)


def _impossible(evidence: Evidence) -> list[str]:
    if not evidence.lungs:
        return ["no lungs found"]
    checks = {
        "only one lung found": evidence.lungs == 1,
        "the lungs are implausibly small": evidence.area < 0.03,
        "the lungs are implausibly large": evidence.area > 0.75,
        "no mediastinum shows between the lungs": evidence.lungs == 2 and evidence.contrast <= 0,
    }
    return [reason for reason, applies in checks.items() if applies]


def _doubts(evidence: Evidence) -> list[str]:
    checks = {
        "one lung is much smaller than the other": evidence.imbalance > 0.25,
        "parts of the mask lie outside both lungs": evidence.stray > 0.02,
        "the outline is ragged": evidence.raggedness > 0.03,
        "a second opinion finds lung that the mask misses": evidence.missed > 0.05,
        "a second opinion finds no lung in part of the mask": evidence.extra > 0.08,
        f"uncertain along the {evidence.most_doubtful}": evidence.reliable_ratio < 1,
    }
    return [reason for reason, applies in checks.items() if applies]
