"""Masks, corrections and tensors: named by their content, written once and never moved."""

import hashlib
from collections.abc import Container
from contextlib import suppress
from pathlib import Path

from medtta.io.atomic import write_atomically
from medtta.store.layout import OBJECTS
from medtta.store.own_files import size_of

LOST = "lost"
"""Stands for an object that there is no copy of."""


def object_name(content: bytes) -> str:
    """Its path in the run folder. It has no suffix, so that no search for masks or DICOM files finds it."""
    digest = hashlib.sha256(content).hexdigest()
    return f"{OBJECTS}/{digest[:2]}/{digest[:24]}"


def add_object(run: Path, content: bytes, *, durable: bool = False, private: bool = False) -> str:
    if read_object(run, name := object_name(content)) is None:
        write_atomically(run / name, content, durable=durable, private=private)
    return name


def read_object(run: Path, name: str) -> bytes | None:
    """None if it is missing or damaged, as a power cut can leave one."""
    with suppress(FileNotFoundError):
        content = (run / name).read_bytes()
        return content if name == object_name(content) else None
    return None


def has_object(run: Path, name: str) -> bool:
    return bool(size_of(run / name))


def remove_objects(run: Path, but: Container[str]) -> None:
    """With whatever a killed process left half written. No other may be adding any now."""
    for folder, _, names in (run / OBJECTS).walk():
        for name in names:
            if f"{OBJECTS}/{folder.name}/{name}" not in but:
                (folder / name).unlink()
