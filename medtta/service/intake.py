"""received/: each radiograph is on disk and in the queue before anyone is told so. Anything else only gets a row."""

import errno
import hashlib
import io
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import PurePosixPath

from medtta.errors import NotRadiograph
from medtta.io.atomic import make_folder, remove_partial_files, write_atomically
from medtta.io.dicom_header import read_dicom
from medtta.io.inventory import Entry, entry_of_dataset
from medtta.io.sources import checksum
from medtta.io.text import output_stem
from medtta.pipeline.recording import TaskOutput, recording
from medtta.pipeline.worker import problem_record
from medtta.service.queues import DAY, Inbox
from medtta.store.index import Index
from medtta.store.layout import RECEIVED
from medtta.store.own_files import Ledger

RESERVE = 200 * 2**20
"""Bytes of the disk that are left for the results of what has been taken in."""


class Intake:
    def __init__(self, index: Index) -> None:
        self.index, self.inbox, self.folder = index, Inbox(index), index.run / RECEIVED
        self.has_news, self.has_results = threading.Event(), threading.Event()
        make_folder(self.folder, 0o700)
        for film in self.inbox.films("arriving"):  # A kill left these unacknowledged.
            remove_partial_files((self.folder / film.file).parent)
            if (self.folder / film.file).exists():
                self.inbox.advance(film.file, "arriving", "waiting")

    def take_instance(self, content: bytes) -> bool:
        """Named by a hash, so that nothing from the network chooses a path. False for a repeat."""
        digest, entry = hashlib.sha256(content).hexdigest(), Entry("")
        with suppress(Exception):  # A damaged one gets its row as any other file does.
            entry = entry_of_dataset(read_dicom(io.BytesIO(content), pixels=False), ())
        return self._take(replace(entry, file=f"pacs/{digest[:2]}/{digest[:32]}.dcm"), content)

    def take_file(self, entry: Entry, content: bytes, problem: str = "") -> bool:
        """Under its own name, unless another file had that before."""
        path = PurePosixPath(output_stem(entry.file))
        if self.inbox.stage_of(str(path)) not in ("", "arriving") and not self._holds(str(path), content):
            path = path.with_name(f"{hashlib.sha256(content).hexdigest()[:8]}-{path.name}")
        return self._take(replace(entry, file=str(path)), content, problem)

    @contextmanager
    def recording(self, file: str, done: list[TaskOutput]) -> Iterator[None]:
        """As one with what the caller does to the queues. A file's first row goes into results.csv at once."""
        with self.index.lock:
            is_new = self.index.first("SELECT 1 FROM rows WHERE file = ?", file) is None
            with recording(self.index, done):
                yield
            self.has_results.set()
            if is_new:
                with suppress(OSError):  # The next publishing writes the whole table.
                    Ledger(self.index.run).append(
                        "results.csv", self.index.first("SELECT line FROM rows WHERE file = ?", file)
                    )

    def delete_old(self, days: float) -> int:
        with self.index.lock:
            old = self.inbox.films("done", older_than=days * DAY)
            for film in old:
                (self.folder / film.file).unlink(missing_ok=True)
            self.index.for_each("UPDATE inbox SET stage = 'deleted' WHERE number = ?", [[it.number] for it in old])
        return len(old)

    def _holds(self, file: str, content: bytes) -> bool:
        if (self.folder / file).is_file():
            return (self.folder / file).read_bytes() == content
        return bool((record := self.index.record(file)) and record.checksum == checksum(content))

    def _take(self, entry: Entry, content: bytes, problem: str = "") -> bool:
        if isinstance(entry.problem, NotRadiograph):
            with self.recording(entry.file, [TaskOutput(problem_record(entry, entry.problem))]):
                self.inbox.announce(entry.file, stage="deleted")
            return True
        with self.index.lock:
            if self._is_repeat(entry.file):
                return False
            if shutil.disk_usage(self.folder).free < len(content) + RESERVE:
                raise OSError(errno.ENOSPC, "the disk is nearly full")
            self.inbox.announce(entry.file, problem)
        write_atomically(self.folder / entry.file, content, durable=True, private=True)
        self.inbox.advance(entry.file, "arriving", "waiting")
        self.has_news.set()
        return True

    def _is_repeat(self, file: str) -> bool:
        """One that has been deleted, has failed, or was moved to another patient and now back, is taken anew."""
        stage, record = self.inbox.stage_of(file), self.index.record(file)
        is_open = record and (record.result.status == "failed" or record.result.reason_code == "moved")
        return stage == "waiting" or (stage == "done" and not is_open)
