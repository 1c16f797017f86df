"""A run's memory of finished work, kept apart for each scanner so that workers never share a file."""

import json
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from medtta.io.atomic import write_atomically
from medtta.io.text import slug
from medtta.store.results import Result
from medtta.store.state_file import read_description, read_tensors, write_state


@dataclass(frozen=True, slots=True)
class Record:
    """Written after a file's outputs, so a file with a record is finished."""

    result: Result
    version: str
    outputs: tuple[str, ...] = ()
    learned: int = 0
    """The picture's fingerprint, if an online method learned from it."""

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Record":
        return cls(Result(**values["result"]), values["version"], tuple(values["outputs"]), values["learned"])


@dataclass(frozen=True)
class Journal:
    folder: Path

    @classmethod
    def of(cls, run: Path, scanner: str) -> "Journal":
        return cls(run / "work" / slug(scanner.casefold()))

    @classmethod
    def all_of(cls, run: Path) -> list["Journal"]:
        return [cls(folder) for folder in sorted((run / "work").glob("*/"))]

    @property
    def state_file(self) -> Path:
        return self.folder / "state.safetensors"

    def records(self) -> Iterator[Record]:
        # An online method's state carries the record of its last picture, so that the two are saved as one.
        if self.state_file.exists() and (last := read_description(self.state_file).progress.get("record")):
            yield Record.from_json(last)
        for path in self.folder.glob("*.jsonl"):
            with path.open() as lines:
                yield from (Record.from_json(json.loads(line)) for line in lines if line.endswith("}\n"))

    @contextmanager
    def appending(self) -> Iterator[Callable[[Record], object]]:
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / f"{uuid.uuid4().hex}.jsonl").open("a", buffering=1) as file:
            yield lambda record: file.write(_line(record))

    def keep_only(self, kept: Collection[Record]) -> None:
        """Drop every other record. The state keeps their fingerprints, so that none is learned from twice."""
        dropped = {record.learned for record in self.records()} - {record.learned for record in kept} - {0}
        settled = self.folder / "settled.jsonl"
        write_atomically(settled, "".join(map(_line, kept)), durable=True)
        if self.state_file.exists() and "record" in (state := read_description(self.state_file)).progress:
            progress = state.progress | {
                "record": None,
                "learned": sorted(dropped.union(state.progress.get("learned", ()))),
            }
            write_state(self.state_file, replace(state, progress=progress), read_tensors(self.state_file))
        for path in self.folder.glob("*.jsonl"):
            if path != settled:
                path.unlink()


def _line(record: Record) -> str:
    return json.dumps(asdict(record)) + "\n"
