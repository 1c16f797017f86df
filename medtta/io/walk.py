"""Every file under a folder, at any depth."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from medtta.errors import FileProblem, MedttaError, NotRadiograph, Unreadable
from medtta.io.sources import is_archive, list_archive


def walk(root: Path, leave_out: Callable[[Path], bool] = lambda _: False) -> Iterator[tuple[str, FileProblem | None]]:
    """Paths relative to `root`. A folder that can't be entered comes with the reason.

    Links are followed last and each folder is entered once, so files keep their real names and loops end.
    """
    folders, links, entered = [""], list[str](), set()
    while folders or links:
        folder = (folders or links).pop()
        try:
            if (real := (root / folder).resolve()) in entered or (folder and real in root.resolve().parents):
                yield folder, NotRadiograph("a link to a folder that is already read, or that holds the input")
                continue
            entered.add(real)
            if folder and leave_out(real):
                continue
            with os.scandir(root / folder) as listing:
                children = sorted(listing, key=lambda child: child.name)
        except OSError as error:
            if not folder:
                raise MedttaError(f"can't read the folder {root}: {error.strerror}") from None
            yield folder, Unreadable(f"the folder can't be read: {error.strerror}")
            continue
        for child in children:
            name = f"{folder}/{child.name}" if folder else child.name
            if child.is_dir(follow_symlinks=False):
                folders.append(name)
            elif child.is_symlink() and os.path.isdir(child):  # noqa: PTH112
                links.append(name)
            else:
                yield from with_members(root, name)


def with_members(root: Path, name: str) -> Iterator[tuple[str, FileProblem | None]]:
    """A file, or for a zip archive the files in it."""
    if name.lower().endswith(".zip") and is_archive(root / name):
        yield from ((f"{name}/{member}".removesuffix("/"), problem) for member, problem in list_archive(root / name))
    else:
        yield name, None
