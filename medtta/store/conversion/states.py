"""Older state folders. Their scanners' files are read as they are, and replaced only when a scanner learns more."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from medtta.io.atomic import write_atomically
from medtta.store.conversion.formats import KnownModel, is_loaded, is_replaced_by
from medtta.store.own_files import SET_ASIDE


def convert_state_folder(marker: Path, held: Mapping[str, Any], files: Sequence[Path], model: KnownModel) -> list[str]:
    """Before its marker gets today's format. One of format 1 is first copied, as a state folder of its own."""
    copy, is_replaced = marker.parent / SET_ASIDE / "format_1", is_replaced_by(held["model_hash"], model)
    for path in (*files, marker) if held["format_version"] == 1 or is_replaced else ():
        if not (copy / marker.name).exists():  # The marker goes last.
            write_atomically(copy / path.relative_to(marker.parent), path.read_bytes(), durable=True)
    if not is_replaced:
        return []
    for path in files:
        path.unlink()
    why = "The state was made with the earlier shipped model."
    return [f"{why} It is set aside in {copy}, and medtta adapts to its scanners again."]


def why_unknown(held: Mapping[str, Any], model: KnownModel) -> str:
    """Format 1's hash of a model takes its preprocessing, which the plugin doesn't see."""
    can_tell = held["format_version"] > 1 or is_loaded(model)
    return "" if can_tell else "if it is this model's, run `medtta adapt --state` on it once"
