"""What each file's header said last time, so that a rerun opens only the files that have changed."""

import json
import os
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from medtta import __version__
from medtta.errors import MedttaError, NotRadiograph, Unreadable
from medtta.io.grid import Grid
from medtta.io.inventory import Entry, read_entry
from medtta.io.text import digest
from medtta.store.conversion.formats import FORMAT
from medtta.store.database import Database, as_text
from medtta.store.folders import read_marker
from medtta.store.layout import INDEX

_OWN = ("study_uid", "sop_uid", "patient", "acquired", "key", "version")
_COMMON = (
    "format",
    "problem",
    "other_view",
    "is_mirrored",
    "spacing",
    "spacing_kind",
    "view",
    "grid",
    "tags",
    "has_dummy_device",
)


class Headers:
    def __init__(self, run: Path, tags: Sequence[str]) -> None:
        self._reader, self._new = digest(repr((__version__, tags)))[:8], list[tuple[str, str, str, str]]()
        self._unmet: dict[str, tuple[str, Entry]] = {}
        described = _described(run)
        self.scanners = {it["scanner"].casefold() for it in described.get("scanners", ())}
        """Those that the run knows, in lower case."""
        self._has_index = described.get("format_version") == FORMAT and (run / INDEX).exists()
        if self._has_index:
            with closing(Database(run / INDEX)) as index:
                self.scanners |= set(index.column("SELECT key FROM scanners"))
                for file, stamp, own, common in index.stream("SELECT * FROM headers"):
                    entry = Entry(as_text(file), **dict(zip(_OWN, json.loads(own), strict=True)), **_common(common))
                    self._unmet[entry.file] = stamp, entry

    @property
    def are_all_known(self) -> bool:
        return self._has_index and not self._new

    def read(self, root: Path, name: str, tags: Sequence[str]) -> Entry:
        """As `read_entry`. A file inside an archive, or one that fails, is always read."""
        stamp, (known_stamp, known) = "", self._unmet.pop(name, (None, None))
        with suppress(OSError):
            status = os.stat(f"{root}{os.sep}{name}")  # noqa: PTH116  Making a Path would take longer than this does.
            stamp = f"{self._reader}-{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"
        if known and stamp == known_stamp:
            return known
        entry = read_entry(root, name, tags)
        if stamp and not isinstance(entry.problem, Unreadable):
            own, common = (json.dumps([getattr(entry, it) for it in part], default=str) for part in (_OWN, _COMMON))
            self._new.append((name, stamp, own, common))
        return entry

    def keep(self, index: Database) -> None:
        index.for_each("DELETE FROM headers WHERE file = ?", [[name] for name in self._unmet])
        index.for_each("REPLACE INTO headers VALUES (?, ?, ?, ?)", self._new)
        self._unmet, self._new = {}, []


def _described(run: Path) -> dict[str, Any]:
    with suppress(MedttaError):  # Opening the run will say why.
        return read_marker(run / "run.json", "format_version", "model_hash")
    return {}


@lru_cache(1024)
def _common(stored: str) -> dict[str, Any]:
    """Most files of a scanner share these, in memory too."""
    values = dict(zip(_COMMON, json.loads(stored), strict=True))
    problem, spacing = values["problem"], values["spacing"]
    parsed = problem and NotRadiograph(problem), spacing and tuple(spacing), Grid(*map(tuple, values["grid"]))
    return values | dict(zip(("problem", "spacing", "grid"), parsed, strict=True))
