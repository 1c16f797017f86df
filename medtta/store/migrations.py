"""The stored formats, and how format 1's content reads as today's. tests/format_1 holds what that release wrote."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from medtta.errors import MedttaError

FORMAT = 2
OLD_SHIPPED_MODEL = "481472aeaf7fd957391582d4628185ee79765db511929679909fd7ed1049e7f2"
OLD_DEFAULTS = {
    "auto": {"steps": 60},
    "itta": {"learning_rate": 0.02, "plain_learning_rate": 0.002, "pull": 0.05, "learned_loss": True},
}


class KnownModel(Protocol):
    @property
    def hash(self) -> str: ...
    @property
    def format_1_hash(self) -> str: ...
    @property
    def is_shipped(self) -> bool: ...


def check_format(found: Any, path: Path) -> None:
    if found not in range(1, FORMAT + 1):
        raise MedttaError(f"{path} has format version {found}, and this medtta reads up to {FORMAT}; upgrade medtta")


def is_same_model(stored: str, model: KnownModel) -> bool:
    """The plugin sees no preprocessing, so its hash is only the first part of a whole one."""
    return stored == model.format_1_hash or stored.startswith(model.hash) or model.hash.startswith(stored)


def is_replaced_by(stored: str, model: KnownModel) -> bool:
    """Whether it was made with the weights that format 1 shipped, and today's have taken their place."""
    return stored == OLD_SHIPPED_MODEL and model.is_shipped


def upgrade_record(values: dict[str, Any]) -> dict[str, Any]:
    """Format 1 kept no checksums, so its outputs are never taken to be unchanged."""
    if "taught" not in values:
        return values
    doubts = re.sub(r"(; )?expected Dice \S+ is under \S+$", "", values["result"]["reason"])
    outputs = dict.fromkeys(values["outputs"], "")
    return {
        "result": values["result"],
        "version": values["version"],
        "outputs": outputs,
        "learned": values["taught"],
        "doubts": doubts,
    }


def upgrade_progress(progress: dict[str, Any]) -> dict[str, Any]:
    return {"learned" if name == "taught" else name: value for name, value in progress.items()}


def upgrade_tensors(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Only `auto` differs. It keeps its trained weights and what it has seen, and goes on fitting from there."""
    if "learned" not in tensors:
        return dict(tensors)
    kept = {name: tensor for name, tensor in tensors.items() if name.startswith("student.") or name == "pictures"}
    return kept | {"seen": tensors["learned"][tensors["learned"] != 0]}


def upgrade_run_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """A run that left its method at the defaults goes on with today's."""
    return {name: value for name, value in settings.items() if name not in OLD_DEFAULTS or value != OLD_DEFAULTS[name]}
