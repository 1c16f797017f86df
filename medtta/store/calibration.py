"""Which threshold holds: the setting, or a stored calibration for as long as its promise does."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from medtta.io.text import digest
from medtta.settings import MIN_CONFIDENCE, Settings
from medtta.store.index import Index
from medtta.store.scanner_states import tensors_of
from medtta.store.state_file import masks_digest
from medtta.store.state_folder import StateFolder

_WITHOUT_EFFECT = ("format", "probabilities", "min_confidence", "scanner_tags")


def strictest_threshold(settings: Settings, folder: StateFolder | None) -> float:
    """A calibration that may have lapsed promises nothing, but is no reason to accept more."""
    return settings.min_confidence or max(MIN_CONFIDENCE, _calibration(folder).get("threshold", 0))


def thresholds_by_scanner(
    index: Index, scanners: Collection[str], settings: Settings, folder: StateFolder | None
) -> tuple[dict[str, float], list[str]]:
    """With notes. It can only be told after fitting, which may end a calibration."""
    thresholds, calibration = dict.fromkeys(scanners, strictest_threshold(settings, folder)), _calibration(folder)
    if not calibration or settings.min_confidence:
        return thresholds, []
    present, lapsed = conditions(index, scanners), defaultdict(list)
    for scanner in scanners:
        if why := _why_it_lapsed(calibration.get("conditions", {}), present, scanner):
            lapsed[why].append(scanner)
        else:
            thresholds[scanner] = calibration["threshold"]
    return thresholds, [
        f"The calibration has lapsed for {', '.join(names[:5])}{' and others' if names[5:] else ''}: {why}. "
        f"The threshold there is {thresholds[names[0]]:g}, with no guarantee; `medtta calibrate` gives a new one."
        for why, names in lapsed.items()
    ]


def conditions(index: Index, scanners: Iterable[str]) -> dict[str, Any]:
    """What made a run's masks and confidences. Scanners go by a hash, since a folder may name a patient."""
    settings = {name: value for name, value in index.fact("settings").items() if name not in _WITHOUT_EFFECT}
    known = filter(None, map(index.scanner, scanners))
    return {
        "judge": index.fact("judge"),
        "settings": digest(repr(sorted(settings.items()))),
        "states": {digest(it.name.casefold()): masks_digest(tensors_of(index.run, it.tensors)) for it in known},
    }


def _calibration(folder: StateFolder | None) -> dict[str, Any]:
    return (folder.description().get("calibration") if folder else None) or {}


def _why_it_lapsed(calibrated: Mapping[str, Any], present: Mapping[str, Any], scanner: str) -> str:
    """Empty where the calibration holds for this scanner. Both are `conditions`."""
    key = digest(scanner.casefold())
    if calibrated.get("judge") != present["judge"] or present["judge"] == "several":
        return "confidence is estimated differently now"
    if calibrated["settings"] != present["settings"]:
        return "the settings have changed"
    if key not in calibrated["states"]:
        return "no labelled radiograph was of this scanner"
    return (
        ""
        if calibrated["states"][key] == present["states"].get(key)
        else "the model has been adapted further to it since"
    )
