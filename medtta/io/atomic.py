"""Writing files so that a half-written one never stands under its real name."""

import os
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

PARTIAL_SUFFIX = ".partial"


def write_atomically(path: Path, content: bytes | str, *, durable: bool = False) -> None:
    """Write beside `path`, then rename. `durable` also waits for the disk, for files that can't be made again."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        with partial.open("wb") as file:
            file.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
        if durable and os.name == "posix":  # The new name is in the folder, which is written apart.
            folder = os.open(path.parent, os.O_RDONLY)
            with suppress(OSError):  # Some network file systems can't.
                os.fsync(folder)
            os.close(folder)
    finally:
        partial.unlink(missing_ok=True)


def remove_partial_files(folder: Path, subfolders: Iterable[str]) -> None:
    """What a killed process was writing. No other may be writing there now."""
    name = f".{'[0-9a-f]' * 32}{PARTIAL_SUFFIX}"
    for pattern in (name, *(f"{subfolder}/**/{name}" for subfolder in subfolders)):
        for path in folder.glob(pattern):
            path.unlink()
