"""`sync_views`: making the visible folders match the index. It can be run at any time, any number of times."""

import errno
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from medtta.errors import MedttaError, Unreadable
from medtta.io.atomic import remove_partial_files, write_atomically
from medtta.reasons import because
from medtta.store.approval import Approval
from medtta.store.contents import content_of
from medtta.store.database import as_text
from medtta.store.deliveries import note_withdrawals
from medtta.store.edits import decision_by_hand, mask_places
from medtta.store.index import Index
from medtta.store.layout import DICOM, REMOVED, suffix_of, view_name
from medtta.store.objects import has_object, object_name, read_object
from medtta.store.own_files import set_aside
from medtta.store.records import Record, without_mask
from medtta.store.rows import put_rows

BATCH = 500
NOTHING, EMPTY = "", "empty"
"""The content of a path without a file, and of one whose file a power cut has emptied."""
# Windows reports a path that is too long as missing, and a name that it forbids as invalid.
_ONE_FILES_FAULT = (errno.ENAMETOOLONG, errno.EEXIST, errno.ENOTDIR, errno.EISDIR, errno.ENOENT, errno.EINVAL)


class View(NamedTuple):
    picture: str
    content: str
    """An object, or `NOTHING`."""
    stamp: str | None
    """Its size and time. None while it is being changed, so that no half-done change passes for a person's."""


@dataclass
class _File:
    name: str
    record: Record | None
    shown: dict[str, View]
    found: dict[str, View] = field(default_factory=dict)
    """What each path holds on disk."""
    wanted: dict[str, str] = field(default_factory=dict)
    approval: Approval | None = None


def sync_views(index: Index, files: Iterable[str] = ()) -> int:
    """For these files, and for any whose results or decisions have changed. Returns how many that made.

    A person's edit of a mask becomes a decision first.
    """
    if (masks := index.run / "masks").is_symlink() and not masks.exists():
        raise MedttaError(f"{masks} is a link to a folder that is missing; is its drive mounted?")
    count = 0
    with index.lock:
        index.for_each("INSERT OR IGNORE INTO stale VALUES (?, 1)", [[file] for file in files])
        # Files that have left go first: where letter case doesn't count, a new name may be an old one.
        while batch := index.column("SELECT file FROM stale ORDER BY has_result LIMIT ?", BATCH):
            _sync(index, [_File(it, index.record(it), _shown(index, it)) for it in batch])
            count += len(batch)
    return count


def touched_files(index: Index) -> set[str]:
    """Those with a copy that isn't as `sync_views` left it."""
    run, touched, last = f"{index.run}{os.sep}", set(), ""
    while views := index.query("SELECT name, file, stamp FROM views WHERE name > ? ORDER BY name LIMIT 20000", last):
        touched |= {as_text(file) for name, file, stamp in views if stamp != _stamp(run + name)}
        last = views[-1][0]
    return touched


def _sync(index: Index, files: list[_File]) -> None:
    for file in files:
        file.found = {name: _found(index.run, name) for name in file.shown}
        _notice_edits(index, file)
    for file in files:
        _plan(index, file)
    changes = [(it, name) for it in files for name in it.found if _must_change(index.run, it, name)]
    index.for_each(
        "INSERT INTO views VALUES (?, ?, '', '', NULL) ON CONFLICT DO UPDATE SET stamp = NULL",
        [(name, file.name) for file, name in changes],
    )
    failures = {}
    for file, name in sorted(changes, key=lambda it: (bool(it[0].wanted.get(it[1])), it[1].startswith("masks/"))):
        try:
            _change(index, file, name)
        except OSError as error:
            if error.errno not in _ONE_FILES_FAULT:
                raise
            failures[file.name] = "its path is too long" if error.errno == errno.ENOENT else error.strerror
    with index.transaction():
        for table in ("views", "rows", "stale"):
            index.for_each(f"DELETE FROM {table} WHERE file = ?", [[it.name] for it in files])
        settled = (
            (name, it.name, it.record.picture if it.record else "", content, it.found[name].stamp)
            for it in files
            for name, content in it.wanted.items()
        )
        index.for_each("REPLACE INTO views VALUES (?, ?, ?, ?, ?)", settled)
        put_rows(index, (it.approval for it in files if it.approval))
        note_withdrawals(index, (it.approval for it in files if it.approval))
        for file in (it for it in files if it.name in failures):
            _fail(index, file, failures[file.name])


