"""Whether each part of the service is making progress."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class Heartbeat:
    """An idle part is well. One is *hung* in a step that doesn't end, and *blocked* if each step fails."""

    def __init__(self, stall_seconds: float) -> None:
        self.stall_seconds = stall_seconds
        self._busy: dict[tuple[str, int], float] = {}
        self._failing: dict[str, float] = {}

    @contextmanager
    def working(self, part: str) -> Iterator[None]:
        self._busy[key := (part, threading.get_ident())] = time.monotonic()
        try:
            yield
        except Exception:
            self._failing.setdefault(part, time.monotonic())
            raise
        else:
            self.rest(part)
        finally:
            del self._busy[key]

    def rest(self, part: str) -> None:
        """Nothing is holding it up any more."""
        self._failing.pop(part, None)

    @property
    def hung(self) -> set[str]:
        """A restart would help these."""
        return {part for (part, _), since in self._busy.copy().items() if self._is_long(since)}

    @property
    def blocked(self) -> set[str]:
        """As by a full disk, or a PACS that is away."""
        return {part for part, since in self._failing.copy().items() if self._is_long(since)}

    def _is_long(self, since: float) -> bool:
        return time.monotonic() - since > self.stall_seconds
