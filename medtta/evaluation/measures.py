"""HD95, bootstrap intervals and the risk-coverage curve."""

import numpy as np
from scipy.spatial import KDTree
from scipy.stats import bootstrap

RESAMPLES = 2000


def outline(mask: np.ndarray, ignored: np.ndarray | None = None) -> np.ndarray:
    """Row and column of each pixel on the mask's edge."""
    inner = np.zeros_like(mask)
    inner[1:-1, 1:-1] = mask[:-2, 1:-1] & mask[2:, 1:-1] & mask[1:-1, :-2] & mask[1:-1, 2:]
    edge = np.flatnonzero(mask & ~inner)
    edge = edge if ignored is None else edge[~ignored.ravel()[edge]]
    return np.column_stack(np.unravel_index(edge, mask.shape))


def hd95(first: np.ndarray, second: np.ndarray) -> float | None:
    """The larger of the two directed 95th-percentile distances between outlines. None if either is empty.

    MONAI's takes five times as long.
    """
    if not (len(first) and len(second)):
        return None
    directions = ((first, second), (second, first))
    return max(float(np.percentile(KDTree(to, balanced_tree=False).query(of)[0], 95)) for of, to in directions)


def interval(*groups: np.ndarray) -> tuple[float, float]:
    """A 95% percentile bootstrap interval of the mean of the groups' means."""
    groups = tuple(np.repeat(group, 2) if len(group) == 1 else group for group in groups)  # SciPy needs two.

    def mean_of_means(*samples: np.ndarray, axis: int) -> np.ndarray:
        return np.mean([sample.mean(axis) for sample in samples], axis=0)

    found = bootstrap(groups, mean_of_means, n_resamples=RESAMPLES, batch=100, method="percentile", rng=0)
    return float(found.confidence_interval.low), float(found.confidence_interval.high)


def risk_curve(scores: np.ndarray, confidence: np.ndarray) -> np.ndarray:
    """Mean of 1 - Dice among the k most confident masks, for each k. Masks of equal confidence share their risk."""
    _, rank, ties = np.unique(-confidence, return_inverse=True, return_counts=True)
    risks = np.repeat(np.bincount(rank, 1 - scores) / ties, ties)
    return np.cumsum(risks) / np.arange(1, len(risks) + 1)


def normalised_aurc(scores: np.ndarray, confidence: np.ndarray) -> float | None:
    """0 for a confidence that ranks at random, 1 for one that ranks as Dice does. None if all masks score alike."""
    chance, best = np.mean(1 - scores), risk_curve(scores, scores).mean()
    return float((chance - risk_curve(scores, confidence).mean()) / (chance - best)) if chance - best > 1e-12 else None
