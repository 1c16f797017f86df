"""reviews.csv: everything that a person has decided or said about a run's radiographs, in order."""

import csv
import io
import re
from collections import defaultdict
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Literal, get_args

from medtta.errors import MedttaError
from medtta.io.atomic import write_atomically
from medtta.io.tables import guarded, unguarded
from medtta.io.text import digest
from medtta.store.journal import Record

REVIEWS = "reviews.csv"
LAPSED = "a person's decision has lapsed, since the radiograph or its mask has changed"
Kind = Literal["accepted", "rejected", "corrected", "undone", "commented"]


@dataclass(frozen=True)
class Decision:
    """A row of reviews.csv."""

    time: str
    reviewer: str
    file: str
    decision: Kind
    comment: str = ""
    mask: str = ""
    """A correction, relative to the run folder."""
    about: str = ""
    """A hash of what was decided on. See `subject_of`."""


def subject_of(record: Record | None, kind: Kind) -> str:
    """The radiograph, and for an acceptance the model's mask too, which its figures identify."""
    radiograph = (record.checksum or record.version.rpartition("-")[2], bool(record.masks)) if record else None
    figures = (record.result.confidence, record.result.mean_entropy) if record and kind == "accepted" else None
    return f"x{digest(repr((radiograph, figures)))}"  # With a letter first, a spreadsheet leaves it as text.


class Reviews:
    """Read when made. To add to it, hold the run's `tables_lock` from before that."""

    def __init__(self, run: Path) -> None:
        self.path = run / REVIEWS
        self.content = self.path.read_bytes() if self.path.exists() else b""
        self.by_file: dict[str, list[Decision]] = defaultdict(list)
        self.columns, self.separator = [column.name for column in fields(Decision)], ","
        try:
            self._parse(self.content.decode("utf-8-sig"))
        except (ValueError, csv.Error) as error:
            raise MedttaError(f"{self.path} can't be read ({error}); put it back as it was, as CSV in UTF-8") from None

    def latest(self, file: str) -> Decision | None:
        """The last acceptance, rejection or correction that wasn't undone."""
        standing: list[Decision] = []
        for it in self.by_file.get(file, ()):
            standing = standing[:-1] if it.decision == "undone" else standing + [it] * (it.decision != "commented")
        return standing[-1] if standing else None

    def standing(self, file: str, record: Record | None) -> Decision | None:
        """`latest`, unless that has lapsed."""
        latest = self.latest(file)
        return latest if latest and latest.about == subject_of(record, latest.decision) else None

    def revision(self, file: str, record: Record | None) -> str:
        """Changes with the radiograph, its mask, or anything that is said of it."""
        return f"{len(self.by_file.get(file, ()))}-{subject_of(record, 'accepted')}"

    def add(self, decision: Decision) -> None:
        """On disk when it returns. The file is replaced whole, so a crash can't leave half a row."""
        lines, cells = io.StringIO(), asdict(decision)
        row = [guarded(column, cells.get(column, "")) for column in self.columns]
        csv.writer(lines, delimiter=self.separator).writerows([row] if self.content else [self.columns, row])
        self.content += b"\r\n" * (self.content[-1:] not in (b"", b"\n")) + lines.getvalue().encode(
            errors="backslashreplace"
        )
        write_atomically(self.path, self.content, durable=True)
        self.by_file[decision.file].append(decision)

    def _parse(self, text: str) -> None:
        """A person may have saved it from a spreadsheet, with a title, another separator or more columns."""
        if not text:
            return
        lines = list(io.StringIO(text, newline=""))
        start = next((number for number, line in enumerate(lines) if re.search("(?i)reviewer.*about", line)), 0)
        needed, self.separator = self.columns, max(",;\t", key=lines[start].count)
        rows = csv.DictReader(lines[start:], delimiter=self.separator, restval="", skipinitialspace=True)
        rows.fieldnames = self.columns = [name.strip().casefold() for name in rows.fieldnames or ()]
        if lacking := [column for column in needed if column not in self.columns]:
            raise ValueError(f"it has no column {lacking[0]}")
        for row in (row for row in rows if row["file"]):
            row["decision"] = row["decision"].strip().casefold()
            if row["decision"] not in get_args(Kind):
                raise ValueError(f"line {start + rows.line_num} has the unknown decision {row['decision'][:20]!r}")
            decision = Decision(**{column: unguarded(column, row[column]) for column in needed})  # type: ignore[arg-type]
            self.by_file[decision.file].append(decision)
