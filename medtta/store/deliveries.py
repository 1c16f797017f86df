"""What the service has sent to a PACS, and which of that no longer stands."""

from collections.abc import Iterable
from dataclasses import astuple, dataclass
from typing import Any

from medtta.io.text import now
from medtta.store.approval import Approval
from medtta.store.index import Index

MOVED = "its radiograph was moved to another patient or study"


@dataclass(frozen=True)
class Delivery:
    time: str
    file: str
    seg_uid: str
    label: str
    to: str
    output: str
    correction: str
    """Which mask it holds. Nothing stands for the model's."""
    content: str
    """Its object, where that is known."""
    withdrawn: str = ""
    """When it ceased to stand."""
    why: str = ""
    rejection_note: str = ""
    """The UID of one that was sent."""
    is_cleared: bool = False


def deliveries(index: Index, condition: str = "TRUE", *values: Any) -> list[Delivery]:
    return [Delivery(*row) for row in index.query(f"SELECT * FROM sent WHERE {condition} ORDER BY rowid", *values)]


def still_withdrawn(index: Index) -> list[Delivery]:
    """Until an operator clears them."""
    return deliveries(index, "withdrawn != '' AND NOT is_cleared")


def add_delivery(index: Index, delivery: Delivery) -> None:
    """One that was withdrawn, and is now sent again, need no longer be taken out."""
    with index.transaction():
        index.query(
            "UPDATE sent SET is_cleared = withdrawn != '' WHERE file = ? AND seg_uid = ?",
            delivery.file,
            delivery.seg_uid,
        )
        index.query(f"INSERT INTO sent VALUES (?{', ?' * 11})", *astuple(delivery))


def note_withdrawals(index: Index, approvals: Iterable[Approval]) -> None:
    """A mask that a correction has taken the place of is not withdrawn: the correction names it."""
    for it in approvals if index.fact("served") else ():
        standing = {"", *(decision.edition for decision in it.corrections)} if it.is_approved else set()
        why = "a person rejected it" if it.result.review == "rejected" else "the decision on it was undone"
        why = MOVED if it.result.reason_code == "moved" else why
        for sent in deliveries(index, "file = ? AND withdrawn = ''", it.record.file):
            if sent.correction not in standing:
                statement = "UPDATE sent SET withdrawn = ?, why = ? WHERE file = ? AND seg_uid = ? AND withdrawn = ''"
                index.query(statement, now(), why, sent.file, sent.seg_uid)
