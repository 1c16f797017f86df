"""A run folder across interruptions and reruns: what still stands, and what must go."""

import json
import platform
import uuid
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from medtta import __version__
from medtta.errors import MedttaError
from medtta.io.atomic import PARTIAL_SUFFIX, write_atomically
from medtta.io.inventory import Entry
from medtta.io.text import output_stem
from medtta.store.journal import Journal, Record
from medtta.store.results import RUN_FORMAT, read_description

OUTPUT_FOLDERS = ("masks", "abstained", "uncertain", "probabilities", "abstained_probabilities", "previews")
SUFFIXES = {"png": ".png", "nifti": ".nii.gz", "seg": ".seg.dcm", "preview": ".jpg"}
_TABLES = ("results.csv", "flagged.csv", "report.html")
_EVALUATION = ("evaluation.csv", "evaluation_files.csv", "evaluation.json", "label_problems.csv")
_LIBRARIES = ("torch", "monai", "numpy", "pydicom", "imagecodecs")


class RunFolder:
    """Opens `path`, which the caller has claimed, and refuses it if it was made differently."""

    def __init__(self, path: Path, identity: dict[str, Any], threshold: float) -> None:
        self.path = path
        self.description = {"format_version": RUN_FORMAT, "threshold": threshold, "finished": False} | identity
        if (path / "run.json").exists():
            stored = read_description(path)
            if differing := list(_differences(stored, identity)):
                raise MedttaError(
                    f"{path} holds a run with other settings ({', '.join(differing)}); choose a new --out"
                )
            self.description = stored

    def check_input(self, root: Path, entries: Sequence[Entry]) -> None:
        """The input may move, but another input would replace this run's results."""
        if self.description.get("input", str(root)) != str(root):
            names = {(entry.file, entry.key) for entry in entries}
            records = [record for journal in Journal.all_of(self.path) for record in journal.records()]
            found = sum((record.result.file, record.version.rpartition("-")[2]) in names for record in records)
            if 2 * found < len(records):
                raise MedttaError(
                    f"{self.path} holds a run on another input, {self.description['input']}; choose a new --out"
                )

    def begin(self, root: Path, entries: Sequence[Entry]) -> dict[str, Record]:
        """Clear away whatever no longer holds. Returns the records of the files that are still done."""
        versions = {"medtta": __version__, "python": platform.python_version()} | {it: version(it) for it in _LIBRARIES}
        self.describe(finished=False, input=str(root), versions=versions)
        current = {entry.file: entry for entry in entries if not entry.problem}
        done: dict[str, Record] = {}
        for journal in Journal.all_of(self.path):
            kept = {it.result.file: it for it in journal.records() if self._stands(it, current.get(it.result.file))}
            journal.keep_only(kept.values())
            done |= kept
        moved = self._sweep({output for record in done.values() for output in record.outputs}, entries)
        for name in _TABLES + (_EVALUATION if moved or len(done) < len(current) else ()):
            (self.path / name).unlink(missing_ok=True)
        return done

    def describe(self, **more: Any) -> None:
        self.description |= more
        write_atomically(self.path / "run.json", json.dumps(self.description, indent=2), durable=True)

    def _stands(self, record: Record, entry: Entry | None) -> bool:
        """A failure may have been a passing one, so it is tried again."""
        return (
            entry is not None
            and record.result.status != "failed"
            and (record.version, record.result.scanner.casefold()) == (entry.version, entry.scanner.casefold())
            and all((path := self.path / output).exists() and path.stat().st_size for output in record.outputs)
        )

    def _sweep(self, standing: set[str], entries: Sequence[Entry]) -> bool:
        """Delete outputs that will be made again. Those of files that have left the input move to `removed`."""
        for partial in (*self.path.glob(f".*{PARTIAL_SUFFIX}"), *self.path.glob(f"work/*/.*{PARTIAL_SUFFIX}")):
            partial.unlink()
        stems, changed = {output_stem(entry.file) for entry in entries}, False
        for path in [path for folder in OUTPUT_FOLDERS for path in (self.path / folder).rglob("*")]:
            name = path.relative_to(self.path).as_posix()
            if name in standing or path.is_dir():
                continue
            changed, inner = True, name.partition("/")[2]
            if name.endswith(PARTIAL_SUFFIX) or any(
                inner.removesuffix(suffix) in stems for suffix in SUFFIXES.values()
            ):
                path.unlink()
            else:
                target = self.path / "removed" / name
                target.parent.mkdir(parents=True, exist_ok=True)
                path.rename(target.with_name(f"{uuid.uuid4().hex[:8]}-{target.name}") if target.exists() else target)
        return changed


def _differences(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> Iterator[str]:
    """A setting that the stored run doesn't know of came with a later release, and is no difference."""
    for name, value in wanted.items():
        if isinstance(value, dict) and isinstance(stored.get(name), dict) and name != "polarity":
            yield from _differences(stored[name], value)
        elif stored.get(name, value) != value:
            yield name
