"""The user's own table of file and scanner, as a spreadsheet saves it."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from medtta.errors import MedttaError

_HOW_TO_SAVE = 'in Excel, use Save As and choose "CSV UTF-8"'
_HEADINGS = ({"file", "files", "filename", "filepath", "path"}, {"scanner", "scanners", "scannername"})


def read_scanner_table(path: Path, files: Sequence[str], notes: list[str]) -> dict[str, str]:
    """The scanner of each listed file. A file is given by its relative path, or by a name or stem that is unique."""
    exact, known_as = set(files), defaultdict(set)
    for file in files:
        for alias in (file, PurePosixPath(file).name, PurePosixPath(file).stem):
            known_as[alias.casefold()].add(file)

    scanners: dict[str, str] = {}
    absent = []
    for line, name, scanner in _rows(path):
        name = str(PurePosixPath(name.replace("\\", "/")))
        matches = {name} if name in exact else known_as.get(name.casefold(), set())
        if len(matches) > 1:
            raise MedttaError(f"{path}, line {line}: {name!r} could be any of {len(matches)} files; give its path")
        if not scanner:
            raise MedttaError(f"{path}, line {line}: {name!r} has no scanner")
        if not matches:
            absent.append(f"line {line}: {name!r}")
        for file in matches:
            if scanners.setdefault(file, scanner).casefold() != scanner.casefold():
                raise MedttaError(f"{path}, line {line}: {name!r} was already given scanner {scanners[file]!r}")
    if not scanners:
        raise MedttaError(f"{path} names no file of the input; give paths relative to the input folder")
    if absent:
        notes.append(f"{len(absent)} rows of {path.name} name no file of the input, first {absent[0]}.")
    return scanners


def _rows(path: Path) -> Iterator[tuple[int, str, str]]:
    try:
        content = path.read_text(encoding="utf-8-sig")
        tables = [list(csv.reader(io.StringIO(content), delimiter=mark, skipinitialspace=True)) for mark in ",;\t|"]
    except OSError as error:
        raise MedttaError(f"can't read {path}: {error.strerror}") from None
    except UnicodeError, csv.Error:
        raise MedttaError(f"{path} is not a UTF-8 CSV file; {_HOW_TO_SAVE}") from None
    for table in tables:
        for number, heading in enumerate(table, 1):
            if columns := _columns(heading):
                for line, row in enumerate(table[number:], number + 1):
                    name, scanner = (" ".join(row[column : column + 1]).strip() for column in columns)
                    if name and not _columns(row):
                        yield line, name, scanner
                return
    raise MedttaError(f"{path} needs a heading row with one column `file` and one column `scanner`; {_HOW_TO_SAVE}")


def _columns(row: list[str]) -> list[int]:
    words = [re.sub(r"[\W_]", "", cell).casefold() for cell in row]
    found = [[column for column, word in enumerate(words) if word in names] for names in _HEADINGS]
    return [columns[0] for columns in found] if all(len(columns) == 1 for columns in found) else []
