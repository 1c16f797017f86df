"""HD95, bootstrap intervals and the risk-coverage curve."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from scipy.spatial import KDTree
from scipy.special import betaincinv

RESAMPLES = 2000
BATCH = 2_000_000
"""The most values that are resampled at once."""


def outline(mask: np.ndarray, ignored: np.ndarray | None = None) -> np.ndarray:
    """Row and column of each pixel on the mask's edge."""
    marked = np.zeros(mask.shape, bool)  # Worked on in place, since copies would take most of the time.
    inner = np.logical_and(mask[:-2, 1:-1], mask[2:, 1:-1], out=marked[1:-1, 1:-1])
    inner &= mask[1:-1, :-2]
    inner &= mask[1:-1, 2:]
    edge = np.flatnonzero(np.greater(mask, marked, out=marked))
    edge = edge if ignored is None else edge[~ignored.ravel()[edge]]
    return np.column_stack(np.unravel_index(edge, mask.shape))


def hd95(first: np.ndarray, second: np.ndarray) -> float | None:
    """The larger of the two directed 95th-percentile distances between outlines. None if either is empty.

    MONAI's takes five times as long.
    """
    if not (len(first) and len(second)):
        return None
    tree = partial(KDTree, leafsize=32, balanced_tree=False, compact_nodes=False)  # Twice as fast on outlines
    return max(float(np.percentile(tree(to).query(of)[0], 95)) for of, to in ((first, second), (second, first)))


def interval(values: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """A 95% bootstrap interval of a weighted mean.

    Dice has a long lower tail, which a small sample often misses. So each resample is scaled by its own spread
    (the bootstrap-t), and the interval never gets narrower than the plain one.
    """
    if len(values) < 2:
        return float(values[0]), float(values[0])
    rng, batch = np.random.default_rng(0), max(BATCH // len(values), 1)
    picks = (rng.integers(len(values), size=(min(batch, RESAMPLES), len(values))) for _ in range(0, RESAMPLES, batch))
    means, errors = np.concatenate([_mean_and_error(values[it], weights[it]) for it in picks], 1)
    mean, error = _mean_and_error(values, weights)
    scaled = mean - error * np.quantile((means - mean) / np.maximum(errors, 1e-12), [0.975, 0.025])
    plain = np.quantile(means, [0.025, 0.975])
    return float(max(min(scaled[0], plain[0]), values.min())), float(min(max(scaled[1], plain[1]), values.max()))


def _mean_and_error(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    shares = weights / weights.sum(-1, keepdims=True)
    mean = (shares * values).sum(-1)
    return np.stack([mean, np.sqrt(((shares * (values - mean[..., None])) ** 2).sum(-1))])


def share_interval(is_so: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """Clopper and Pearson's 95% interval, at the count that equal weights would need to be as precise."""
    count = weights.sum() ** 2 / (weights**2).sum()
    found = count * np.average(is_so, weights=weights)
    low, high = betaincinv(found, count - found + 1, 0.025), betaincinv(found + 1, count - found, 0.975)
    return float(low) if is_so.any() else 0.0, 1.0 if is_so.all() else float(high)


def paired_interval(groups: Sequence[np.ndarray]) -> tuple[float, float]:
    """A 95% interval of the mean of the groups' means. Each is (seeds, radiographs), and both are resampled."""
    rng = np.random.default_rng(0)

    def shares(count: int) -> np.ndarray:
        return rng.multinomial(count, np.full(count, 1 / count), RESAMPLES // 10).astype(np.float32) / count

    means = []
    for _ in range(10):
        seeds = shares(len(groups[0]))
        means.append(np.mean([((seeds @ it) * shares(it.shape[1])).sum(1) for it in groups], 0))
    low, high = np.quantile(means, [0.025, 0.975])
    return float(low), float(high)


def risk_curve(scores: np.ndarray, confidence: np.ndarray) -> np.ndarray:
    """Mean of 1 - Dice among the k most confident masks, for each k. Masks of equal confidence share their risk."""
    _, rank, ties = np.unique(-confidence, return_inverse=True, return_counts=True)
    risks = np.repeat(np.bincount(rank, 1 - scores) / ties, ties)
    return np.cumsum(risks) / np.arange(1, len(risks) + 1)


def normalised_aurc(scores: np.ndarray, confidence: np.ndarray) -> float | None:
    """0 for a confidence that ranks at random, 1 for one that ranks as Dice does. None if all masks score alike."""
    chance, best = np.mean(1 - scores), risk_curve(scores, scores).mean()
    return float((chance - risk_curve(scores, confidence).mean()) / (chance - best)) if chance - best > 1e-12 else None
