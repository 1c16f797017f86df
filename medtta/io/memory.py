"""The allocator's settings, for a process that medtta owns."""

import ctypes
import sys

M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD = -1, -2, -3  # From glibc's malloc.h


def keep_freed_memory(megabytes: int) -> None:
    """Otherwise glibc hands each large array back to the kernel, and page faults take a tenth of the time or more."""
    if sys.platform == "linux":
        for setting, size in ((M_MMAP_THRESHOLD, 32), (M_TOP_PAD, megabytes // 4), (M_TRIM_THRESHOLD, megabytes)):
            ctypes.CDLL(None).mallopt(setting, size * 2**20)
