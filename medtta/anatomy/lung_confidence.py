"""The Dice to expect of the lungs. benchmarks/fit_confidence.py fits the weights, and checks them on held-out sites."""

import math
from typing import NamedTuple

from medtta.anatomy.lung_evidence import Evidence


class Weights(NamedTuple):
    """Of the reference's own expected error, 1 - Dice."""

    floor: float = 0.0
    instability: float = 0.454
    doubt: float = 0.169


def expected_error(disagreement: float, instability: float, doubt: float, weights: Weights = Weights()) -> float:  # noqa: B008
    """A mask is as far from the truth as two sides of a right angle: to the reference, and from there on."""
    return math.hypot(disagreement, weights.floor + weights.instability * instability + weights.doubt * doubt)


def expected_dice(evidence: Evidence) -> float:
    error = expected_error(evidence.disagreement, evidence.instability, evidence.doubt)
    return max(1 - error, 0.001)  # The tables show 0 only for what is no frontal chest.
