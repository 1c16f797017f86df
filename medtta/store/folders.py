"""Taking an output folder for one process, without touching what isn't ours."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from medtta.errors import MedttaError
from medtta.io.atomic import PARTIAL_SUFFIX, give_to_folders_owner, make_folder
from medtta.store.own_files import LEDGER

LOCK = ".medtta.lock"
CHANGE_LOCK = ".medtta.tables"
_HARMLESS = (LOCK, CHANGE_LOCK, LEDGER, PARTIAL_SUFFIX, ".DS_Store", "Thumbs.db")


@contextmanager
def claim_folder(folder: Path, *, marker: str, kind: str) -> Iterator[None]:
    """Hold `folder`, which must be new, empty or hold `marker`. The lock goes with the process, however that ends."""
    try:
        if (folder / marker).exists():
            read_marker(folder / marker, "format_version")
        elif folder.exists() and (folder.is_file() or any(not it.name.endswith(_HARMLESS) for it in folder.iterdir())):
            raise MedttaError(f"{folder} is neither empty nor a medtta {kind} folder; choose another")
        make_folder(folder)
        lock = FileLock(folder / LOCK, timeout=0, on_acquired=lambda _: give_to_folders_owner(folder / LOCK))
        lock.acquire()
    except Timeout:
        raise MedttaError(f"another process is using the {kind} folder {folder}") from None
    except OSError as error:
        raise MedttaError(f"can't write to {folder}: {error.strerror}") from None
    try:
        yield
    finally:
        lock.release()


def change_lock(run: Path) -> BaseFileLock:
    """Held briefly by whatever changes a run's results or decisions, also while the service has claimed the folder."""
    return FileLock(
        run / CHANGE_LOCK, poll_interval=0.005, on_acquired=lambda _: give_to_folders_owner(run / CHANGE_LOCK)
    )


def is_writable(folder: Path) -> bool:
    return os.access(folder, os.W_OK)


def read_marker(path: Path, *keys: str) -> dict[str, Any]:
    """The JSON file that makes a folder ours. Another program's file of the same name lacks `keys`."""
    try:
        content = json.loads(path.read_bytes())
    except OSError, ValueError:
        content = None
    if not isinstance(content, dict) or not content.keys() >= set(keys):
        raise MedttaError(
            f"{path.parent} is not a medtta folder: its {path.name} is missing, damaged or another program's"
        )
    return content
