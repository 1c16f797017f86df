"""CSV files that a spreadsheet opens without running anything."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

_NEEDS_GUARD = ("=", "+", "-", "@", "\t", "\r", "\n", " ", "'")


def table_text(columns: Sequence[str], rows: Iterable[Mapping[str, Any]], header: bool = True) -> str:
    content = io.StringIO()
    writer = csv.writer(content)
    writer.writerows([columns] * header)
    writer.writerows([guarded(column, row[column]) for column in columns] for row in rows)
    return content.getvalue()


def read_table(path: Path) -> Iterator[dict[str, str]]:
    """The rows as they were before `table_text` guarded them, without their empty cells."""
    with path.open(newline="", encoding="utf-8-sig") as file:
        for row in csv.DictReader(file, restval=""):
            yield {column: unguarded(column, cell) for column, cell in row.items() if column and cell}


def guarded(column: str, value: Any) -> Any:
    if isinstance(value, float):
        return round(value, 6)
    return _guard(column) + value if isinstance(value, str) and value.startswith(_NEEDS_GUARD) else value


def unguarded(column: str, cell: str) -> str:
    if column == "file":  # The bytes of a name that isn't UTF-8 were spelt out.
        cell = re.sub(r"\\u(dc[89a-f][0-9a-f])", lambda found: chr(int(found[1], 16)), cell)
    return cell.removeprefix(_guard(column))


def _guard(column: str) -> str:
    """A guarded file name is still a path to the file."""
    return "./" if column == "file" else "'"
