"""medtta overwrites or deletes only a file that it wrote and that is unchanged since. Anything else is set aside."""

import json
import logging
import os
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from medtta.io.atomic import make_folder, write_atomically
from medtta.io.sources import checksum

SET_ASIDE = "set_aside"
LEDGER = ".medtta.written"
HELD_OPEN = (5, 32)
"""Windows' ERROR_ACCESS_DENIED and ERROR_SHARING_VIOLATION."""


def is_unchanged(path: Path, written: str) -> bool:
    """`written` is the checksum of what medtta wrote there, or several with spaces; empty where that isn't known."""
    return size_of(path) is not None and path.is_file() and checksum(path.read_bytes()) in written.split()


def size_of(path: Path) -> int | None:
    """None where there is nothing, or could be nothing."""
    try:
        return path.lstat().st_size
    except OSError:
        return None


def unused_name(folder: Path, name: str) -> str:
    path = PurePosixPath(name)
    return str(path.with_name(f"{uuid.uuid4().hex[:8]}-{path.name}")) if os.path.lexists(folder / name) else name


def set_aside(folder: Path, name: str) -> None:
    new_path = folder / unused_name(folder, f"{SET_ASIDE}/{name}")
    make_folder(new_path.parent)
    (folder / name).rename(new_path)


def write_own(folder: Path, name: str, content: bytes, earlier: str = "", *, durable: bool = False) -> str:
    """Write a file, first setting aside whatever is there unless it has the `earlier` checksum. Returns the new one."""
    path, written = folder / name, checksum(content)
    if size_of(path) and not path.is_dir() and not is_unchanged(path, f"{earlier} {written}"):
        set_aside(folder, name)
    write_atomically(path, content, durable=durable)
    return written


def set_aside_notes(folder: Path) -> list[str]:
    count = sum(not path.is_dir() for path in (folder / SET_ASIDE).rglob("*"))
    what = "edited, not written by this version, or outdated with no replacement"
    return [f"Files kept in {folder / SET_ASIDE} instead of being overwritten ({what}): {count}."] if count else []


@contextmanager
def _unless_held_open(path: Path) -> Iterator[None]:
    """Windows can't replace a file that Excel has open. No table is read back, so that needn't stop any work."""
    try:
        yield
    except PermissionError as error:
        if getattr(error, "winerror", None) not in HELD_OPEN or path.suffix != ".csv":
            raise
        logging.getLogger("medtta").warning(
            "%s is open in another program, so it is out of date. Close it, and run the same command again.", path
        )


class Ledger:
    """Writes a claimed folder's tables and pages, and remembers what it wrote."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def set_aside_if_edited(self, name: str) -> None:
        if size_of(self.folder / name) and not is_unchanged(self.folder / name, self._known().get(name, "")):
            set_aside(self.folder, name)

    def write(self, name: str, content: bytes | str) -> None:
        content = content.encode(errors="backslashreplace") if isinstance(content, str) else content
        if self._known().get(name) == (written := checksum(content)) and is_unchanged(self.folder / name, written):
            return
        with _unless_held_open(self.folder / name), self._changing(name, written) as earlier:
            write_own(self.folder, name, content, earlier, durable=True)

    def adopt(self, name: str) -> None:
        """Take a file for ours as it is."""
        with self._changing(name, checksum((self.folder / name).read_bytes())):
            pass

    def append(self, name: str, text: str) -> bool:
        """In constant time. False, with nothing done, if the file's length or time is not as we left it."""
        size, _, crc = (known := self._known()).get(name, "").partition("-")
        if " " in crc or size != str(size_of(self.folder / name)) or not known.items() >= self._time(name).items():
            return False
        more = text.encode(errors="backslashreplace")
        written = f"{int(size) + len(more)}-{zlib.crc32(more, int(crc, 16)):08x}"
        with suppress(PermissionError):  # Another program holds it open.
            with self._changing(name, written), (self.folder / name).open("ab", buffering=0) as file:
                file.write(more)
            return True
        return False

    @contextmanager
    def _changing(self, name: str, written: str) -> Iterator[str]:
        """Until the change is done, the file is ours with either content. Yields the earlier checksum."""
        known = self._known()
        earlier = known.get(name, "")
        write_atomically(self.folder / LEDGER, json.dumps(known | {name: f"{earlier} {written}"}), durable=True)
        yield earlier
        write_atomically(self.folder / LEDGER, json.dumps(known | {name: written} | self._time(name)), durable=True)

    def _time(self, name: str) -> dict[str, str]:
        return {f"time of {name}": str((self.folder / name).stat().st_mtime_ns)}

    def _known(self) -> dict[str, str]:
        return json.loads((self.folder / LEDGER).read_bytes()) if size_of(self.folder / LEDGER) else {}
