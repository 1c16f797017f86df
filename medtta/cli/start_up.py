"""Importing PyTorch and MONAI makes a million objects and no garbage, so collecting meanwhile only costs time."""

import gc
from collections.abc import Callable

Progress = Callable[[int, int], object]


def collect_rarely_until(progress: Progress) -> Progress:
    """Until the run first reports. From then on garbage must go promptly, or it pins full-size arrays' memory."""
    usual = gc.get_threshold()
    gc.set_threshold(100_000)

    def reporting(count: int, total: int) -> object:
        gc.set_threshold(*usual)
        return progress(count, total)

    return reporting
