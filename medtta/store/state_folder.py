"""The folder behind `--state`: each scanner's state and the site's threshold, for one model and method."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from medtta.errors import MedttaError
from medtta.io.atomic import remove_partial_files, write_atomically
from medtta.io.text import digest, slug
from medtta.store.conversion.formats import FORMAT, KnownModel, check_format, is_replaced_by, is_same_model
from medtta.store.conversion.states import convert_state_folder, why_unknown
from medtta.store.folders import claim_folder, read_marker
from medtta.store.state_file import ScannerState, read_description, state_bytes

MARKER = "state.json"


@dataclass(frozen=True)
class HashOnly:
    """A model of which nothing is at hand but its hash."""

    hash: str


class StateFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.resolve()

    @contextmanager
    def claimed(self) -> Iterator[None]:
        with claim_folder(self.path, marker=MARKER, kind="state"):
            yield

    def check(self, model: KnownModel, method: str) -> None:
        """Refuse a folder that holds anything of another model or method."""
        held = self.description()
        if not (self.files() or held.get("calibration")):
            return
        if not (is_same_model(held["model_hash"], model) or is_replaced_by(held["model_hash"], model)):
            advice = why_unknown(held, model) or "use a new folder, or reset it"
            raise MedttaError(f"the state in {self.path} was made with another model; {advice}")
        if held["method"] != method:
            raise MedttaError(
                f"the state in {self.path} was made with method {held['method']}, not {method}; "
                "use a new folder, or reset it"
            )

    def fits(self, model: KnownModel) -> bool:
        """After `check`: whether its states are this model's, and not those of one that it has replaced."""
        return is_same_model(self.description()["model_hash"] or "", model)

    def bind(self, model: KnownModel, method: str) -> list[str]:
        """Tie the folder to a model and method, bringing it to today's format. Returns notes."""
        self.check(model, method)
        remove_partial_files(self.path)
        remove_partial_files(self.path / "scanners")
        held = self.description()
        notes = convert_state_folder(self.path / MARKER, held, self.files(), model)
        knows_more = (held["model_hash"] or "").startswith(model.hash)
        model_hash = held["model_hash"] if knows_more else model.hash
        self._describe(held | {"format_version": FORMAT, "model_hash": model_hash, "method": method})
        return notes

    def description(self) -> dict[str, Any]:
        if not (self.path / MARKER).exists():
            return {"format_version": FORMAT, "model_hash": None, "method": None}
        description = read_marker(self.path / MARKER, "format_version", "model_hash", "method")
        check_format(description["format_version"], self.path)
        return description

    def file(self, scanner: str) -> Path:
        anonymous = self._anonymous_file(scanner)
        return anonymous if anonymous.exists() else self.path / "scanners" / f"{slug(scanner.casefold())}.safetensors"

    def files(self) -> list[Path]:
        return sorted(self.path.glob("scanners/*.safetensors"))

    def content(self, scanner: str, state: ScannerState, tensors: Mapping[str, Any], *, is_folder: bool) -> bytes:
        """A folder may be named after a patient, so a scanner that `is_folder` is kept under a hash of its name."""
        return state_bytes(replace(state, scanner=anonymous_name(scanner) if is_folder else scanner), tensors)

    def save(self, scanner: str, content: bytes, *, is_folder: bool) -> None:
        earlier = self.file(scanner)
        write_atomically(path := self._anonymous_file(scanner) if is_folder else earlier, content, durable=True)
        if path != earlier:
            earlier.unlink(missing_ok=True)

    def revision(self, scanner: str) -> str:
        """Changes whenever the scanner's file does; empty when there is none."""
        if not (path := self.file(scanner)).exists():
            return ""
        status = path.stat()
        return _hash_of(path, status.st_ino, status.st_size, status.st_ctime_ns, status.st_mtime_ns)

    def store_calibration(self, calibration: dict[str, Any] | None) -> None:
        self._describe(self.description() | {"calibration": calibration})

    def note_served(self, runs: list[str]) -> None:
        self._describe(self.description() | {"served": runs})

    def _anonymous_file(self, scanner: str) -> Path:
        return self.path / "scanners" / f"{anonymous_name(scanner).replace(' ', '-')}.safetensors"

    def _describe(self, description: dict[str, Any]) -> None:
        if description != self.description():
            write_atomically(self.path / MARKER, json.dumps(description, indent=2), durable=True)


@lru_cache(1024)
def _hash_of(path: Path, *_: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def anonymous_name(scanner: str) -> str:
    return f"folder {digest(scanner.casefold())}"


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
        files = folder.files()
        if scanner is not None:
            files = [path for path in files if path == folder.file(scanner) or path.stem == scanner.replace(" ", "-")]
            if not files:
                raise MedttaError(f"{state} has no scanner {scanner!r}; `medtta state list` shows their names")
        for path in files:
            path.unlink()
        if scanner is None:
            folder.store_calibration(None)
    return len(files)
