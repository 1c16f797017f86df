"""`medtta.segment`: one radiograph in, its mask and verdict out. Nothing is written."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from pydicom import Dataset

from medtta.anatomy.reference import load_reference
from medtta.engine.masks import Masks
from medtta.engine.runner import Snapshot
from medtta.errors import MedttaError
from medtta.io.decoders import in_child_process
from medtta.io.inventory import Entry, entry_of_dataset, quiet_pydicom, read_entry
from medtta.io.radiograph import Radiograph, radiograph_of_array, radiograph_of_dataset, read_radiograph
from medtta.io.scanners import UNKNOWN, assign_scanners, tags_to_read
from medtta.models.loading import ModelSource, load_model
from medtta.models.preprocessing import Step
from medtta.pipeline.model_info import stamp_of
from medtta.pipeline.scan import Config
from medtta.pipeline.segmenter import Segmenter, class_results
from medtta.reasons import in_english, main_code
from medtta.settings import AutoSettings, Settings
from medtta.store.calibration import strictest_threshold
from medtta.store.measurements import cardiothoracic_ratio, measurement_rows
from medtta.store.records import Record, result_for
from medtta.store.results import ClassResult
from medtta.store.state_file import read_tensors
from medtta.store.state_folder import StateFolder, existing_state

MODELS_KEPT = 4
_one_at_a_time = threading.Lock()


@dataclass(frozen=True)
class Segmented:
    """Arrays are on the radiograph's own grid, rows first."""

    mask: np.ndarray
    """True in the lungs; or for a model without them, in any class. Use it only if `accepted`."""
    accepted: bool
    confidence: float
    """For lungs alone, the Dice to expect. Otherwise the lowest confidence of the classes that are needed."""
    reason: str
    """Why it wasn't accepted."""
    note: str
    uncertain: np.ndarray
    labelmap: np.ndarray | None
    """For a model with any class but the lungs as one, whose numbers `classes` names."""
    classes: dict[int, str]
    scanner: str
    used_state: bool
    """Whether `state` knew this scanner."""
    by_class: dict[str, ClassResult]
    """Each class's confidence, reason and expected Dice, by its name."""
    reason_code: str
    measurements: dict[str, dict[str, Any]]
    """For each class that is trusted, the columns of measurements.csv. Empty unless `accepted`."""
    cardiothoracic_ratio: float | None
    view: str
    """PA or AP, where the header says. An AP film magnifies the heart."""


