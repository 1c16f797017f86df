"""A stored calibration, and whether its promise holds for a run."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from medtta.io.text import digest
from medtta.store.journal import Journal
from medtta.store.state_file import masks_digest

_WITHOUT_EFFECT = ("format", "probabilities", "min_confidence", "scanner_tags")


def conditions(run: Path, description: Mapping[str, Any], scanners: Iterable[str]) -> dict[str, Any]:
    """What made a run's masks and confidences. Scanners go by a hash, since a folder may name a patient."""
    settings = {name: value for name, value in description["settings"].items() if name not in _WITHOUT_EFFECT}
    states = {scanner: Journal.of(run, scanner).state_file for scanner in scanners}
    return {
        "judge": description.get("judge", "format 1"),
        "settings": digest(repr(sorted(settings.items()))),
        "states": {digest(name.casefold()): masks_digest(path) for name, path in states.items() if path.exists()},
    }


def why_it_lapsed(calibrated: Mapping[str, Any], present: Mapping[str, Any], scanner: str) -> str:
    """Empty where the calibration holds for this scanner. Both are `conditions`."""
    key = digest(scanner.casefold())
    if calibrated.get("judge") != present["judge"] or present["judge"] == "several":
        return "confidence is estimated differently now"
    if calibrated["settings"] != present["settings"]:
        return "the settings have changed"
    if key not in calibrated["states"]:
        return "no labelled radiograph was of this scanner"
    return "" if calibrated["states"][key] == present["states"].get(key) else "its state has been fitted further since"
