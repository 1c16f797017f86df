"""Writing files so that a half-written one never stands under its real name."""

import os
import uuid
from contextlib import suppress
from pathlib import Path

PARTIAL_SUFFIX = ".partial"


def write_atomically(path: Path, content: bytes | str, *, durable: bool = False, private: bool = False) -> None:
    """Write beside `path`, then rename.

    Args:
        durable: also wait for the disk, for a file that can't be made again.
        private: for the owner's eyes only, for a file that names a patient.
    """
    make_folder(path.parent)
    partial = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, 0o600 if private else 0o666)) as file:
            give_to_folders_owner(partial)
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


def make_folder(folder: Path, mode: int = 0o777) -> None:
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(mode, exist_ok=True)
        give_to_folders_owner(folder)


def give_to_folders_owner(path: Path) -> None:
    """What `sudo medtta` adds to a service's folder must stay the service's to change."""
    if os.name == "posix" and os.geteuid() == 0 and (folder := path.parent.stat()).st_uid:
        with suppress(OSError):  # Some file systems have no owners.
            os.chown(path, folder.st_uid, folder.st_gid, follow_symlinks=False)


def remove_partial_files(folder: Path, at_any_depth: bool = False) -> None:
    """What a killed process was writing. No other may be writing there now."""
    for path in folder.glob(f"{'**/' * at_any_depth}.{'[0-9a-f]' * 32}{PARTIAL_SUFFIX}"):
        path.unlink()