def segment(
    radiograph: Any,
    *,
    model: ModelSource = None,
    preprocessing: Step | None = None,
    trust_model: bool = False,
    state: str | Path | None = None,
    scanner: str | None = None,
    config: Config = None,
    min_confidence: float | None = None,
    classes: str | Sequence[str] | None = None,
    device: str | None = None,
) -> Segmented:
    """Segment and judge a file, a pydicom Dataset, or an array of grey values as a viewer shows them.

    The model stays loaded for later calls, and no call depends on an earlier one.

    Args:
        state: a `--state` folder, which is only read. Without its scanner's state, a picture is adapted to alone.
        scanner: whose state to use; by default the header's scanner, or the file's folder.

    Raises:
        MedttaError: if the radiograph can't be read, or is none.

    Example:
        >>> result = medtta.segment("chest.dcm")
        >>> result.mask if result.accepted else result.reason
    """
    saved = existing_state(state) if state else None
    stored = saved.description() if saved else {}
    settings = Settings.load(config, min_confidence=min_confidence, classes=classes)
    if "method" not in settings.model_fields_set and ":" not in (method := stored.get("method") or ""):
        settings = Settings.load(settings, method=method or None)  # A state never has code run.
    key = settings.model_copy(
        update={"auto": AutoSettings.load(settings.auto, steps=0), "min_confidence": None}
    ).model_dump_json()
    with _one_at_a_time, quiet_pydicom():
        segmenter = _segmenter(model, preprocessing, trust_model, key, device, _version(model, settings))
        entry, pixels = _read(radiograph, scanner, segmenter, saved)
        case, runner = segmenter.case(entry, pixels), segmenter.runner
        if saved:
            saved.check(segmenter.model, settings.method)
        state_file = saved.file(entry.scanner) if saved and saved.fits(segmenter.model) else None
        used_state = bool(state_file and state_file.exists())
        runner.load(Snapshot.from_stored(read_tensors(state_file) if state_file and used_state else {}))
        if not used_state or runner.adapter.lacks_fit:
            runner.learn([case])
        (made,) = runner.segment([case], strictest_threshold(settings, saved))
    if isinstance(made, MedttaError):
        raise made
    masks, verdict = (
        Masks(made.after.layers, segmenter.model.structures, pixels.shape, case.correction.turn),
        made.after.verdict,
    )
    result = result_for(entry, "accepted", classes=class_results(made) if masks.structures else {})
    has_both_walls = made.after.assessed.examination.completeness.has_both_walls
    record = Record(result, "", trusts=made.after.trusts, measured=masks.measured(), has_both_walls=has_both_walls)
    return Segmented(
        masks.mask,
        verdict.accepted,
        verdict.confidence,
        in_english(verdict.reasons),
        made.note(case),
        masks.uncertain,
        masks.labelmap if masks.structures else None,
        {number: it.name for number, it in enumerate(masks.structures, 1)},
        entry.scanner,
        used_state,
        result.classes,
        main_code(verdict.reasons),
        {it["class"]: it for it in measurement_rows(record, None, result) if verdict.accepted},
        cardiothoracic_ratio(record, None, result) if verdict.accepted else None,
        entry.view,
    )


@lru_cache(MODELS_KEPT)
def _segmenter(
    model: ModelSource, preprocessing: Step | None, trusted: bool, settings_json: str, device: str | None, _: Any
) -> Segmenter:
    settings = Settings.model_validate_json(settings_json)
    loaded = load_model(model, preprocessing=preprocessing, trust_model=trusted, settings=settings.model)
    return Segmenter(loaded, load_reference(settings.reference, trusted), settings, device, each_thread=False)


def _version(model: ModelSource, settings: Settings) -> Any:
    """Changes when the model does, so that one that was trained further is loaded again."""
    if isinstance(model, str | Path | None):
        return stamp_of(model, settings)
    return tuple(float(it.double().sum()) for it in model.state_dict().values())


def _read(
    source: Any, scanner: str | None, segmenter: Segmenter, saved: StateFolder | None
) -> tuple[Entry, Radiograph]:
    tags, root = tags_to_read(segmenter.settings.scanner_tags), Path()
    if isinstance(source, str | Path):
        root = Path(source).absolute().parent
        entry = read_entry(root, Path(source).name, tags)
    else:
        entry = entry_of_dataset(source, tags) if isinstance(source, Dataset) else Entry("", scanner=UNKNOWN)
    if entry.problem:
        raise type(entry.problem)(f"{entry.file or 'the Dataset'}: {entry.problem}")
    chosen = bool(segmenter.settings.scanner_tags)
    assign_scanners(
        [entry], root, tags_chosen=chosen, table=None, is_known=lambda it: bool(saved and saved.file(it).exists())
    )
    entry.scanner = scanner or entry.scanner
    if scanner and saved and not saved.file(scanner).exists():
        raise MedttaError(f"{saved.path} has no scanner {scanner!r}; `medtta state list` shows their names")
    how = segmenter.model.preprocessing.shrink, segmenter.settings.is_inverted(entry.scanner)
    if isinstance(source, str | Path):
        return entry, in_child_process(read_radiograph, root / entry.file, *how)
    if isinstance(source, Dataset):
        return entry, in_child_process(radiograph_of_dataset, source, *how)
    return entry, radiograph_of_array(source, *how)
