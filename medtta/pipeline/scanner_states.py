"""Each scanner's state on its way from the state folder into a run, and back."""

import time
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from medtta.store.history import History
from medtta.store.journal import Journal
from medtta.store.results import ScannerSummary
from medtta.store.state_file import ScannerState, masks_digest, read_description, read_tensors, write_state
from medtta.store.state_folder import StateFolder

FEWEST_FOR_MEAN = 5


def check_out(scanners: Iterable[str], run: Path, folder: StateFolder | None) -> None:
    """Give the run its own copy of each state, once, so that a resumed run goes on from what it first loaded."""
    for scanner in scanners:
        path = Journal.of(run, scanner).state_file
        if path.exists():
            continue
        if folder and (revision := folder.revision(scanner)):
            saved = folder.file(scanner)
            write_state(path, replace(read_description(saved), progress={"revision": revision}), read_tensors(saved))
        else:
            write_state(path, ScannerState(scanner), {}, durable=False)


def drop_if_outdated(scanner: str, run: Path, folder: StateFolder) -> None:
    """For a run that never ends: take the saved state anew if another run or a reset has changed it."""
    path = Journal.of(run, scanner).state_file
    if not path.exists():
        return
    state = read_description(path)
    if folder.revision(scanner) != state.progress.get("revision", "") and not _is_saved(path, folder.file(scanner)):
        path.unlink()
        check_out([scanner], run, folder)
        state = read_description(path)
        write_state(path, replace(state, progress=state.progress | {"since": time.time()}), read_tensors(path))


def check_in(summary: ScannerSummary, history: History, run: Path, folder: StateFolder) -> list[str]:
    """Save what the run learned, unless another run or a reset has changed the saved state since. Returns notes."""
    scanner, path = summary.scanner, Journal.of(run, summary.scanner).state_file
    if not path.exists():
        return []
    state, tensors = read_description(path), read_tensors(path)
    state = replace(
        state, confidence=state.confidence or (history.baseline if history.count >= FEWEST_FOR_MEAN else None)
    )
    if folder.revision(scanner) == state.progress.get("revision", ""):
        saved = replace(state, progress={}, history=history)
        folder.save(scanner, saved, tensors, is_folder="folder" in summary.identified_by)
    elif not _is_saved(path, folder.file(scanner)):
        return [f"The saved state of {scanner} has changed since this run began, and was left as it is."]
    write_state(path, replace(state, progress=state.progress | {"revision": folder.revision(scanner)}), tensors)
    return []


def _is_saved(own: Path, saved: Path) -> bool:
    """As after a kill between saving a state and noting that."""
    counts = {read_description(path).radiographs for path in (own, saved) if path.exists()}
    return saved.exists() and len(counts) == 1 and masks_digest(own) == masks_digest(saved)
