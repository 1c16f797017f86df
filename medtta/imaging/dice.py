"""The Dice coefficient, of arrays or tensors."""

from typing import Any

import numpy as np


def dice(first: Any, second: Any, smoothing: float = 0.0) -> Any:
    """Over the last two axes, of masks or probabilities. Two empty masks agree, and score 1."""
    total = _area(first) + _area(second) + smoothing
    is_empty = total == 0
    return (2 * _area(first * second) + smoothing + is_empty) / (total + is_empty)


def _area(masks: Any) -> Any:
    is_one_mask = isinstance(masks, np.ndarray) and masks.dtype == bool and masks.ndim == 2
    return np.count_nonzero(masks) if is_one_mask else masks.sum((-2, -1))  # Counting is ten times as fast.
