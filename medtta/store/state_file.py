"""One scanner's state as a file: safetensors, with its description as metadata."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy

from medtta.errors import MedttaError, one_line
from medtta.store.conversion.formats import FORMAT, check_format, upgrade_tensors
from medtta.store.history import History

_BOOKKEEPING = ("seen", "pictures", "monitor.")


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
    history: History = field(default_factory=History)

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> ScannerState:
        known = {it.name: values[it.name] for it in fields(cls) if it.name in values}
        return replace(cls(**known), history=History.from_json(values.get("history", {})))


def state_bytes(state: ScannerState, tensors: Mapping[str, Any]) -> bytes:
    """`tensors` are arrays, or PyTorch's on the CPU."""
    metadata = {"medtta": json.dumps({"format_version": FORMAT} | asdict(state))}
    arrays = {name: tensor.numpy() if hasattr(tensor, "numpy") else tensor for name, tensor in tensors.items()}
    return safetensors.numpy.save(arrays, metadata)


def read_description(path: Path) -> ScannerState:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            description = json.loads(file.metadata()["medtta"])
        check_format(description["format_version"], path)
        return ScannerState.from_json(description)
    except (safetensors.SafetensorError, OSError, LookupError, TypeError, ValueError) as error:
        raise MedttaError(
            f"the scanner state {path} is damaged ({one_line(error)}); delete it to start afresh"
        ) from None


def read_tensors(path: Path) -> dict[str, Any]:
    """As arrays, so that no command imports PyTorch for this."""
    read_description(path)
    return upgrade_tensors(safetensors.numpy.load_file(path))


def masks_digest(tensors: Mapping[str, Any]) -> str:
    """Of the part of a state that decides masks."""
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        if not name.startswith(_BOOKKEEPING):
            digest.update(name.encode() + tensor.tobytes())
    return digest.hexdigest()[:32]
