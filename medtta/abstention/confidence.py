"""From the Dice to expect of a class to its confidence."""

from medtta.abstention.trust import Trust
from medtta.anatomy.assessment import Assessment
from medtta.settings import MIN_CONFIDENCE

IMPLAUSIBLE = 0.5
"""The most confidence that a mask can have once it is ruled out. It lies under every threshold that can be set."""


def trust_in(assessment: Assessment) -> Trust:
    """One threshold serves all classes, so each one's error is scaled: what is just enough gives the default."""
    confidence = round(1 - (1 - assessment.expected_dice) * (1 - MIN_CONFIDENCE) / (1 - assessment.enough), 6)
    if assessment.faults:
        return Trust(min(confidence, IMPLAUSIBLE), assessment.faults)
    return Trust(confidence, doubts=assessment.doubts)
