"""`medtta.scan`: what a run would do, from headers alone."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import permutations
from pathlib import Path
from typing import Any

from medtta.errors import MedttaError
from medtta.io.inventory import Entry, take_inventory
from medtta.io.scanners import Grouping, assign_scanners, tags_to_read
from medtta.settings import Settings
from medtta.store.folders import LOCK
from medtta.store.headers import Headers
from medtta.store.layout import INDEX
from medtta.store.records import left_out
from medtta.store.results import Result
from medtta.store.state_folder import StateFolder

Config = str | Path | Mapping[str, Any] | Settings | None


@dataclass(frozen=True)
class Survey:
    root: Path
    """What the entries' names are relative to."""
    entries: list[Entry]
    grouping: Grouping
    seconds: float
    headers: Headers | None = None


@dataclass(frozen=True)
class Scanner:
    name: str
    identified_by: dict[str, str]
    radiographs: int
    other_views: int
    """Of those, how many the header calls a lateral view or another body part. Their pixels will decide."""


@dataclass(frozen=True)
class Scan:
    scanners: list[Scanner]
    left_out: list[Result]
    """The files that would be skipped or would fail, with their reasons."""
    notes: list[str]


def scan(
    input: str | Path,
    *,
    config: Config = None,
    scanner_tags: str | Sequence[str] | None = None,
    scanner_table: str | Path | None = None,
) -> Scan:
    """Group a folder's radiographs by scanner, without decoding or writing anything."""
    settings = Settings.load(config, scanner_tags=scanner_tags, scanner_table=scanner_table)
    survey = take_survey(Path(input), settings)
    entries, grouping = survey.entries, survey.grouping
    counts = Counter(entry.scanner for entry in entries if not entry.problem)
    others = Counter(entry.scanner for entry in entries if entry.other_view and not entry.problem)
    scanners = [Scanner(name, grouping.identified_by[name], counts[name], others[name]) for name in sorted(counts)]
    return Scan(scanners, [left_out(entry, entry.problem) for entry in entries if entry.problem], grouping.notes)


def take_survey(source: Path, settings: Settings, outputs: Sequence[Path] = ()) -> Survey:
    """Each file with its scanner. `outputs`, and any other folder that medtta wrote, are not input.

    The first of `outputs` is the run's.
    """
    started, tags = time.perf_counter(), tags_to_read(settings.scanner_tags)
    headers = Headers(outputs[0], tags) if outputs else None

    def is_output(folder: Path) -> bool:
        is_run = (folder / "run.json").is_file() and any((folder / it).exists() for it in (INDEX, "work"))
        return folder in outputs or is_run or (folder / LOCK).exists()

    @cache
    def is_known(scanner: str) -> bool:
        is_saved = any(StateFolder(it).file(scanner).exists() for it in outputs)
        return is_saved or bool(headers and scanner.casefold() in headers.scanners)

    root, entries = take_inventory(source, tags, is_output, headers.read if headers else None)
    chosen, table = bool(settings.scanner_tags), settings.scanner_table
    grouping = assign_scanners(entries, root, tags_chosen=chosen, table=table, is_known=is_known)
    known = {name.casefold() for name in grouping.identified_by}
    absent = [name for name in settings.polarity if name.casefold() not in known]
    grouping.notes += [f"The polarity setting names {name!r}, which is no scanner of this input." for name in absent]
    return Survey(root, entries, grouping, time.perf_counter() - started, headers)


def survey_for_run(source: Path, settings: Settings, outputs: Sequence[Path], labels: Sequence[Path] = ()) -> Survey:
    for folder in outputs:
        if source.resolve().is_relative_to(folder):
            raise MedttaError(f"{folder} is, or holds, the input; results need a folder of their own")
    check_apart(outputs, "--out and --state")
    survey = take_survey(source, settings, [*outputs, *labels])
    if not survey.entries:
        raise MedttaError(f"the input {source} holds no files; if it lies on a drive, is that mounted?")
    return survey


def check_apart(folders: Sequence[Path], options: str) -> None:
    if any(inner.is_relative_to(outer) for inner, outer in permutations(folders, 2)):
        raise MedttaError(f"{options} must be folders of their own, with none inside another")
