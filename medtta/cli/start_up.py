"""Shortcuts that only the owner of a process may take."""

import ctypes
import gc
import sys

from medtta.pipeline.progress import Progress

UNUSED = ("ignite", "matplotlib", "scipy.signal")
"""MONAI imports these wherever it finds them, which doubles its own time."""
M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD = -1, -2, -3  # From glibc's malloc.h


def keep_freed_memory() -> None:
    """Otherwise glibc hands each large tensor back to the kernel, and page faults take a tenth of a run."""
    if sys.platform == "linux":
        for setting, megabytes in ((M_MMAP_THRESHOLD, 32), (M_TOP_PAD, 64), (M_TRIM_THRESHOLD, 256)):
            ctypes.CDLL(None).mallopt(setting, megabytes * 2**20)


def skip_unused_imports() -> None:
    """MONAI then takes them for absent. So would a trusted model's code, which must not follow this."""
    for name in UNUSED:
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]


def collect_rarely_until(progress: Progress) -> Progress:
    """The imports make a million objects and no garbage. Later garbage must go promptly, or it pins large arrays."""
    usual = gc.get_threshold()
    gc.set_threshold(100_000)

    def reporting(count: int, total: int) -> object:
        gc.set_threshold(*usual)
        return progress(count, total)

    return reporting
