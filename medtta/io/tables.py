"""CSV files that a spreadsheet opens without running anything."""

import csv
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

_NEEDS_GUARD = ("=", "+", "-", "@", "\t", "\r", "\n", " ", "'")


def table_text(columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> str:
    content = io.StringIO()
    writer = csv.writer(content)
    writer.writerow(columns)
    writer.writerows([_cell(column, row[column]) for column in columns] for row in rows)
    return content.getvalue()


def read_table(path: Path) -> Iterator[dict[str, str]]:
    """The rows as they were before `table_text` guarded them."""
    with path.open(newline="", encoding="utf-8-sig") as file:
        for row in csv.DictReader(file, restval=""):
            yield {column: cell.removeprefix(_guard(column)) for column, cell in row.items() if column}


def _guard(column: str) -> str:
    """A guarded file name is still a path to the file."""
    return "./" if column == "file" else "'"


def _cell(column: str, value: Any) -> Any:
    if isinstance(value, float):
        return round(value, 6)
    return _guard(column) + value if isinstance(value, str) and value.startswith(_NEEDS_GUARD) else value
