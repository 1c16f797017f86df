"""What the service has received and sent, in SQLite, so that a restart loses nothing and lookups stay quick."""

import json
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from medtta.errors import MedttaError

_SCHEMA = """
CREATE TABLE IF NOT EXISTS films (
    number INTEGER PRIMARY KEY AUTOINCREMENT, file TEXT UNIQUE, received REAL, stage TEXT, problem TEXT, instance TEXT);
CREATE INDEX IF NOT EXISTS films_by_stage ON films (stage, received);
CREATE INDEX IF NOT EXISTS films_by_instance ON films (instance);
CREATE TABLE IF NOT EXISTS scanners (key TEXT PRIMARY KEY, name TEXT, tags TEXT);
CREATE TABLE IF NOT EXISTS watched (file TEXT PRIMARY KEY, version TEXT);
CREATE TABLE IF NOT EXISTS outbox (file TEXT PRIMARY KEY, due REAL, failures INTEGER);
CREATE TABLE IF NOT EXISTS sent (uid TEXT PRIMARY KEY, file TEXT);
CREATE INDEX IF NOT EXISTS sent_by_file ON sent (file);
"""


@dataclass(frozen=True)
class Film:
    number: int
    """What logs know it by, since a file's name may be a patient's."""
    file: str
    problem: str
    """Why it couldn't even be copied."""


class Queues:
    """A film's stage goes from arriving through waiting and done to deleted. Each call is on disk when it returns."""

    def __init__(self, run: Path) -> None:
        (run / "work").mkdir(exist_ok=True)
        self._lock = threading.Lock()
        self._database = sqlite3.connect(run / "work" / "service.sqlite", check_same_thread=False)
        try:
            self._database.executescript(_SCHEMA)
        except sqlite3.Error as error:
            raise MedttaError(f"{run / 'work' / 'service.sqlite'} can't be used: {error}") from None

    def close(self) -> None:
        self._database.close()

    # Films

    def stage_of(self, file: str) -> str:
        return self._one("SELECT stage FROM films WHERE file = ?", file) or ""

    def announce(self, file: str, problem: str = "") -> None:
        """Before the file is written, so that none can lie in the run unknown."""
        self._all("INSERT OR IGNORE INTO films VALUES (NULL, ?, ?, 'arriving', ?, NULL)", file, time.time(), problem)

    def advance(self, file: str, was: str, stage: str) -> None:
        self._all("UPDATE films SET stage = ? WHERE file = ? AND stage = ?", stage, file, was)

    def films(self, stage: str, received_before: float = float("inf"), most: int = -1) -> list[Film]:
        query = "SELECT number, file, problem FROM films WHERE stage = ? AND received < ? ORDER BY received LIMIT ?"
        return [Film(*row) for row in self._all(query, stage, received_before, most)]

    def first_of(self, instance: str, file: str) -> str:
        """The first file of this instance, which may be this one."""
        self._all("UPDATE films SET instance = ? WHERE file = ?", instance, file)
        return self._one("SELECT file FROM films WHERE instance = ? ORDER BY number", instance)

    def finish(self, file: str, send: bool) -> None:
        with self._transaction() as database:
            database.execute("UPDATE films SET stage = 'done' WHERE file = ?", [file])
            database.executemany("INSERT OR IGNORE INTO outbox VALUES (?, 0, 0)", [[file]] * send)

    # Scanners and watched files

    def scanner(self, name: str, tags: dict[str, str]) -> str:
        """Its name as it was first spelt."""
        self._all("INSERT OR IGNORE INTO scanners VALUES (?, ?, ?)", name.casefold(), name, json.dumps(tags))
        return self._one("SELECT name FROM scanners WHERE key = ?", name.casefold())

    def scanners(self) -> dict[str, dict[str, str]]:
        return {name: json.loads(tags) for name, tags in self._all("SELECT name, tags FROM scanners")}

    def version_taken(self, file: str) -> str | None:
        return self._one("SELECT version FROM watched WHERE file = ?", file)

    def note_taken(self, file: str, version: str) -> None:
        self._all("INSERT OR REPLACE INTO watched VALUES (?, ?)", file, version)

    # Results to send

    def offer(self, files: list[str]) -> None:
        with self._transaction() as database:
            database.executemany("INSERT OR REPLACE INTO outbox VALUES (?, 0, 0)", [[file] for file in files])

    def due(self, most: int) -> list[tuple[str, int]]:
        """Each file, with how often the PACS has refused it."""
        return self._all("SELECT file, failures FROM outbox WHERE due < ? ORDER BY rowid LIMIT ?", time.time(), most)

    def postpone(self, file: str, seconds: float) -> None:
        self._all("UPDATE outbox SET due = ?, failures = failures + 1 WHERE file = ?", time.time() + seconds, file)

    def settle(self, file: str, sent_uid: str = "") -> None:
        with self._transaction() as database:
            database.execute("DELETE FROM outbox WHERE file = ?", [file])
            database.executemany("INSERT OR IGNORE INTO sent VALUES (?, ?)", [[sent_uid, file]] * bool(sent_uid))

    def sent(self, file: str) -> list[str]:
        return [uid for (uid,) in self._all("SELECT uid FROM sent WHERE file = ?", file)]

    def _one(self, query: str, *values: Any) -> Any:
        return next((row[0] for row in self._all(query, *values)), None)

    def _all(self, query: str, *values: Any) -> list[Any]:
        with self._transaction() as database:
            return database.execute(query, values).fetchall()

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock, self._database:
                yield self._database
        except sqlite3.OperationalError as error:  # A full disk, to be handled as any other write's
            raise OSError(0, str(error)) from error