def _shown(index: Index, file: str) -> dict[str, View]:
    found = index.query("SELECT name, picture, content, stamp FROM views WHERE file = ?", file)
    return {name: View(*rest) for name, *rest in found}


def _notice_edits(index: Index, file: _File) -> None:
    if not (record := file.record):
        return
    settled = {
        name: it.content for name, it in file.shown.items() if it.stamp is not None and it.picture == record.picture
    }
    changed = {
        name: file.found[name].content
        for name in mask_places(record)
        if name in settled and file.found[name].content not in (settled[name], EMPTY)
    }
    if changed and (decision := decision_by_hand(index, record, changed, settled)):
        with index.transaction():
            index.add_decision(decision)
            index.for_each("UPDATE views SET stamp = NULL WHERE name = ?", [[name] for name in changed])


def _plan(index: Index, file: _File) -> None:
    if file.record:
        file.approval = index.approval(file.record)
        file.wanted = {view_name("masks", file.name, suffix_of(it)): NOTHING for it in file.record.masks}
        file.wanted |= {name: content_of(index, file.approval, it) for name, it in file.approval.copies.items()}
    if removed := index.record(file.name, is_removed=True):
        approval = index.approval(removed)
        file.wanted |= {f"{REMOVED}/{name}": content_of(index, approval, it) for name, it in approval.copies.items()}
    file.found |= {name: _found(index.run, name) for name in file.wanted.keys() - file.found.keys()}


def _must_change(run: Path, file: _File, name: str) -> bool:
    """A person's edit of anything but a mask stays, until the file has to be replaced."""
    wanted, found, shown = file.wanted.get(name, NOTHING), file.found[name].content, file.shown.get(name)
    is_mask = file.record and name in mask_places(file.record)
    is_their_edit = shown and shown.content == wanted and found and not is_mask and not _is_ours(run, file, name)
    return (found != wanted and not is_their_edit) or bool(shown and shown.stamp is None)


def _is_ours(run: Path, file: _File, name: str) -> bool:
    found = file.found[name].content
    return found == EMPTY or has_object(run, found) or (name in file.shown and found == file.shown[name].content)


def _change(index: Index, file: _File, name: str) -> None:
    run, path, wanted = index.run, index.run / name, file.wanted.get(name, NOTHING)
    if name in file.shown and file.shown[name].stamp is None:
        remove_partial_files(path.parent)
    if file.found[name].content == wanted:
        return
    if file.found[name].content and not _is_ours(run, file, name):
        set_aside(run, name)
    if content := wanted and read_object(run, wanted):
        write_atomically(path, content, private=name.endswith(DICOM))
    else:
        if file.found[name].content:
            path.unlink(missing_ok=True)
        _remove_empty_folders(run, name)
        if wanted:
            file.wanted[name] = NOTHING
            index.query("UPDATE results SET needs_redoing = 1 WHERE file = ?", file.name)
    file.found[name] = View("", wanted, _stamp(path))


def _fail(index: Index, file: _File, why: str | None) -> None:
    if file.record:
        index.put(without_mask(file.record, Unreadable(because("unwritable", why=why))))
    index.forget(file.name)


def _remove_empty_folders(run: Path, name: str) -> None:
    with suppress(OSError):
        for folder in Path(name).parents[: -1 if name.startswith(f"{REMOVED}/") else -2]:
            (run / folder).rmdir()


def _found(run: Path, name: str) -> View:
    if not (stamp := _stamp(run / name)) or (run / name).is_dir():
        return View("", NOTHING, stamp)
    content = (run / name).read_bytes()
    return View("", object_name(content) if content else EMPTY, stamp)


def _stamp(path: Path | str) -> str:
    try:
        status = os.stat(path)  # noqa: PTH116  Making a Path of each name would take longer than this does.
    except OSError as error:
        if error.errno in _ONE_FILES_FAULT:
            return ""
        raise
    return f"{status.st_size}-{status.st_mtime_ns}"
