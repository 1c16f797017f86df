"""Opening a run folder: to read it, to change it, or to go on with its run."""

import json
import platform
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from medtta import __version__
from medtta.errors import MedttaError
from medtta.io.atomic import remove_partial_files
from medtta.io.text import now
from medtta.store.conversion.formats import FORMAT, KnownModel, check_format, is_replaced_by, is_same_model
from medtta.store.conversion.runs import convert_run, read_as_converted, remove_converted_files, retire_states
from medtta.store.folders import claim_folder, is_writable, read_marker
from medtta.store.index import Index
from medtta.store.layout import INDEX
from medtta.store.objects import remove_objects
from medtta.store.own_files import Ledger
from medtta.store.results import Flag, Run

MARKER = "run.json"
_LIBRARIES = ("torch", "monai", "numpy", "pydicom", "imagecodecs")


def open_run(run: str | Path) -> Run:
    """Read a finished run folder. Nothing is written."""
    with open_index(Path(run), with_masks=False) as index:
        return index.as_run(index.results())


def flagged(run: str | Path) -> list[Flag]:
    """The studies of a run that a person must look at, worst first."""
    with open_index(Path(run), with_masks=False) as index:
        return index.as_run(index.results(only_flagged=True)).flagged


def open_index(run: Path, *, to_change: bool = False, with_masks: bool = True) -> Index:
    """Of a finished run. One of an older format is converted only `to_change` it."""
    if not (run / MARKER).exists():
        raise MedttaError(f"{run} is not a run folder; `medtta adapt --out` makes one")
    if to_change and not is_writable(run):
        raise MedttaError(f"the run in {run} is read-only")
    if to_change and _marker(run)["format_version"] < FORMAT:
        with claim_folder(run, marker=MARKER, kind="run"):
            _opened(run, to_change=True).close()
    index = _opened(run, to_change=False, with_masks=with_masks)
    try:
        index.check_finished()
    except MedttaError:
        index.close()
        raise
    return index


def open_to_run(run: Path, model: KnownModel, state: Path | None, settings: Mapping[str, Any]) -> Index:
    """A folder that the caller has claimed: a new one, or one that was made with the same model and settings.

    The threshold and the classes that are needed only decide on masks. The service may also take other formats.
    """
    if not (run / MARKER).exists():
        first = {"format_version": FORMAT, "finished": False, "model_hash": model.hash, "settings": settings}
        Ledger(run).write(MARKER, json.dumps(first))
    with _opened(run, to_change=False, with_masks=False) as index:
        stored, earlier_state = index.fact("model_hash", model.hash), index.located("state")
        differing = [] if is_same_model(stored, model) or is_replaced_by(stored, model) else ["model"]
        has_moved = state and earlier_state and not Path(earlier_state).exists()
        if index.fact("started") and not has_moved and str(state) not in (str(earlier_state), index.fact("state")):
            differing.append("state")
        free = ("min_confidence", "classes", *["format"] * index.fact("served", False))
        fixed = {name: value for name, value in settings.items() if name not in free}
        if differing := differing + list(_differences(index.fact("settings", {}), fixed)):
            raise MedttaError(f"{run} holds a run with other settings ({', '.join(differing)}); choose a new --out")
    return _opened(run, to_change=True)


def begin(index: Index, model: KnownModel, judge: str, facts: dict[str, Any]) -> list[str]:
    """Mark the run as under way, with these `facts`. `judge` names whatever gives confidences. Returns notes."""
    is_resumed = not index.fact("finished", True)  # It is then the same batch of radiographs.
    versions = {"medtta": __version__, "python": platform.python_version()} | {it: version(it) for it in _LIBRARIES}
    with index.transaction():
        notes = retire_states(index) if is_replaced_by(index.fact("model_hash"), model) else []
        if (index.fact("versions", {}).get("medtta"), index.fact("classes")) != (__version__, facts["classes"]):
            index.mark_stale("TRUE")  # Their rows may read differently now.
        if index.fact("started") and not index.fact("ended"):
            index.note(_has_garbage=True)
        known = {"format_version": FORMAT, "finished": False, "model_hash": model.hash, "versions": versions}
        known["judge"] = judge if index.fact("judge", judge) == judge else "several"
        times = {"resumed": now()} if is_resumed else {"started": now(), "resumed": None}
        index.note(**known | times | {"ended": None} | facts)
    remove_partial_files(index.run)
    index.write_description()
    return notes


def collect_garbage(index: Index) -> None:
    """Delete the objects of results that were replaced, and what a killed process left. No task may be running."""
    with index.lock:
        if index.fact("_has_garbage"):
            remove_objects(index.run, but=index.objects())
            index.note(_has_garbage=False)


def _marker(run: Path) -> dict[str, Any]:
    marker = read_marker(run / MARKER, "format_version", "model_hash", "settings", "finished")
    check_format(marker["format_version"], run / MARKER)
    return marker


def _opened(run: Path, to_change: bool, with_masks: bool = True) -> Index:
    marker = _marker(run)
    if marker["format_version"] < FORMAT:
        if not to_change:
            return read_as_converted(run, marker, with_masks)
        convert_run(run, marker)
    elif "started" in marker and not (run / INDEX).exists():
        raise MedttaError(f"{run / INDEX} is missing, and it held the run's results and decisions; put it back")
    index = Index(run, run / INDEX)
    if to_change:
        remove_converted_files(index)
    return index


def _differences(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> Iterator[str]:
    """A setting that the stored run doesn't know of came with a later release, and is no difference."""
    for name, value in wanted.items():
        if name == "_target_":  # Its file may have moved, and the model's hash covers it.
            continue
        if isinstance(value, dict) and isinstance(stored.get(name), dict) and name != "polarity":
            yield from _differences(stored[name], value)
        elif stored.get(name, value) != value:
            yield name
