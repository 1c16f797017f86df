"""A run's memory of finished work, kept apart for each scanner so that workers never share a file."""

import json
import os
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from medtta.imaging.turns import Turn
from medtta.io.atomic import write_atomically
from medtta.io.grid import Grid
from medtta.io.text import slug
from medtta.store.layout import MASK_FOLDERS, folder_of
from medtta.store.migrations import upgrade_record
from medtta.store.results import ClassResult, Result
from medtta.store.state_file import read_description, read_tensors, write_state


@dataclass(frozen=True, slots=True)
class Record:
    """Written after a file's outputs, so a file with a record is finished."""

    result: Result
    version: str
    """Of the input file, as `Entry.version`."""
    outputs: dict[str, str] = field(default_factory=dict)
    """The checksum of each."""
    checksum: str = ""
    """Of the input file."""
    learned: int = 0
    """The picture's fingerprint, if an online method learned from it."""
    doubts: str = ""
    """What the reason says if the mask is abstained on, whatever the threshold."""
    grid: Grid = Grid()
    turn: Turn | None = None
    """What laid the picture upright, if it wasn't."""
    time: float = 0.0
    """When its run was started or, in the service, when it was processed."""
    class_doubts: dict[str, str] = field(default_factory=dict)
    """As `doubts`, for each of the result's classes."""

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Record:
        values = upgrade_record(values)
        turn = values.get("turn") and Turn(values["turn"]["transpose"], tuple(values["turn"]["flips"]))
        classes = {name: ClassResult(**it) for name, it in values["result"].get("classes", {}).items()}
        parsed: dict[str, Any] = {
            "result": Result(**values["result"] | {"classes": classes}),
            "grid": Grid(*values.get("grid", ())),
            "turn": turn,
        }
        return cls(**values | parsed)

    @property
    def masks(self) -> dict[str, str]:
        return {name: written for name, written in self.outputs.items() if folder_of(name) in MASK_FOLDERS}


@dataclass(frozen=True)
class Journal:
    folder: Path

    @classmethod
    def of(cls, run: Path, scanner: str) -> Journal:
        return cls(run / "work" / slug(scanner.casefold()))

    @classmethod
    def all_of(cls, run: Path) -> list[Journal]:
        return [cls(folder) for folder in sorted((run / "work").glob("*/"))]

    @property
    def state_file(self) -> Path:
        return self.folder / "state.safetensors"

    def carried_by_state(self) -> list[Record]:
        """An online method's state carries the record of its last picture, so that the two are saved as one."""
        last = self.state_file.exists() and read_description(self.state_file).progress.get("record")
        return [Record.from_json(last)] if last else []

    def records(self) -> Iterator[Record]:
        yield from self.carried_by_state()
        for path in self.folder.glob("*.jsonl"):
            with path.open() as lines:
                yield from (Record.from_json(json.loads(line)) for line in lines if line.endswith("}\n"))

    @contextmanager
    def appending(self, lasting_name: str = "") -> Iterator[Callable[[Record], object]]:
        """To a new file; or to the one of this name, which no other process may use, and then durably."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / f"{lasting_name or uuid.uuid4().hex}.jsonl").open("a", buffering=1) as file:
            file.write("!\n" * (file.tell() > 0 and not _ends_a_line(Path(file.name))))  # After a full disk
            yield lambda record: file.write(_line(record))
            if lasting_name:
                os.fsync(file.fileno())

    def keep_only(self, kept: Collection[Record]) -> None:
        """Drop every other record. The state keeps their fingerprints, so that none is learned from twice."""
        dropped = {record.learned for record in self.records()} - {record.learned for record in kept} - {0}
        settled = self.folder / "settled.jsonl"
        write_atomically(settled, "".join(map(_line, kept)), durable=True)
        if self.state_file.exists() and "record" in (state := read_description(self.state_file)).progress:
            learned = sorted(dropped.union(state.progress.get("learned", ())))
            state = replace(state, progress=state.progress | {"record": None, "learned": learned})
            write_state(self.state_file, state, read_tensors(self.state_file))
        for path in self.folder.glob("*.jsonl"):
            if path != settled:
                path.unlink()


def all_records(run: Path) -> dict[str, Record]:
    """By file."""
    return {record.result.file: record for journal in Journal.all_of(run) for record in journal.records()}


def _ends_a_line(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read() == b"\n"


def _line(record: Record) -> str:
    return json.dumps(record, default=_fields) + "\n"


def _fields(item: Any) -> dict[str, Any]:
    """`dataclasses.asdict` copies everything, and takes ten times as long."""
    return {name: getattr(item, name) for name in item.__dataclass_fields__}
