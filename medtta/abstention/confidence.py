"""The Dice to expect of a mask. benchmarks/fit_confidence.py fits the weights, and checks them on held-out sites."""

import math

from medtta.abstention.evidence import Evidence

WEIGHTS = {"constant": -0.4, "disagreement": 0.81, "doubt": 0.08, "contrast": -0.37, "imbalance": 1.42}
"""Of a linear model of log(1 - Dice)."""


def features(evidence: Evidence) -> dict[str, float]:
    return {
        "constant": 1.0,
        "disagreement": math.log((evidence.missed + evidence.extra) / 2 + 0.005),
        "doubt": math.log(evidence.doubt + 0.001),
        "contrast": max(evidence.contrast, 0),
        "imbalance": evidence.imbalance**2,
    }


def expected_dice(evidence: Evidence) -> float:
    loss = math.exp(sum(WEIGHTS[name] * value for name, value in features(evidence).items()))
    return max(1 - loss, 0.001)  # Zero is kept for pictures without lungs.
