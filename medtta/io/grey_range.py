"""A picture's own grey range, which a few stray pixels must not set."""

import math

import numpy as np

STRAY_SHARE = 0.001
FENCE = 0.5
"""A stray pixel lies further than this share of the bulk's range outside it."""
SAMPLED_PIXELS = 25_000


def sampled(values: np.ndarray) -> np.ndarray:
    """Enough of a picture's pixels to tell their distribution."""
    step = max(math.isqrt(values.size // SAMPLED_PIXELS), 1)
    return values[::step, ::step].ravel() if values.ndim == 2 else values[:: step * step]


def own_range(values: np.ndarray) -> tuple[float, float]:
    """The lowest and highest value, leaving out dead and hot pixels."""
    low, high, sample = float(values.min()), float(values.max()), sampled(values)
    bottom, top = np.quantile(sample.astype(np.float64), [STRAY_SHARE, 1 - STRAY_SHARE])
    if not (margin := FENCE * (top - bottom)):
        return low, high
    near = sample[(sample >= bottom - margin) & (sample <= top + margin)]
    return low if low >= bottom - margin else float(near.min()), high if high <= top + margin else float(near.max())
