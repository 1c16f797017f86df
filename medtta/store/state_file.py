"""One scanner's state as a file: safetensors, with its description as metadata."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy

from medtta.errors import MedttaError, one_line
from medtta.io.atomic import write_atomically

STATE_FORMAT = 1


@dataclass(frozen=True)
class ScannerState:
    """What a state file says of itself. No pixels and nothing of a patient."""

    scanner: str
    radiographs: int = 0
    """How many it has learned from."""
    adapted: bool = False
    account: str = "Not adapted: no radiograph to learn from."
    confidence: float | None = None
    """The scanner's mean confidence when the state was first saved."""
    progress: dict[str, Any] = field(default_factory=dict)
    """A run's own bookkeeping. Empty in a state folder."""


def write_state(path: Path, state: ScannerState, tensors: Mapping[str, Any], *, durable: bool = True) -> None:
    metadata = {"medtta": json.dumps({"format_version": STATE_FORMAT} | asdict(state))}
    write_atomically(
        path,
        safetensors.numpy.save({name: tensor.numpy() for name, tensor in tensors.items()}, metadata),
        durable=durable,
    )


def read_description(path: Path) -> ScannerState:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            description = json.loads(file.metadata()["medtta"])
        check_format(description.pop("format_version"), STATE_FORMAT, path)
        return ScannerState(**description)
    except (safetensors.SafetensorError, OSError, LookupError, TypeError, ValueError) as error:
        raise MedttaError(
            f"the scanner state {path} is damaged ({one_line(error)}); delete it to start afresh"
        ) from None


def read_tensors(path: Path) -> dict[str, Any]:
    """As PyTorch tensors. Only this imports PyTorch."""
    with safetensors.safe_open(path, "pt") as file:
        return {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118


def check_format(found: Any, supported: int, path: Path) -> None:
    if found != supported:
        raise MedttaError(f"{path} has format version {found}, and this medtta reads {supported}; upgrade medtta")
