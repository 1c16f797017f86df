"""CSV files that a spreadsheet opens without running anything."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

_NEEDS_GUARD = ("=", "+", "-", "@", "\t", "\r", "\n", " ", "'")


def table_text(columns: Sequence[str], rows: Iterable[Mapping[str, Any]], header: bool = True) -> str:
    content = io.StringIO()
    writer = csv.writer(content)
    writer.writerows([columns] * header)
    writer.writerows([guarded(column, row[column]) for column in columns] for row in rows)
    return content.getvalue()


def guarded(column: str, value: Any) -> Any:
    if isinstance(value, float):
        return round(value, 6)
    return _guard(column) + value if isinstance(value, str) and value.startswith(_NEEDS_GUARD) else value


def _guard(column: str) -> str:
    """A guarded file name is still a path to the file."""
    return "./" if column == "file" else "'"
