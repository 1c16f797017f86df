"""The user's own table of files, with their scanners or anything else, as a spreadsheet saves it."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path, PurePosixPath

from medtta.errors import MedttaError

_HOW_TO_SAVE = 'in Excel, use Save As and choose "CSV UTF-8"'
_FILE = {"file", "files", "filename", "filepath", "path"}
_SCANNER = ("scanner", "scanners", "scannername")


def read_scanner_table(path: Path, files: Sequence[str], notes: list[str]) -> dict[str, str]:
    return read_column(path, "scanner", files, notes)


def read_column(path: Path, column: str, files: Sequence[str], notes: list[str] | None = None) -> dict[str, str]:
    """The value of each listed file. A file is given by its relative path, or by a name or stem that is unique.

    With `notes`, every row must have a value.
    """
    exact, known_as = set(files), defaultdict(set)
    for file in files:
        for alias in (file, PurePosixPath(file).name, PurePosixPath(file).stem):
            known_as[alias.casefold()].add(file)

    values: dict[str, str] = {}
    absent = []
    for line, name, value in _rows(path, column):
        name = str(PurePosixPath(name.replace("\\", "/")))
        matches = {name} if name in exact else known_as.get(name.casefold(), set())
        if len(matches) > 1:
            raise MedttaError(f"{path}, line {line}: {name!r} could be any of {len(matches)} files; give its path")
        if not value and notes is not None:
            raise MedttaError(f"{path}, line {line}: {name!r} has no {column}")
        if not matches:
            absent.append(f"line {line}: {name!r}")
        for file in matches:
            if values.setdefault(file, value).casefold() != value.casefold():
                raise MedttaError(f"{path}, line {line}: {name!r} was already given {column} {values[file]!r}")
    if not values:
        raise MedttaError(f"{path} names no file of the input; give paths relative to the input folder")
    if absent and notes is not None:
        notes.append(f"{len(absent)} rows of {path.name} name no file of the input, first {absent[0]}.")
    return values


def _rows(path: Path, column: str) -> Iterator[tuple[int, str, str]]:
    try:
        content = path.read_text(encoding="utf-8-sig")
        tables = [list(csv.reader(io.StringIO(content), delimiter=mark, skipinitialspace=True)) for mark in ",;\t|"]
    except OSError as error:
        raise MedttaError(f"can't read {path}: {error.strerror}") from None
    except UnicodeError, csv.Error:
        raise MedttaError(f"{path} is not a UTF-8 CSV file; {_HOW_TO_SAVE}") from None
    wanted, headings = _SCANNER if column == "scanner" else [_word(column)], list[str]()
    for table in tables:
        for number, heading in enumerate(table, 1):
            headings = headings or heading * bool(_FILE.intersection(map(_word, heading)))
            if columns := _columns(heading, wanted):
                for line, row in enumerate(table[number:], number + 1):
                    name, value = (" ".join(row[it : it + 1]).strip() for it in columns)
                    if name and not _columns(row, wanted):
                        yield line, name, value
                return
    help = f"its columns are {', '.join(headings)}" if headings else _HOW_TO_SAVE
    raise MedttaError(f"{path} needs a heading row with one column `file` and one column `{column}`; {help}")


def _word(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading).casefold()


def _columns(row: list[str], wanted: Collection[str]) -> list[int]:
    found = [[column for column, cell in enumerate(row) if _word(cell) in names] for names in (_FILE, wanted)]
    return [columns[0] for columns in found] if all(len(columns) == 1 for columns in found) else []
