"""The folder behind `--state`: each scanner's state and the site's threshold, for one model and method."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from medtta.errors import MedttaError
from medtta.io.atomic import write_atomically
from medtta.io.text import slug
from medtta.store.folders import claim_folder, read_marker
from medtta.store.state_file import STATE_FORMAT, ScannerState, check_format, read_description, write_state

MARKER = "state.json"


class StateFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.resolve()

    @contextmanager
    def claimed(self) -> Iterator[None]:
        with claim_folder(self.path, marker=MARKER, kind="state"):
            yield

    def check(self, model_hash: str, method: str) -> None:
        """Refuse a folder that holds anything of another model or method."""
        held = self.description()
        if (self.files() or held.get("calibration")) and (held["model_hash"], held["method"]) != (model_hash, method):
            other = "another model" if held["model_hash"] != model_hash else f"method {held['method']}, not {method}"
            raise MedttaError(f"the state in {self.path} was made with {other}; use a new folder, or reset it")

    def bind(self, model_hash: str, method: str, **more: Any) -> None:
        self.check(model_hash, method)
        self._describe(self.description() | {"model_hash": model_hash, "method": method} | more)

    def description(self) -> dict[str, Any]:
        if not (self.path / MARKER).exists():
            return {"format_version": STATE_FORMAT, "model_hash": None, "method": None}
        description = read_marker(self.path / MARKER, "format_version", "model_hash", "method")
        check_format(description["format_version"], STATE_FORMAT, self.path)
        return description

    def threshold(self) -> float | None:
        return (self.description().get("calibration") or {}).get("threshold")

    def file(self, scanner: str) -> Path:
        return self.path / "scanners" / f"{slug(scanner.casefold())}.safetensors"

    def save(self, scanner: str, state: ScannerState, tensors: Mapping[str, Any]) -> None:
        write_state(self.file(scanner), state, tensors)

    def files(self) -> list[Path]:
        return sorted(self.path.glob("scanners/*.safetensors"))

    def revision(self, scanner: str) -> str:
        """Changes whenever the scanner's file does; empty when there is none."""
        path = self.file(scanner)
        return hashlib.sha256(path.read_bytes()).hexdigest() if path.exists() else ""

    def forget_calibration(self) -> None:
        self._describe(self.description() | {"calibration": None})

    def _describe(self, description: dict[str, Any]) -> None:
        write_atomically(self.path / MARKER, json.dumps(description, indent=2), durable=True)


def existing_state(state: str | Path) -> StateFolder:
    if not (Path(state) / MARKER).is_file():
        raise MedttaError(f"{state} is not a medtta state folder")
    return StateFolder(Path(state))


def list_state(state: str | Path) -> list[ScannerState]:
    """The scanners that a state folder knows."""
    return [read_description(path) for path in existing_state(state).files()]


def reset_state(state: str | Path, *, scanner: str | None = None) -> int:
    """Forget one scanner; or all of them, and the calibrated threshold. Returns how many were forgotten."""
    folder = existing_state(state)
    with folder.claimed():
        if scanner is not None and not folder.file(scanner).exists():
            raise MedttaError(f"{state} has no scanner {scanner!r}; `medtta state list` shows their names")
        files = folder.files() if scanner is None else [folder.file(scanner)]
        for path in files:
            path.unlink()
        if scanner is None:
            folder.forget_calibration()
    return len(files)
