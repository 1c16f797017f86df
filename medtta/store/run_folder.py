"""A run folder across interruptions and reruns: what still stands, and what must make way."""

import json
import platform
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

from medtta import __version__
from medtta.errors import MedttaError, Unreadable
from medtta.io.atomic import remove_partial_files, write_atomically
from medtta.io.inventory import Entry
from medtta.io.sources import checksum, read_source
from medtta.io.text import now
from medtta.store.applied import Applied
from medtta.store.journal import Journal, Record, all_records
from medtta.store.layout import CORRECTED, OUTPUT_FOLDERS, RECEIVED
from medtta.store.migrations import FORMAT, KnownModel, is_replaced_by, is_same_model, upgrade_run_settings
from medtta.store.own_files import is_unchanged, set_aside, size_of
from medtta.store.results import read_description
from medtta.store.retired import RetiredResults

_LIBRARIES = ("torch", "monai", "numpy", "pydicom", "imagecodecs")


class RunFolder:
    """Opens `path`, which the caller has claimed, and refuses it if it was made differently.

    Args:
        identity: the state folder and the settings.
        judge: names whatever gives confidences, so that a calibration can tell when that has changed.
    """

    def __init__(self, path: Path, model: KnownModel, identity: dict[str, Any], judge: str) -> None:
        self.path, self.has_new_model = path, False
        self.description: dict[str, Any] = {
            "format_version": FORMAT,
            "finished": False,
            "model_hash": model.hash,
            "judge": judge,
            "started": now(),
        } | identity
        if not (path / "run.json").exists():
            return
        stored = read_description(path)
        if stored["format_version"] < FORMAT:
            stored["settings"] = upgrade_run_settings(stored["settings"])
        self.has_new_model = is_replaced_by(stored["model_hash"], model)
        differing = [] if self.has_new_model or is_same_model(stored["model_hash"], model) else ["model"]
        if differing := differing + list(_differences(stored, identity)):
            raise MedttaError(f"{path} holds a run with other settings ({', '.join(differing)}); choose a new --out")
        if not stored["finished"] and "started" in stored:  # A resumed run is the same batch of radiographs.
            self.description["started"] = stored["started"]
        self.description = stored | self.description | {"judge": judge if stored.get("judge") == judge else "several"}

    @cached_property
    def records(self) -> dict[str, Record]:
        """As they were before this run."""
        return all_records(self.path)

    def check_input(self, root: Path, entries: Sequence[Entry]) -> None:
        """The input may move and change. But with most of it gone, it is another input, or its drive is away."""
        if self.description.get("served"):
            raise MedttaError(f"{self.path} is the run folder of `medtta serve`; choose a new --out")
        records = [record for record in self.records.values() if record.outputs]
        earlier_root = self.description.get("input", str(root))
        readable = {entry.file: entry for entry in entries if not isinstance(entry.problem, Unreadable)}
        found = [record for record in records if _is_there(record, readable.get(record.result.file))]
        if earlier_root != str(root):
            found = [it for it in found if _size_and_key(it.version)[1] == readable[it.result.file].key]
        if 2 * len(found) >= len(records):
            return
        if earlier_root != str(root):
            raise MedttaError(f"{self.path} holds a run on another input, {earlier_root}; choose a new --out")
        raise MedttaError(
            f"{len(records) - len(found)} of the {len(records)} radiographs of {self.path} are gone from {root}, or "
            "can't be read. Is its drive mounted, and its copy finished? Nothing was changed; for other files, "
            "choose a new --out"
        )

    def begin(self, root: Path, entries: Sequence[Entry]) -> dict[str, Record]:
        """Retire the results that no longer hold, and take back those that hold again. Returns the standing ones."""
        if self.has_new_model:
            self._set_states_aside()
        self.start(root)

        current = {entry.file: entry for entry in entries if not entry.problem}
        retired, records = RetiredResults(self.path), self.records
        done = {file: it for file, it in records.items() if _is_of(it, current.get(file), root)}
        reviewed = {applied.file: applied for applied in Applied.all_of(self.path)}
        for applied in (it for file, it in reviewed.items() if file not in done or not done[file].masks):
            applied.withdraw(self.path)
        decided = {
            file for file, it in reviewed.items() if it.columns.get("review") and file in done and done[file].masks
        }
        returned = []
        for item in retired:
            file = item.record.result.file
            is_interrupted = item.record == done.get(file)
            is_replaced = file in done or (file in records and records[file].outputs)
            if is_interrupted or (not is_replaced and _is_of(item.record, current.get(file), root)):
                retired.bring_back(item)
                returned.append(item)
                done[file] = item.record
        done = {file: it for file, it in done.items() if file in decided or not self._needs_redoing(it, current[file])}
        for file in reviewed.keys() - decided:
            Applied.read(self.path, file).withdraw(self.path)
        retired.forget(item for item in returned if item.record.result.file not in done)
        retired.add(it for it in [*records.values(), *(item.record for item in returned)] if it.result.file not in done)

        done = {file: replace(it, version=current[file].version, grid=current[file].grid) for file, it in done.items()}
        self.keep_only(done.values())
        retired.forget(item for item in returned if item.record.result.file in done)
        return done

    def start(self, root: Path, **more: Any) -> None:
        versions = {"medtta": __version__, "python": platform.python_version()} | {it: version(it) for it in _LIBRARIES}
        self.description |= {"input": str(root), "versions": versions, "ended": None} | more
        write_atomically(self.path / "run.json", json.dumps(self.description, indent=2), durable=True)
        self.remove_partial_files()

    def remove_partial_files(self) -> None:
        remove_partial_files(self.path, [*OUTPUT_FOLDERS, CORRECTED, RECEIVED, "work"])

    def keep_only(self, records: Iterable[Record]) -> None:
        by_journal: dict[Journal, list[Record]] = defaultdict(list, {it: [] for it in Journal.all_of(self.path)})
        for record in records:
            by_journal[Journal.of(self.path, record.result.scanner)].append(record)
        for journal, kept in by_journal.items():
            journal.keep_only(kept)

    def is_as_written(self, record: Record) -> bool:
        """Whether no person has edited, moved or taken out a mask. A power cut can leave one empty."""
        masks = ((self.path / name, written) for name, written in record.masks.items())
        return all(size_of(path) == 0 or is_unchanged(path, written) for path, written in masks)

    def _needs_redoing(self, record: Record, entry: Entry) -> bool:
        """A failure may have been a passing one. What a person did to a mask is never undone."""
        has_moved = record.result.scanner.casefold() != entry.scanner.casefold()
        is_incomplete = not all(size_of(self.path / name) for name in record.outputs)
        return record.result.status == "failed" or ((has_moved or is_incomplete) and self.is_as_written(record))

    def _set_states_aside(self) -> None:
        self.keep_only(self.records.values())  # A state may hold the last record.
        for journal in Journal.all_of(self.path):
            if journal.state_file.exists():
                set_aside(self.path, journal.state_file.relative_to(self.path).as_posix())


