"""Input files, on disk or inside a zip archive. A member's path is the archive's, continued."""

import io
import zipfile
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import IO

import imagecodecs

from medtta.errors import FileProblem, MedttaError, NotRadiograph, Unreadable
from medtta.io.limits import check_bytes


def open_source(path: Path) -> IO[bytes]:
    """Once it is known to be a regular file within the limit."""
    check_bytes(size_and_time(path)[0])
    if (archive := _archive_of(path)) is None:
        return path.open("rb")
    members, member = _member(archive, path)
    if member.flag_bits & 1:
        raise Unreadable("its archive needs a password; unpack it first")
    return members.open(member)


def read_source(path: Path) -> io.BytesIO:
    with open_source(path) as file:
        return io.BytesIO(file.read())


def size_and_time(path: Path) -> tuple[int, int]:
    """Bytes, and the time of the last change in nanoseconds."""
    if (archive := _archive_of(path)) is not None:
        return _member(archive, path)[1].file_size, archive.stat().st_mtime_ns
    status = path.stat()
    if not path.is_file():
        raise NotRadiograph("not a regular file")
    return status.st_size, status.st_mtime_ns


def checksum(content: bytes | memoryview) -> str:
    return f"{len(content)}-{imagecodecs.zlibng_crc32(content):08x}"


def is_archive(path: Path) -> bool:
    return path.suffix.lower() == ".zip" and not path.name.startswith("._") and path.is_file()


def list_archive(path: Path) -> Iterator[tuple[str, FileProblem | None]]:
    """Each member's name. One that could not be told from another, or that leads out, comes with the reason."""
    try:
        counts = Counter(name for name in _opened(path, path.stat().st_mtime_ns)[0].namelist() if name[-1:] != "/")
    except OSError, ValueError, NotImplementedError, zipfile.BadZipFile:
        yield "", Unreadable("named like a zip archive, but damaged or cut short")
        return
    if not counts:
        yield "", NotRadiograph("an empty zip archive")
    tidied = Counter(map(_tidy, counts.elements()))
    for name, count in tidied.items():
        if ".." in name.split("/") or not name:
            yield name, Unreadable("its name in the archive points outside the archive")
        else:
            yield name, Unreadable(f"its archive has {count} files of this name") if count > 1 else None


def _tidy(name: str) -> str:
    return "/".join(part for part in PurePosixPath(name.replace("\\", "/")).parts if part.strip("/"))


def _archive_of(path: Path) -> Path | None:
    return next(filter(is_archive, path.parents), None) if ".zip" in str(path).lower() else None


def _member(archive: Path, path: Path) -> tuple[zipfile.ZipFile, zipfile.ZipInfo]:
    members, by_name = _opened(archive, archive.stat().st_mtime_ns)
    if (name := path.relative_to(archive).as_posix()) not in by_name:
        raise Unreadable("it is no longer in its archive")
    return members, by_name[name]


@lru_cache(maxsize=4)
def _opened(archive: Path, modified: int) -> tuple[zipfile.ZipFile, dict[str, zipfile.ZipInfo]]:
    """Kept open, since reading the index again for each member would take quadratic time."""
    members = zipfile.ZipFile(archive)
    return members, {_tidy(member.filename): member for member in members.infolist()}


def exists(path: Path) -> bool:
    """Also inside an archive."""
    try:
        return bool(size_and_time(path))
    except OSError, MedttaError:
        return False
