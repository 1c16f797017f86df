"""A rerun's input against the index: which results still hold, under whatever name, and which files are left to do."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from medtta.errors import MedttaError, Unreadable
from medtta.io.inventory import Entry
from medtta.io.sources import checksum, read_source
from medtta.io.text import digest
from medtta.store.database import as_text
from medtta.store.index import Index
from medtta.store.records import Record, left_out


class StoredResult(NamedTuple):
    """Columns of a result."""

    file: str
    is_removed: bool
    key: str
    version: str
    checksum: str
    scanner: str
    sop_uid: str
    has_mask: bool
    needs_redoing: bool


class Reconciliation:
    def __init__(self, index: Index, root: Path, entries: Sequence[Entry]) -> None:
        self.index, self.root, self.entries = index, root, {entry.file: entry for entry in entries}
        self.unsettled = dict(self.entries)
        """The files without a result that plainly holds."""
        self.outdated, self.holding = list[StoredResult](), 0
        """The other results, and how many with a mask do hold."""
        for file, *columns in index.stream(f"SELECT {', '.join(StoredResult._fields)} FROM results"):
            stored = StoredResult(as_text(file), *columns)
            if (entry := self.entries.get(stored.file)) and _plainly_holds(stored, entry):
                del self.unsettled[stored.file]
                self.holding += stored.has_mask
            else:
                self.outdated.append(stored)

    def check_input(self) -> None:
        """The input may move and change. But with most of it gone, it is another input, or its drive is away."""
        run, earlier_root = self.index.run, self.index.located("input") or str(self.root)
        readable = {file: it for file, it in self.unsettled.items() if not isinstance(it.problem, Unreadable)}
        keys, is_same_root = {it.key for it in readable.values() if not it.problem}, earlier_root == str(self.root)
        earlier = [it for it in self.outdated if it.has_mask and not it.is_removed]
        gone = sum(not (it.key in keys or (is_same_root and _is_there(it, readable.get(it.file)))) for it in earlier)
        if 2 * gone <= (count := self.holding + len(earlier)):
            return
        if not is_same_root:
            raise MedttaError(f"{run} holds a run on another input, {earlier_root}; choose a new --out")
        raise MedttaError(
            f"{gone} of the {count} radiographs of {run} are gone from {self.root}, or can't be read. Is its drive "
            "mounted, and its copy finished? Nothing was changed; for other files, choose a new --out"
        )

    def apply(self) -> list[Entry]:
        """Retire the results that no longer hold, and give each file any that does. Returns the radiographs without."""
        index, by_key, todo = self.index, defaultdict(list), []
        for stored in (it for it in self.outdated if it.has_mask and not it.needs_redoing):
            by_key[stored.key].append(stored)
        kept = {it.file: self._holding(it, by_key[it.key]) for it in self.unsettled.values() if not it.problem}
        with index.transaction():
            for stored in (it for it in self.outdated if not it.is_removed):
                index.retire(stored.file)
            for earlier in filter(None, kept.values()):
                index.forget(earlier.file)
            for entry in self.unsettled.values():
                if entry.problem:
                    index.put(Record(left_out(entry, entry.problem), _version(entry)))
                elif record := kept[entry.file]:
                    result = replace(record.result, file=entry.file, scanner=entry.scanner)
                    index.put(replace(record, result=result, version=entry.version, grid=entry.grid))
                else:
                    todo.append(entry)
        return todo

    @property
    def repeats(self) -> set[tuple[str, str]]:
        """The scanner, in lower case, and the key of each picture that was segmented before and may be again."""
        return {(it.scanner.casefold(), it.key) for it in self.outdated if it.has_mask}

    def _holding(self, entry: Entry, candidates: list[StoredResult]) -> Record | None:
        """A result of the same bytes, under this name or one that they have left. It is taken from `candidates`."""
        for stored in sorted(candidates, key=lambda it: it.file != entry.file):
            there = self.entries.get(stored.file)
            if (there in (None, entry) or there.key != stored.key) and self._has_same_bytes(stored, entry):
                record = self.index.record(stored.file, stored.is_removed)
                is_alike = record and (stored.scanner.casefold(), record.result.other_view) == (
                    entry.scanner.casefold(),
                    entry.other_view,
                )
                if record and (is_alike or self.index.approval(record).decision):
                    candidates.remove(stored)
                    return record
        return None

    def _has_same_bytes(self, stored: StoredResult, entry: Entry) -> bool:
        """A copy or a sync changes only a file's time."""
        if stored.version == entry.version or not stored.checksum or _size(stored.version) != _size(entry.version):
            return stored.version == entry.version
        try:
            return checksum(read_source(self.root / entry.file).getvalue()) == stored.checksum
        except Exception:  # Reading it again will give it a row that says why.
            return False


def _plainly_holds(stored: StoredResult, entry: Entry) -> bool:
    """A failure that the header doesn't show may have been a passing one."""
    is_sound = bool(entry.problem) or not stored.needs_redoing
    return is_sound and not stored.is_removed and (stored.version, stored.scanner) == (_version(entry), entry.scanner)


def _version(entry: Entry) -> str:
    return digest(repr(left_out(entry, entry.problem))) if entry.problem else entry.version


def _is_there(stored: StoredResult, entry: Entry | None) -> bool:
    """The same instance in a far smaller file has been copied only in part."""
    if entry is None or entry.problem or not entry.sop_uid or entry.sop_uid != stored.sop_uid:
        return entry is not None
    return _size(entry.version) > 0.9 * _size(stored.version)


def _size(version: str) -> int:
    return int(version.partition("-")[0] or 0)
