"""The index's inbox and outbox. Each call is on disk when it returns."""

import time
from dataclasses import dataclass

from medtta.store.index import Index


@dataclass(frozen=True)
class Film:
    number: int
    """What logs know it by, since a file's name may be a patient's."""
    file: str
    problem: str
    """Why it couldn't even be copied."""


@dataclass(frozen=True)
class Offer:
    """A file whose SEG may be news to the PACS."""

    number: int
    file: str
    refusals: int


@dataclass(frozen=True)
class Inbox:
    """A film's stage goes from arriving through waiting and done to deleted."""

    index: Index

    def stage_of(self, file: str) -> str:
        return self.index.first("SELECT stage FROM inbox WHERE file = ?", file) or ""

    def announce(self, file: str, problem: str = "") -> None:
        """Before the file is written, so that none can lie in the run unknown."""
        self.index.query(
            "INSERT OR IGNORE INTO inbox VALUES (NULL, ?, ?, 'arriving', ?, NULL)", file, time.time(), problem
        )

    def advance(self, file: str, was: str, stage: str) -> None:
        self.index.query("UPDATE inbox SET stage = ? WHERE file = ? AND stage = ?", stage, file, was)

    def films(self, stage: str, received_before: float = float("inf"), most: int = -1) -> list[Film]:
        query = "SELECT number, file, problem FROM inbox WHERE stage = ? AND received < ? ORDER BY received LIMIT ?"
        return [Film(*row) for row in self.index.query(query, stage, received_before, most)]

    def first_of(self, instance: str, file: str) -> str:
        """The first file of this instance, which may be this one."""
        self.index.query("UPDATE inbox SET instance = ? WHERE file = ?", instance, file)
        return self.index.first("SELECT file FROM inbox WHERE instance = ? ORDER BY number", instance)

    def version_taken(self, file: str) -> str | None:
        """Of a watched file."""
        return self.index.first("SELECT version FROM watched WHERE file = ?", file)

    def note_taken(self, file: str, version: str) -> None:
        self.index.query("REPLACE INTO watched VALUES (?, ?)", file, version)


@dataclass(frozen=True)
class Outbox:
    """Each decision also offers its files."""

    index: Index

    def offer(self, file: str) -> None:
        self.index.query("REPLACE INTO outbox (file) VALUES (?)", file)

    def due(self, most: int) -> list[Offer]:
        query = "SELECT number, file, failures FROM outbox WHERE due < ? ORDER BY number LIMIT ?"
        return [Offer(*row) for row in self.index.query(query, time.time(), most)]

    def postpone(self, offer: Offer, seconds: float) -> None:
        statement = "UPDATE outbox SET due = ?, failures = failures + 1 WHERE number = ?"
        self.index.query(statement, time.time() + seconds, offer.number)

    def settle(self, offer: Offer, sent: tuple[str, ...] = ()) -> None:
        """`sent` is its row of sent.csv, if it was. A later offer of the same file stays."""
        with self.index.transaction():
            self.index.query("DELETE FROM outbox WHERE number = ?", offer.number)
            self.index.for_each("INSERT INTO sent VALUES (?, ?, ?, ?, ?)", [sent] * bool(sent))

    def sent(self, file: str) -> list[str]:
        return self.index.column("SELECT seg_uid FROM sent WHERE file = ? ORDER BY rowid", file)
