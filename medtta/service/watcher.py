"""`--watch`: copying files from a folder once they are complete. The folder is never changed."""

import logging
import threading
import time
from collections.abc import Iterable
from pathlib import Path

import watchfiles

from medtta.errors import MedttaError, NotRadiograph, Unreadable
from medtta.io.decoders import Decoders
from medtta.io.sources import read_source, size_and_time
from medtta.io.text import digest
from medtta.io.walk import walk, with_members
from medtta.service.intake import Intake

QUIET_SECONDS = 2
PATIENT_SECONDS = 60
"""A file that can't be decoded may be a stalled copy. It gets its row once it has stayed so for this long."""
_UNFINISHED = (".tmp", ".part", ".partial", ".filepart", ".crdownload", "~")

log = logging.getLogger("medtta.serve")


class Watcher:
    def __init__(self, folder: Path, intake: Intake, decoders: Decoders) -> None:
        self.folder, self.intake, self.decoders = folder, intake, decoders
        self.waiting: dict[str, tuple[str, float, bool]] = {}
        """For each file: its version, when to look again, and whether it has failed to decode."""

    def run(self, stop: threading.Event) -> None:
        events = watchfiles.watch(
            self.folder, watch_filter=None, stop_event=stop, rust_timeout=500, yield_on_timeout=True
        )
        for turn, changes in enumerate(events):
            for path in {Path(path) for _, path in changes} | ({self.folder} if turn == 0 else set()):
                self._notice(path)
            for name in [name for name, (_, due, _) in self.waiting.items() if due < time.monotonic()]:
                if not stop.is_set():
                    self._look_at(name)

    def _notice(self, path: Path) -> None:
        name = path.relative_to(self.folder).as_posix()
        if path.is_dir():
            found: Iterable = (((Path(name) / it).as_posix(), problem) for it, problem in walk(path))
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
        version, _, has_failed = self.waiting[name]
        try:
            content, problem = read_source(self.folder / name).getvalue(), ""
        except Exception as error:  # Also whatever a damaged archive raises.
            content, problem = b"", str(error) if isinstance(error, MedttaError) else "it can't be read"
        (decoded,) = self.decoders.read([(self.folder / name, 64, None)])
        if self._version(name) != version:
            return self._wait_for(name, self._version(name))
        if (isinstance(decoded, Unreadable) or not content) and not has_failed:
            self.waiting[name] = version, time.monotonic() + PATIENT_SECONDS, True
            return None
        try:
            self.intake.take_file(name, content, problem)
            self.intake.inbox.note_taken(digest(name), version)
            del self.waiting[name]
        except OSError as error:
            log.error("A watched file can't be taken in yet: %s", error.strerror)
            self.waiting[name] = version, time.monotonic() + PATIENT_SECONDS, has_failed
        return None

    def _version(self, name: str) -> str:
        """Empty for what is gone, or is no file."""
        try:
            return str(size_and_time(self.folder / name))
        except OSError, NotRadiograph, Unreadable:
            return ""
