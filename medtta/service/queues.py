"""The index's inbox and outbox. Each call is on disk when it returns. A restart makes everything in both due again."""

import time
from dataclasses import dataclass

from medtta.store.index import Index

DAY = 86_400


@dataclass(frozen=True)
class Film:
    number: int
    """What logs know it by, since a file's name may be a patient's."""
    file: str
    problem: str
    """Why it couldn't even be copied."""
    failures: int


@dataclass(frozen=True)
class Offer:
    """A file whose results may be news to the PACS."""

    number: int
    file: str
    is_again: bool
    """To be sent even if the PACS has had them."""
    failures: int


class Inbox:
    """A film's stage goes from arriving through waiting and done to deleted."""

    def __init__(self, index: Index) -> None:
        self.index, self._started = index, time.monotonic()
        wall, own = index.fact("_clock", [time.time()] * 2)
        self._base = own + min(max(time.time() - wall, 0), DAY)
        failed = "SELECT file FROM results WHERE needs_redoing AND NOT is_removed"
        index.query(f"UPDATE inbox SET stage = 'waiting' WHERE stage = 'done' AND file IN ({failed})")
        index.query("UPDATE inbox SET due = 0 WHERE stage = 'waiting'")
        self.save_clock()

    def now(self) -> float:
        """By a clock that can't jump. It counts the time that the service runs, and at most a day of each stop."""
        return self._base + time.monotonic() - self._started

    def save_clock(self) -> None:
        self.index.note(_clock=[time.time(), self.now()])

    def stage_of(self, file: str) -> str:
        return self.index.first("SELECT stage FROM inbox WHERE file = ?", file) or ""

    def announce(self, file: str, problem: str = "", stage: str = "arriving") -> None:
        """Before the file is written, so that none can lie in the run unknown."""
        statement = """
            INSERT INTO inbox (file, received, stage, problem) VALUES (?1, ?2, ?3, ?4)
            ON CONFLICT DO UPDATE SET received = ?2, stage = ?3, problem = ?4, due = 0, failures = 0"""
        self.index.query(statement, file, self.now(), stage, problem)

    def advance(self, file: str, was: str, stage: str) -> None:
        self.index.query("UPDATE inbox SET stage = ? WHERE file = ? AND stage = ?", stage, file, was)

    def postpone(self, film: Film, seconds: float) -> None:
        statement = "UPDATE inbox SET due = ?, failures = failures + 1 WHERE number = ?"
        self.index.query(statement, self.now() + seconds, film.number)

    def films(self, stage: str, older_than: float = 0, most: int = -1) -> list[Film]:
        """Those that are due, in the order of their arrival."""
        statement = """
            SELECT number, file, problem, failures FROM inbox WHERE stage = ? AND received <= ? AND due <= ?
            ORDER BY received LIMIT ?"""
        before = self.now() - older_than if older_than else float("inf")
        return [Film(*row) for row in self.index.query(statement, stage, before, self.now(), most)]

    def backlog(self) -> tuple[int, float]:
        """How many films wait for their first try, and for how many seconds the oldest has."""
        ((count, first),) = self.index.query(
            "SELECT count(*), min(received) FROM inbox WHERE stage = 'waiting' AND NOT failures"
        )
        return count, self.now() - first if count else 0

    def earlier_of(self, instance: str, file: str) -> str | None:
        """Another file of this instance that has a mask."""
        self.index.query("UPDATE inbox SET instance = ? WHERE file = ?", instance, file)
        statement = """
            SELECT file FROM inbox JOIN results USING (file)
            WHERE instance = ? AND file != ? AND has_mask AND NOT is_removed"""
        return self.index.first(statement, instance, file)

    def version_taken(self, file: str) -> str | None:
        """Of a watched file."""
        return self.index.first("SELECT version FROM watched WHERE file = ?", file)

    def note_taken(self, file: str, version: str) -> None:
        self.index.query("REPLACE INTO watched VALUES (?, ?)", file, version)


@dataclass(frozen=True)
class Outbox:
    """Each decision also offers its files."""

    index: Index

    def start_again(self) -> None:
        self.index.query("UPDATE outbox SET due = 0, failures = 0, given_up = ''")

    def offer(self, file: str, is_again: bool = False) -> None:
        self.index.query("REPLACE INTO outbox (file, is_again) VALUES (?, ?)", file, is_again)

    def due(self, most: int) -> list[Offer]:
        """Those that have failed least go first, so that none holds up the others."""
        statement = """
            SELECT number, file, is_again, failures FROM outbox WHERE due <= ? AND given_up = ''
            ORDER BY failures, number LIMIT ?"""
        return [Offer(*row) for row in self.index.query(statement, time.monotonic(), most)]

    def postpone(self, offer: Offer, seconds: float) -> None:
        statement = "UPDATE outbox SET due = ?, failures = failures + 1 WHERE number = ?"
        self.index.query(statement, time.monotonic() + seconds, offer.number)

    def give_up(self, offer: Offer, why: str) -> None:
        self.index.query("UPDATE outbox SET given_up = ? WHERE number = ?", why, offer.number)

    def settle(self, offer: Offer) -> None:
        """A later offer of the same file stays."""
        self.index.query("DELETE FROM outbox WHERE number = ?", offer.number)

    def backlog(self) -> tuple[int, float, int]:
        """How many offers wait, for how many seconds the oldest has, and how many more were given up."""
        ((count, first),) = self.index.query("SELECT count(*), min(offered) FROM outbox WHERE given_up = ''")
        given_up = self.index.first("SELECT count(*) FROM outbox WHERE given_up != ''")
        return count, max(time.time() - first, 0) if count else 0, given_up
