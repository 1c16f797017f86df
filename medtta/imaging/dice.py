"""The Dice coefficient, of arrays or tensors."""

from typing import Any

import numpy as np


def dice(first: Any, second: Any, smoothing: float = 1e-9) -> Any:
    """Over the last two axes, of masks or probabilities. Two empty masks agree, and score 1."""
    return (2 * _area(first * second) + smoothing) / (_area(first) + _area(second) + smoothing)


def _area(masks: Any) -> Any:
    is_one_mask = isinstance(masks, np.ndarray) and masks.dtype == bool and masks.ndim == 2
    return np.count_nonzero(masks) if is_one_mask else masks.sum((-2, -1))  # Counting is ten times as fast.
