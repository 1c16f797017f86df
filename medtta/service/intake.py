"""received/: each radiograph is on disk, and in the queue, before anyone is told so."""

import errno
import hashlib
import shutil
import threading
import time
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from medtta.io.atomic import make_folder, remove_partial_files, write_atomically
from medtta.io.text import output_stem
from medtta.service.queues import Inbox
from medtta.store.layout import RECEIVED

RESERVE = 200 * 2**20
"""Bytes of the disk that are left for the results of what has been taken in."""


class Intake:
    def __init__(self, run: Path, inbox: Inbox) -> None:
        self.folder, self.inbox, self.has_news = run / RECEIVED, inbox, threading.Event()
        make_folder(self.folder, 0o700)
        for film in inbox.films("arriving"):  # A kill left these unacknowledged.
            remove_partial_files((self.folder / film.file).parent)
            if (self.folder / film.file).exists():
                inbox.advance(film.file, "arriving", "waiting")

    def take_instance(self, content: bytes) -> bool:
        """Named by a hash, so that nothing from the network chooses a path. False for a repeat."""
        digest = hashlib.sha256(content).hexdigest()
        return self._take(f"pacs/{digest[:2]}/{digest[:32]}.dcm", content)

    def take_file(self, name: str, content: bytes, problem: str = "") -> bool:
        """Under its own name, unless another file had that before."""
        path, is_ours = PurePosixPath(output_stem(name)), False
        if self.inbox.stage_of(str(path)) not in ("", "arriving"):
            is_ours = (self.folder / path).is_file() and (self.folder / path).read_bytes() == content
            path = path.with_name(f"{hashlib.sha256(content).hexdigest()[:8]}-{path.name}")
        return not is_ours and self._take(str(path), content, problem)

    def older_than(self, days: float) -> list[str]:
        return [it.file for it in self.inbox.films("done", time.time() - days * 86_400)]

    def delete(self, files: Collection[str]) -> None:
        with self.inbox.index.transaction():
            for file in files:
                (self.folder / file).unlink(missing_ok=True)
                self.inbox.advance(file, "done", "deleted")

    def _take(self, name: str, content: bytes, problem: str = "") -> bool:
        if self.inbox.stage_of(name) not in ("", "arriving"):
            return False
        if shutil.disk_usage(self.folder).free < len(content) + RESERVE:
            raise OSError(errno.ENOSPC, "the disk is nearly full")
        self.inbox.announce(name, problem)
        write_atomically(self.folder / name, content, durable=True, private=True)
        self.inbox.advance(name, "arriving", "waiting")
        self.has_news.set()
        return True
