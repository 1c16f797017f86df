"""The index's SQLite file. It keeps no WAL, since runs lie on network shares."""

import sqlite3
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from medtta.errors import MedttaError
from medtta.io.atomic import give_to_folders_owner, make_folder

BUSY_SECONDS = 120
CACHE_KB = 16_000
SCHEMA = """
CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT);
CREATE TABLE scanners (key TEXT PRIMARY KEY, scanner TEXT);
CREATE TABLE results (
    file TEXT, is_removed INTEGER, key TEXT, version TEXT, checksum TEXT, scanner TEXT, sop_uid TEXT, has_mask INTEGER,
    needs_redoing INTEGER, picture TEXT, time REAL, acquired REAL, rule TEXT, record TEXT,
    PRIMARY KEY (file, is_removed));
CREATE INDEX results_by_picture ON results (picture);
CREATE INDEX results_by_key ON results (key);
CREATE INDEX results_by_uid ON results (sop_uid);
CREATE TABLE decisions (number INTEGER PRIMARY KEY, picture TEXT, file TEXT, decision TEXT);
CREATE INDEX decisions_by_picture ON decisions (picture);
CREATE INDEX decisions_by_file ON decisions (file);
CREATE TRIGGER never_changed BEFORE UPDATE ON decisions BEGIN SELECT RAISE(ABORT, 'decisions are only added'); END;
CREATE TRIGGER never_deleted BEFORE DELETE ON decisions BEGIN SELECT RAISE(ABORT, 'decisions are only added'); END;

-- What follows from those: each file's row, and its copies in the visible folders. Stale files await `sync_views`.
CREATE TABLE rows (
    file TEXT PRIMARY KEY, place REAL, rank REAL, status TEXT, is_flagged INTEGER, scanner TEXT, confidence REAL,
    card TEXT, line TEXT, row TEXT, measurements TEXT);
CREATE INDEX rows_in_order ON rows (place, file);
CREATE INDEX rows_by_status ON rows (is_flagged, status);
CREATE TABLE views (name TEXT PRIMARY KEY, file TEXT, picture TEXT, content TEXT, stamp TEXT) WITHOUT ROWID;
CREATE INDEX views_by_file ON views (file);
CREATE TABLE stale (file TEXT PRIMARY KEY, has_result INTEGER);
CREATE INDEX stale_in_order ON stale (has_result);
CREATE TABLE headers (file TEXT PRIMARY KEY, stamp TEXT, own TEXT, common TEXT);

-- The service's
CREATE TABLE inbox (
    number INTEGER PRIMARY KEY AUTOINCREMENT, file TEXT UNIQUE, received REAL, stage TEXT, problem TEXT, instance TEXT,
    due REAL DEFAULT 0, failures INTEGER DEFAULT 0);
CREATE INDEX inbox_by_stage ON inbox (stage, received);
CREATE INDEX inbox_by_instance ON inbox (instance);
CREATE TABLE watched (file TEXT PRIMARY KEY, version TEXT);
CREATE TABLE outbox (
    number INTEGER PRIMARY KEY AUTOINCREMENT, file TEXT UNIQUE, is_again INTEGER DEFAULT 0, failures INTEGER DEFAULT 0,
    due REAL DEFAULT 0, offered INTEGER DEFAULT (strftime('%s')), given_up TEXT DEFAULT '');
CREATE TABLE sent (
    time TEXT, file TEXT, seg_uid TEXT, label TEXT, destination TEXT, output TEXT, correction TEXT, content TEXT,
    withdrawn TEXT, why TEXT, rejection_note TEXT, is_cleared INTEGER);
CREATE INDEX sent_by_file ON sent (file);
CREATE INDEX sent_withdrawn ON sent (file) WHERE withdrawn != '' AND NOT is_cleared;
"""


class Database:
    """For any number of threads. Without a `path` it lies in memory."""

    def __init__(self, path: Path | None) -> None:
        self.path, self._lock = path, threading.RLock()
        if path and not path.exists():
            make_folder(path.parent)
            path.touch()
            give_to_folders_owner(path)
        with self._using():
            self._connection = sqlite3.connect(
                path or ":memory:", timeout=BUSY_SECONDS, autocommit=True, check_same_thread=False
            )
            self.query(f"PRAGMA cache_size = -{CACHE_KB}")
            if not self.query("SELECT 1 FROM sqlite_master"):
                self._connection.executescript(f"BEGIN; {SCHEMA} COMMIT;")

    def close(self) -> None:
        self._connection.close()

    def query(self, statement: str, *values: Any) -> list[Any]:
        """Outside a transaction, a change is on disk when it returns."""
        with self._using():
            return self._connection.execute(statement, _bound(values)).fetchall()

    def column(self, statement: str, *values: Any) -> list[Any]:
        return [as_text(value) for (value,) in self.query(statement, *values)]

    def first(self, statement: str, *values: Any) -> Any:
        return next(iter(self.column(statement, *values)), None)

    def for_each(self, statement: str, rows: Iterable[Sequence[Any]]) -> None:
        with self.transaction():
            self._connection.executemany(statement, map(_bound, rows))

    def stream(self, statement: str, *values: Any) -> Iterator[Any]:
        """For more rows than should be held at once. Nobody can write until the last is read."""
        with self._using():
            yield from self._connection.execute(statement, _bound(values))

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """One inside another is part of it."""
        with self._using():
            if self._connection.in_transaction:
                yield
                return
            self._connection.execute("BEGIN IMMEDIATE")
            try:
                yield
                self._connection.execute("COMMIT")
            finally:
                if self._connection.in_transaction:
                    self._connection.execute("ROLLBACK")

    @contextmanager
    def _using(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except sqlite3.OperationalError as error:  # Such as a full disk, to be handled as any other write's
            raise OSError(0, str(error), str(self.path)) from error
        except sqlite3.DatabaseError as error:
            raise MedttaError(f"the index {self.path} is damaged ({error}); restore it from a backup") from error


def as_text(value: Any) -> Any:
    """The reverse of `_bound`."""
    return value.decode(errors="surrogatepass") if isinstance(value, bytes) else value


def _bound(values: Sequence[Any]) -> list[Any]:
    """SQLite's text is UTF-8, so a file's name that isn't goes in as bytes."""
    return [it.encode(errors="surrogatepass") if isinstance(it, str) and not _is_utf_8(it) else it for it in values]


def _is_utf_8(text: str) -> bool:
    return text.isascii() or not any("\ud800" <= letter <= "\udfff" for letter in text)