def _is_there(record: Record, entry: Entry | None) -> bool:
    """The same instance in a far smaller file has been copied only in part."""
    if entry is None or entry.problem or not entry.sop_uid or entry.sop_uid != record.result.sop_uid:
        return entry is not None
    return int(_size_and_key(entry.version)[0]) > 0.9 * int(_size_and_key(record.version)[0])


def _is_of(record: Record, entry: Entry | None, root: Path) -> bool:
    """Whether the file is still the one that was processed. A copy or a sync changes only its time."""
    if entry is None or _size_and_key(record.version) != _size_and_key(entry.version):
        return False
    if record.version == entry.version or not record.checksum:
        return record.version == entry.version
    try:
        return checksum(read_source(root / entry.file).getvalue()) == record.checksum
    except Exception:  # Reading it again will give it a row that says why.
        return False


def _size_and_key(version: str) -> tuple[str, str]:
    return version.partition("-")[0], version.rpartition("-")[2]


def _differences(stored: Mapping[str, Any], wanted: Mapping[str, Any], is_top: bool = False) -> Iterator[str]:
    """A setting that the stored run doesn't know of came with a later release, and is no difference.

    The threshold and the classes that are needed only decide anew on finished masks.
    """
    for name, value in wanted.items():
        if isinstance(value, dict) and isinstance(stored.get(name), dict) and name != "polarity":
            yield from _differences(stored[name], value, is_top=name == "settings")
        elif stored.get(name, value) != value and not (is_top and name in ("min_confidence", "classes")):
            yield name
