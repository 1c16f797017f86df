"""What each standing decision has done to a run's files, so that it can be finished or taken back after a crash."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from medtta.io.atomic import write_atomically
from medtta.io.text import digest
from medtta.store.layout import BEFORE_REVIEW
from medtta.store.own_files import move, remove_own, set_aside, size_of

_FOLDER = "work/applied"


@dataclass(frozen=True)
class Applied:
    """Saved before each step that it describes."""

    file: str
    decision: str = ""
    """Names the decision, once all of it is done."""
    moved: list[str] = field(default_factory=list)
    """What was moved to before_review/."""
    written: dict[str, str] = field(default_factory=dict)
    """The approved files, each with its checksum."""
    columns: dict[str, str] = field(default_factory=dict)
    """Of its row, which results.csv may not show yet."""

    @classmethod
    def read(cls, run: Path, file: str) -> Applied:
        path = _path(run, file)
        return cls(**json.loads(path.read_bytes())) if path.exists() else cls(file)

    @classmethod
    def all_of(cls, run: Path) -> Iterator[Applied]:
        return (cls(**json.loads(path.read_bytes())) for path in (run / _FOLDER).glob("*.json"))

    def save(self, run: Path) -> Applied:
        write_atomically(_path(run, self.file), json.dumps(asdict(self)), durable=True)
        return self

    def without_approved_files(self, run: Path) -> Applied:
        """They are copies, so only one that a person has edited needs keeping."""
        if not (self.decision or self.written):
            return self
        replace(self, decision="").save(run)
        for name, written in self.written.items():
            remove_own(run, name, written)
        return replace(self, decision="", written={}).save(run)

    def with_moved(self, run: Path, names: list[str]) -> Applied:
        present = [name for name in names if size_of(run / name) is not None]
        applied = replace(self, moved=sorted({*self.moved, *present})).save(run)
        for name in present:
            _move_over(run, name, f"{BEFORE_REVIEW}/{name}")
        return applied

    def withdraw(self, run: Path) -> None:
        """Leave the files as they were before any decision."""
        for name in self.without_approved_files(run).moved:
            if size_of(run / BEFORE_REVIEW / name) is not None:
                _move_over(run, f"{BEFORE_REVIEW}/{name}", name)
        if self.columns or self.moved or self.written:
            replace(self, decision="", moved=[], written={}, columns={}).save(run)


def _move_over(run: Path, name: str, new_name: str) -> None:
    if size_of(run / new_name) is not None:
        set_aside(run, new_name)
    move(run, name, new_name)


def _path(run: Path, file: str) -> Path:
    return run / _FOLDER / f"{digest(file)}.json"
