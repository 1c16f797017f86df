"""Each scanner's state on its way from the state folder into a run, and back."""

import hashlib
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from medtta.io.text import digest
from medtta.store.history import History
from medtta.store.index import Index
from medtta.store.objects import add_object
from medtta.store.records import Scanner
from medtta.store.state_file import ScannerState, read_description, read_tensors, state_bytes
from medtta.store.state_folder import StateFolder

FEWEST_FOR_MEAN = 5


def add_tensors(run: Path, scanner: str, tensors: Mapping[str, Any]) -> str:
    """The object holds a hash of the scanner's name, so no two share one, and each can delete the one before."""
    content = state_bytes(ScannerState(digest(scanner.casefold())), tensors)
    return add_object(run, content, durable=True) if tensors else ""


def tensors_of(run: Path, name: str) -> dict[str, Any]:
    return read_tensors(run / name) if name else {}


def load_state(index: Index, name: str, identified_by: dict[str, str], folder: StateFolder | None) -> Scanner:
    """The run's own copy, which it takes from the state folder once."""
    with index.lock:
        known = index.scanner(name)
        scanner = replace(known, identified_by=identified_by) if known else _loaded(index, name, identified_by, folder)
        if scanner != known:
            index.put_scanner(scanner)
    return scanner


def reload_changed_states(index: Index, folder: StateFolder) -> None:
    """For a run that never ends: take a saved state anew if another run or a reset has changed it."""
    for it in index.scanners():
        if folder.revision(it.name) not in it.revisions:
            index.put_scanner(replace(_loaded(index, it.name, it.identified_by, folder), since=time.time()))
            index.note(_has_garbage=True)


def save_state(index: Index, name: str, history: History, folder: StateFolder) -> list[str]:
    """If the run has changed it, and no other run or reset has. Returns notes."""
    with index.lock:
        if (scanner := index.scanner(name)) is None:
            return []
        if (revision := folder.revision(name)) not in scanner.revisions:
            return [f"The saved state of {name} has changed since this run began, and was left as it is."]
        baseline = scanner.state.confidence or (history.baseline if history.count >= FEWEST_FOR_MEAN else None)
        scanner = replace(scanner, state=replace(scanner.state, confidence=baseline))
        state = replace(scanner.state, history=history)
        if (saved := _digest(scanner.tensors, state)) != scanner.saved:
            is_folder = "folder" in scanner.identified_by
            content = folder.content(name, state, tensors_of(index.run, scanner.tensors), is_folder=is_folder)
            written = hashlib.sha256(content).hexdigest()
            index.put_scanner(replace(scanner, revisions=[revision, written]))  # A kill may leave either.
            folder.save(name, content, is_folder=is_folder)
            index.put_scanner(replace(scanner, revisions=[written], saved=saved))
    return []


def _loaded(index: Index, name: str, identified_by: dict[str, str], folder: StateFolder | None) -> Scanner:
    if not (folder and (revision := folder.revision(name))):
        return Scanner(name, identified_by, ScannerState(name))
    state, tensors = read_description(folder.file(name)), add_tensors(index.run, name, read_tensors(folder.file(name)))
    return Scanner(name, identified_by, state, tensors, revisions=[revision], saved=_digest(tensors, state))


def _digest(tensors: str, state: ScannerState) -> str:
    return digest(repr((tensors, state)))
