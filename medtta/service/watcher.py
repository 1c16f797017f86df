"""`--watch`: copying files from a folder once they are complete. The folder is never changed."""

import logging
import threading
import time
from collections.abc import Iterable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import watchfiles

from medtta.errors import MedttaError, NotRadiograph, Unreadable
from medtta.io.decoders import in_child_process
from medtta.io.inventory import read_entry
from medtta.io.radiograph import read_radiograph
from medtta.io.shrink import Shrink
from medtta.io.sources import read_source, size_and_time
from medtta.io.text import digest
from medtta.io.walk import walk, with_members
from medtta.service.heartbeat import Heartbeat
from medtta.service.intake import Intake

QUIET_SECONDS = 2
PATIENT_SECONDS = 60
"""A file that can't be decoded may be a stalled copy. It gets its row once it has stayed so for this long."""
HOLLOW_SECONDS, HOLLOW_END = 30, bytes(1024)
"""One that ends in zeros may be a copy whose space was allocated first, and that decodes though it is half empty."""
RESCAN_SECONDS = 600
_UNFINISHED = (".tmp", ".part", ".partial", ".filepart", ".crdownload", "~")

log = logging.getLogger("medtta.serve")


class Watcher:
    def __init__(self, folder: Path, intake: Intake, heartbeat: Heartbeat) -> None:
        self.folder, self.intake, self.heartbeat = folder, intake, heartbeat
        self.waiting: dict[str, tuple[str, float, bool]] = {}
        """For each file: its version, when to look again, and whether it has already looked unfinished."""

    def run(self, stop: threading.Event) -> None:
        """Whatever ends the watching, it starts again, with a look at all that is there."""
        was_there = True
        while not stop.is_set():
            with suppress(OSError, RuntimeError, MedttaError):  # Their messages name files.
                with self.heartbeat.working("watching"):
                    next(self.folder.iterdir(), None)
                self._watch(stop)
            if was_there != (was_there := self.folder.is_dir()):
                log.warning("The watched folder is back" if was_there else "The watched folder is gone")
            stop.wait(0.5)

    def _watch(self, stop: threading.Event) -> None:
        """Until the folder is replaced; and now and then anyway, since a mount or a flood of files can silence it."""
        inode, end = self.folder.stat().st_ino, time.monotonic() + RESCAN_SECONDS
        options: dict[str, Any] = {"watch_filter": None, "rust_timeout": 500, "ignore_permission_denied": True}
        with closing(watchfiles.watch(self.folder, stop_event=stop, yield_on_timeout=True, **options)) as events:
            for turn, changes in enumerate(events):
                paths = {Path(path) for _, path in changes}
                if (watchfiles.Change.deleted, str(self.folder)) in changes or self.folder.stat().st_ino != inode:
                    return
                for path in {self.folder} if turn == 0 else paths:
                    self._notice(path)
                for name in [name for name, (_, due, _) in self.waiting.items() if due < time.monotonic()]:
                    if not stop.is_set():
                        with self.heartbeat.working("watching"):
                            self._look_at(name)
                if time.monotonic() > end:
                    return

    def _notice(self, path: Path) -> None:
        name = path.relative_to(self.folder).as_posix()
        if path.is_dir():
            found: Iterable = []
            with suppress(MedttaError):  # As lost+found, it may not be ours to read.
                found = [((Path(name) / it).as_posix(), problem) for it, problem in walk(path)]
        else:
            found = with_members(self.folder, name)
        for name, problem in found:
            is_hidden = any(part.startswith(".") for part in name.split("/"))
            if not (problem or is_hidden or name.lower().endswith(_UNFINISHED)):
                self._wait_for(name, self._version(name))

    def _wait_for(self, name: str, version: str) -> None:
        if not version or version == self.intake.inbox.version_taken(digest(name)):
            self.waiting.pop(name, None)
        elif version != self.waiting.get(name, [""])[0]:
            self.waiting[name] = version, time.monotonic() + QUIET_SECONDS, False

    def _look_at(self, name: str) -> None:
        version, _, has_waited = self.waiting[name]
        try:
            content, problem = read_source(self.folder / name).getvalue(), ""
        except Exception as error:  # Also whatever a damaged archive raises.
            content, problem = b"", str(error) if isinstance(error, MedttaError) else "it can't be read"
        entry = read_entry(self.folder, name, ())
        is_broken = not content or (not isinstance(entry.problem, NotRadiograph) and not _decodes(self.folder / name))
        if self._version(name) != version:
            return self._wait_for(name, self._version(name))
        if (is_broken or content.endswith(HOLLOW_END)) and not has_waited:
            self.waiting[name] = version, time.monotonic() + (PATIENT_SECONDS if is_broken else HOLLOW_SECONDS), True
            return None
        try:
            self.intake.take_file(entry, content, problem)
            self.intake.inbox.note_taken(digest(name), version)
            del self.waiting[name]
        except OSError as error:
            log.error("A watched file can't be taken in yet: %s", error.strerror)
            self.waiting[name] = version, time.monotonic() + PATIENT_SECONDS, has_waited
        return None

    def _version(self, name: str) -> str:
        """Empty for what is gone, or is no file."""
        try:
            return str(size_and_time(self.folder / name))
        except OSError, NotRadiograph, Unreadable:
            return ""


def _decodes(path: Path) -> bool:
    try:
        in_child_process(read_radiograph, path, Shrink(64))
    except MedttaError as problem:
        return not isinstance(problem, Unreadable)
    return True
