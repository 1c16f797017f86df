"""The statistics of a promise about accepted masks: Learn-then-Test (arXiv:2110.01052), with a fallback procedure."""

import math

import numpy as np
from scipy.special import bdtr, bdtri

from medtta.settings import MIN_CONFIDENCE

SHARES = {0.95: 0.05, 0.94: 0.05, 0.92: 0.1, MIN_CONFIDENCE: 0.8, 0.88: 0, 0.85: 0, 0.8: 0, 0.6: 0}
"""The thresholds, in the order that they are tested, each with its share of the chance to be wrong.

A threshold that passes hands all that it had on to the next (Wiens, 2003). So the risk need not be monotone.
"""


def choose_threshold(
    confidences: np.ndarray, failed: np.ndarray, rate: float, confidence: float, lowest: float = 0, times: float = 1
) -> float | None:
    """The lowest that passes an exact binomial test. `times` asks that of a larger sample with the same results."""
    chosen, level = None, 0.0
    for threshold, share in SHARES.items():
        accepted, level = confidences >= threshold, level + share * (1 - confidence)
        failures, count = math.ceil(times * failed[accepted].sum()), int(times * accepted.sum())
        if threshold >= lowest and count > failures and level and bdtr(failures, count, rate) <= level:
            chosen = threshold
        else:
            level = 0
    return chosen


def lowest_rate(failures: int, accepted: int, confidence: float, threshold: float = MIN_CONFIDENCE) -> float:
    """That can be promised at a threshold on its own share, rounded up to a tenth of a percent."""
    if accepted <= failures:
        return 1.0
    return math.ceil(1000 * bdtri(failures, accepted, SHARES[threshold] * (1 - confidence))) / 1000


def labels_needed(rate: float, confidence: float) -> int:
    """The fewest accepted masks that can prove the promise, if none of them fails."""
    return math.ceil(math.log(SHARES[MIN_CONFIDENCE] * (1 - confidence)) / math.log1p(-rate))


def why_not(confidences: np.ndarray, failed: np.ndarray, rate: float, confidence: float, lowest: float) -> str:
    """With what can be promised instead."""
    promise = f"at most {rate:.1%} failures with {confidence:.0%} confidence"
    if not len(failed):
        return f"none of the labels can be used to promise {promise}; `medtta sample` picks films that can"
    fewest, larger = labels_needed(rate, confidence), np.geomspace(1.02, 1000, 350)
    if times := next(
        (it for it in larger if choose_threshold(confidences, failed, rate, confidence, lowest, it)), None
    ):
        why = (
            f"{len(failed)} labelled patients are too few to promise {promise}: it takes at least {fewest}, "
            f"and about {math.ceil(times * len(failed))} with results like these"
        )
    else:
        why = (
            f"no threshold can promise {promise}: {failed.sum()} of {len(failed)} labelled masks fail, or too few have "
            f"any confidence. Such a promise takes at least {fewest} good, accepted masks"
        )
    counts = {it: (int(failed[confidences >= it].sum()), int((confidences >= it).sum())) for it in SHARES if SHARES[it]}
    best = min(lowest_rate(*counted, confidence, threshold) for threshold, counted in counts.items())
    return why + f". These labels can promise at most {best:.1%}: for that, add --rate {best:g}" * (best < 1)
