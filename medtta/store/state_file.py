"""One scanner's state as a file: safetensors, with its description as metadata."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy

from medtta.errors import MedttaError, one_line
from medtta.io.atomic import write_atomically
from medtta.store.history import History
from medtta.store.migrations import FORMAT, check_format, upgrade_progress, upgrade_tensors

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
    progress: dict[str, Any] = field(default_factory=dict)
    """A run's own bookkeeping. Empty in a state folder."""
    history: History = field(default_factory=History)
    """In a run's own copy, as it was before that run."""


def write_state(path: Path, state: ScannerState, tensors: Mapping[str, Any], *, durable: bool = True) -> None:
    """`tensors` are arrays, or PyTorch's on the CPU."""
    metadata = {"medtta": json.dumps({"format_version": FORMAT} | asdict(state))}
    arrays = {name: tensor.numpy() if hasattr(tensor, "numpy") else tensor for name, tensor in tensors.items()}
    write_atomically(path, safetensors.numpy.save(arrays, metadata), durable=durable)


def read_description(path: Path) -> ScannerState:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            description = json.loads(file.metadata()["medtta"])
        check_format(description.pop("format_version"), path)
        state = ScannerState(**description | {"history": History.from_json(description.get("history", {}))})
    except (safetensors.SafetensorError, OSError, LookupError, TypeError, ValueError) as error:
        raise MedttaError(
            f"the scanner state {path} is damaged ({one_line(error)}); delete it to start afresh"
        ) from None
    return replace(state, progress=upgrade_progress(state.progress))


def read_tensors(path: Path) -> dict[str, Any]:
    """As arrays, so that no command imports PyTorch for this."""
    read_description(path)
    return upgrade_tensors(safetensors.numpy.load_file(path))


def masks_digest(path: Path) -> str:
    """Of the part of a state that decides masks."""
    digest = hashlib.sha256()
    for name, tensor in sorted(read_tensors(path).items()):
        if not name.startswith(_BOOKKEEPING):
            digest.update(name.encode() + tensor.tobytes())
    return digest.hexdigest()[:32]
