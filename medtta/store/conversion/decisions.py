"""Format 2's decisions, which were the rows of reviews.csv. A person may have saved that from a spreadsheet."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any, get_args

from medtta.errors import MedttaError
from medtta.io.text import digest
from medtta.store.conversion.results import unguarded
from medtta.store.records import REVIEW_COLUMNS, Decision, Kind, Record


def old_decisions(run: Path) -> list[Decision]:
    """In the order of their times, however the table was sorted."""
    if not (path := run / "reviews.csv").exists():
        return []
    try:
        decisions = list(_parsed(_text(path.read_bytes())))
    except (ValueError, csv.Error) as error:
        raise MedttaError(f"{path} can't be read ({error}); put it back as it was") from None
    with suppress(ValueError, TypeError):
        return sorted(decisions, key=lambda it: datetime.fromisoformat(it.time))
    return decisions


def on_pictures(
    decisions: Sequence[Decision], records: Mapping[str, Sequence[Record]], keep: Callable[[str], str]
) -> Iterator[Decision]:
    """Each with the picture that it was about, among its file's `records`. `keep` gives a correction's object."""
    standing: dict[str, list[str]] = defaultdict(list)
    for it in decisions:
        if it.decision == "undone":
            yield replace(it, picture=standing[it.file].pop() if standing[it.file] else it.about)
            continue
        candidates = records.get(it.file, ())
        record = next((record for record in candidates if _about(record, it.decision) == it.about), None)
        record = record or (
            candidates[0]
            if candidates and it.about == _about(None, it.decision) and not candidates[0].outputs
            else None
        )
        it = (
            replace(it, picture=record.picture, mask_hash=record.mask_hash) if record else replace(it, picture=it.about)
        )
        standing[it.file] += [it.picture] * (it.decision != "commented")
        yield replace(it, correction=keep(it.mask)) if it.mask else it


def _about(record: Record | None, kind: Kind) -> str:
    radiograph = (record.checksum or record.key, bool(record.outputs)) if record else None
    figures = (record.result.confidence, record.result.mean_entropy) if record and kind == "accepted" else None
    return f"x{digest(repr((radiograph, figures)))}"


def _text(content: bytes) -> str:
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:  # As Excel saves it in Western Europe and the Americas
        return content.decode("cp1252")


def _parsed(text: str) -> Iterator[Decision]:
    if not (lines := list(io.StringIO(text, newline=""))):
        return
    start = next((number for number, line in enumerate(lines) if re.search("(?i)reviewer.*about", line)), 0)
    rows = csv.DictReader(
        lines[start:], delimiter=max(",;\t", key=lines[start].count), restval="", skipinitialspace=True
    )
    rows.fieldnames = [name.strip().casefold() for name in rows.fieldnames or ()]
    if lacking := [column for column in REVIEW_COLUMNS if column not in rows.fieldnames]:
        raise ValueError(f"it has no column {lacking[0]}")
    for row in (row for row in rows if row["file"]):
        cells: dict[str, Any] = {column: unguarded(column, row[column]) for column in REVIEW_COLUMNS}
        if (kind := cells["decision"].strip().casefold()) not in get_args(Kind):
            raise ValueError(f"line {start + rows.line_num} has the unknown decision {kind[:20]!r}")
        yield Decision(**cells | {"decision": kind})
