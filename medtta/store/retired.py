"""Results that no longer stand wait in `removed/` until their file returns, or until a replacement exists."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from medtta.io.atomic import write_atomically
from medtta.store.journal import Record
from medtta.store.own_files import (
    is_unchanged,
    move,
    remove_own,
    set_aside,
    set_aside_counterpart,
    size_of,
    unused_name,
)

REMOVED = "removed"


@dataclass(frozen=True)
class Retired:
    record: Record
    places: dict[str, str]
    """Where each of its outputs lies now."""
    changes_verdict: bool = False
    """Its outputs are being copied to the other verdict's folders."""


class RetiredResults:
    """The list is written before any file moves, and each step can be repeated, so a kill loses nothing."""

    def __init__(self, run: Path) -> None:
        self.run, self.path = run, run / "work" / "retired.json"
        stored = json.loads(self.path.read_bytes()) if self.path.exists() else []
        self.items = [Retired(**item | {"record": Record.from_json(item["record"])}) for item in stored]

    def __iter__(self) -> Iterator[Retired]:
        return iter(self.items)

    def add(self, records: Iterable[Record], changes_verdict: bool = False) -> list[Retired]:
        known = {_key(item.record): item for item in self.items}
        added = [known.get(_key(it)) or Retired(it, self._places(it), changes_verdict) for it in records if it.outputs]
        self._save([*(known | {_key(item.record): item for item in added}).values()])
        for item in added:
            for name, place in item.places.items():
                if size_of(self.run / name) is not None and size_of(self.run / place) is None:
                    move(self.run, name, place)
        return added

    def bring_back(self, item: Retired) -> None:
        """Its outputs only. Once the journal has its record again, `forget` it."""
        for name, place in item.places.items():
            if size_of(self.run / place) is not None:
                if item.changes_verdict:
                    set_aside_counterpart(self.run, name)
                remove_own(self.run, name, item.record.outputs[name])
                move(self.run, place, name)

    def forget(self, items: Iterable[Retired]) -> None:
        gone = {_key(item.record) for item in items}
        self._save([item for item in self.items if _key(item.record) not in gone])

    def clear_replaced(self, records: Mapping[str, Record]) -> None:
        """Delete the outputs of files that have new ones. Those that were edited are set aside."""
        replaced = [it for it in self.items if (new := records.get(it.record.result.file)) and new.outputs]
        for item in replaced:
            for name, place in item.places.items():
                if size_of(self.run / place) == 0 or is_unchanged(self.run / place, item.record.outputs[name]):
                    (self.run / place).unlink()
                elif size_of(self.run / place):
                    set_aside(self.run, place, name)
        self.forget(replaced)
        for folder in sorted((self.run / REMOVED).glob("**/") if replaced else (), reverse=True):
            if not any(folder.iterdir()):
                folder.rmdir()

    def _places(self, record: Record) -> dict[str, str]:
        return {name: unused_name(self.run, f"{REMOVED}/{name}") for name in record.outputs}

    def _save(self, items: list[Retired]) -> None:
        if items != self.items:
            write_atomically(self.path, json.dumps([asdict(item) for item in items]), durable=True)
        self.items = items


def _key(record: Record) -> tuple[str, str, str]:
    return record.result.file, record.version, record.result.status
