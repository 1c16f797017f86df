"""How a long job reports."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sized

Progress = Callable[[int, int], object]
"""Called with how many more radiographs or training steps are finished, and how many there are in all."""

TELL_SECONDS = 3
progress_log = logging.getLogger("medtta.progress")
"""Says at INFO how far a job has come, wherever `Progress` has nothing to count."""


def tell_of_loading() -> None:
    """Call it before PyTorch is imported, which takes seconds and has nothing to count."""
    progress_log.info("Loading the model")


class Tally:
    """Tells its count every few seconds, so that a short job says nothing."""

    def __init__(self, what: str) -> None:
        self.what, self._done, self._told = what, 0, time.monotonic()

    def advance(self, count: int = 1, total: int = 0) -> None:
        """Once it has reached `total`, it counts from zero again."""
        self._done += count
        if time.monotonic() - self._told >= TELL_SECONDS:
            self._told = time.monotonic()
            progress_log.info("%s %d%s", self.what, self._done, f" of {total}" * bool(total))
        if self._done == total:
            self._done = 0


def counted[T](what: str, items: Iterable[T], total: int = 0) -> Iterator[T]:
    tally, total = Tally(what), len(items) if isinstance(items, Sized) else total
    for item in items:
        tally.advance(1, total)
        yield item
