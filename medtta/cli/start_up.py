"""Shortcuts while PyTorch and MONAI load, which only the owner of a process may take."""

import gc
import sys

from medtta.progress import Progress

UNUSED = ("ignite", "matplotlib", "scipy.signal")
"""MONAI imports these wherever it finds them, which doubles its own time."""


def skip_unused_imports() -> None:
    """MONAI then takes them for absent. So would a trusted model's code, which must not follow this."""
    for name in UNUSED:
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]


def stop_collecting_what_is_loaded() -> None:
    """pynetdicom runs a full collection every few seconds. Over all of PyTorch, each would hold up every thread."""
    gc.collect()
    gc.freeze()


def collect_rarely_until(progress: Progress) -> Progress:
    """The imports make a million objects and no garbage. Later garbage must go promptly, or it pins large arrays."""
    usual = gc.get_threshold()
    gc.set_threshold(100_000)

    def reporting(count: int, total: int) -> object:
        gc.set_threshold(*usual)
        return progress(count, total)

    return reporting
