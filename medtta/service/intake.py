"""received/: each radiograph is on disk, and in the queue, before anyone is told so."""

import errno
import hashlib
import shutil
import threading
import time
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from medtta.io.atomic import write_atomically
from medtta.io.text import output_stem
from medtta.service.queues import Queues
from medtta.store.layout import RECEIVED

RESERVE = 200 * 2**20
"""Bytes of the disk that are left for the results of what has been taken in."""


class Intake:
    def __init__(self, run: Path, queues: Queues) -> None:
        self.folder, self.queues, self.has_news = run / RECEIVED, queues, threading.Event()
        self.folder.mkdir(mode=0o700, exist_ok=True)
        for film in queues.films("arriving"):  # A kill left these unacknowledged.
            if (self.folder / film.file).exists():
                queues.advance(film.file, "arriving", "waiting")

    def take_instance(self, content: bytes) -> bool:
        """Named by a hash, so that nothing from the network chooses a path. False for a repeat."""
        digest = hashlib.sha256(content).hexdigest()
        return self._take(f"pacs/{digest[:2]}/{digest[:32]}.dcm", content)

    def take_file(self, name: str, content: bytes, problem: str = "") -> bool:
        """Under its own name, unless another file had that before."""
        path, is_ours = PurePosixPath(output_stem(name)), False
        if self.queues.stage_of(str(path)) not in ("", "arriving"):
            is_ours = (self.folder / path).is_file() and (self.folder / path).read_bytes() == content
            path = path.with_name(f"{hashlib.sha256(content).hexdigest()[:8]}-{path.name}")
        return not is_ours and self._take(str(path), content, problem)

    def delete_old(self, days: float, needed: Collection[str]) -> int:
        old = [it for it in self.queues.films("done", time.time() - days * 86_400) if it.file not in needed]
        for film in old:
            (self.folder / film.file).unlink(missing_ok=True)
            self.queues.advance(film.file, "done", "deleted")
        return len(old)

    def _take(self, name: str, content: bytes, problem: str = "") -> bool:
        if self.queues.stage_of(name) not in ("", "arriving"):
            return False
        if shutil.disk_usage(self.folder).free < len(content) + RESERVE:
            raise OSError(errno.ENOSPC, "the disk is nearly full")
        self.queues.announce(name, problem)
        write_atomically(self.folder / name, content, durable=True)
        self.queues.advance(name, "arriving", "waiting")
        self.has_news.set()
        return True
