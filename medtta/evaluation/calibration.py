"""`medtta.calibrate`: a site's own threshold, with a guarantee."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from medtta.errors import MedttaError
from medtta.evaluation.predictions import of_run
from medtta.evaluation.promise import choose_threshold, why_not
from medtta.evaluation.sampling import in_proportion, is_sample
from medtta.evaluation.scoring import FAILURE_DICE, FAILURE_DICE_OF_KIND, Score, Scored, score_run
from medtta.io.headers import patients
from medtta.io.inventory import quiet_pydicom
from medtta.io.text import digest
from medtta.models.structures import Structure, named
from medtta.settings import MIN_CONFIDENCE
from medtta.store.calibration import conditions
from medtta.store.classes import class_kinds
from medtta.store.index import Index
from medtta.store.opening import open_index
from medtta.store.scanner_states import tensors_of
from medtta.store.state_folder import HashOnly, StateFolder


@dataclass(frozen=True)
class Calibration:
    """With probability `confidence`, at most `rate` of the masks accepted at `threshold` fail.

    A mask fails if its lungs are under `dice`, or any of `classes` is under its own Dice or is a false alarm.
    """

    threshold: float
    dice: float | None
    """None where the promise leaves the lungs out."""
    rate: float
    confidence: float
    labelled: int
    accepted: int
    failures: int
    notes: tuple[str, ...] = ()
    classes: dict[str, float] = field(default_factory=dict)


def calibrate(
    run: str | Path,
    *,
    labels: str | Path,
    state: str | Path,
    ignore: str | Path | None = None,
    dice: float = FAILURE_DICE,
    class_dice: str | Mapping[str, float] | None = None,
    rate: float = 0.05,
    confidence: float = 0.9,
    below_default: bool = False,
) -> Calibration:
    """Choose the lowest threshold that keeps the promise, and store it in `state` for later runs.

    The promise holds for radiographs drawn as the labelled ones were, so label a random sample. It lapses for a
    scanner whose state or settings change. Only `below_default` lets it accept masks that the default wouldn't.

    Args:
        class_dice: the Dice under which other classes fail, as `heart=0.85,clavicles=0.7`. By default, their kind's.
    """
    given = _parsed(class_dice)
    for name, value in (("dice", dice), ("rate", rate), ("confidence", confidence), *given.items()):
        if not 0 < value < 1:
            raise MedttaError(f"{name} must lie between 0 and 1, not {value}")
    with open_index(Path(run)) as index:
        results = index.results()
        scored = score_run(of_run(index, results), Path(labels), Path(ignore) if ignore else None)
        if lost := [it.file for it in scored.problems if it.kind == "edited"]:  # People edit the bad ones.
            raise MedttaError(
                f"the model's own mask of {lost[0]} is lost ({len(lost)} in all), and a promise can't rest on the "
                "others; run `medtta adapt` again, which makes them anew"
            )
        with_lungs, least, unlabelled = _promised(index, scored, dice, given)
        chests = {it.file for it in results if it.is_chest}
        cases = [it for it in scored.scores if least.keys() <= {*it.classes, *it.false_alarms} or it.file not in chests]
        asked = Calibration(0, dice if with_lungs else None, rate, confidence, 0, 0, 0, classes=least)
        notes = [f"{it.file}: {it.detail}" for it in scored.problems if it.kind != "missing"]
        notes += [f"{name} has no labels, so nothing is promised of it" for name in unlabelled]
        counted, left_out = _independent(index, cases, Counter(it.scanner for it in results if it.is_chest))
        calibration = replace(_calibrated(asked, counted, below_default, left_out), notes=(*left_out, *notes))
        _store(calibration, index, {case.scanner for case in cases}, StateFolder(Path(state)))
    return calibration


def _independent(index: Index, cases: Sequence[Score], sizes: Mapping[str, int]) -> tuple[list[Score], list[str]]:
    """Those that are like a fresh draw from the run's radiographs, with notes on the others."""
    fresh = [it for it in cases if not ((record := index.record(it.file)) and record.was_fitted_on)]
    shuffled = sorted(fresh, key=lambda it: digest(it.file))
    with quiet_pydicom():
        patient_of = patients(Path(index.located("input") or ""), {it.file: it.study_uid for it in shuffled})
        kept = single = [*{patient_of(it.file): it for it in shuffled}.values()]
    if single and is_sample(index, cases):
        files = in_proportion({it.file: it.scanner for it in single}, sizes)
        kept = [it for it in single if it.file in files]
    counts = {
        "that the model was adapted on": len(cases) - len(fresh),
        "of a patient who is already counted": len(fresh) - len(single),
        "of a scanner that the sample holds more than its share of": len(single) - len(kept),
    }
    return kept, [f"{count} of the labelled radiographs {why}" for why, count in counts.items() if count]


def _calibrated(asked: Calibration, cases: Sequence[Score], below_default: bool, left_out: list[str]) -> Calibration:
    def fails(case: Score) -> bool:
        return case.dice < (asked.dice or 0) or any(case.fails(*it) for it in asked.classes.items())

    confidences, failed = np.array([it.confidence for it in cases]), np.array([fails(it) for it in cases], bool)
    test = confidences, failed, asked.rate, asked.confidence, 0 if below_default else MIN_CONFIDENCE
    if (threshold := choose_threshold(*test)) is None:
        raise MedttaError(why_not(*test) + "".join(f". Not used: {it}" for it in left_out))
    accepted = confidences >= threshold
    return replace(
        asked,
        threshold=threshold,
        labelled=len(cases),
        accepted=int(accepted.sum()),
        failures=int(failed[accepted].sum()),
    )


def _parsed(class_dice: str | Mapping[str, float] | None) -> dict[str, float]:
    if not isinstance(class_dice, str):
        return dict(class_dice or {})
    try:
        return {name.strip(): float(value) for name, value in (it.split("=") for it in class_dice.split(","))}
    except ValueError:
        raise MedttaError(f"--class-dice takes pairs such as heart=0.85,clavicles=0.7, not {class_dice!r}") from None


def _promised(
    index: Index, scored: Scored, dice: float, given: Mapping[str, float]
) -> tuple[bool, dict[str, float], list[str]]:
    """Of the classes that the run needs: whether the lungs count, each other's least Dice, and those without labels."""
    kinds: dict[str, Any] = class_kinds(index) or {"lung": "lung"}
    structures = [Structure(0, name, kind) for name, kind in kinds.items()]
    needed = named(index.fact("settings").get("classes", ()), structures, "classes") or structures
    least = {it.name: dice if it.is_lung else FAILURE_DICE_OF_KIND[it.kind] for it in needed if it.name in scored.kinds}
    for name, value in given.items():
        least |= {it.name: value for it in named([name], structures, "--class-dice") if it.name in least}
    with_lungs = scored.has_lungs and any(it.is_lung for it in needed)
    if not (with_lungs or least):
        raise MedttaError(
            f"the labels hold none of the classes that the run needs: {', '.join(it.name for it in needed)}"
        )
    return with_lungs, least, [it.name for it in needed if it.name not in least and not (it.is_lung and with_lungs)]


def _store(calibration: Calibration, index: Index, scanners: Collection[str], folder: StateFolder) -> None:
    """With the states that were calibrated, where the folder has none for those scanners."""
    stored = {name: value for name, value in asdict(calibration).items() if name != "notes"}
    settings = index.fact("settings")
    with folder.claimed():
        folder.bind(HashOnly(index.fact("model_hash")), settings["method"])
        for it in filter(None, map(index.scanner, scanners)) if settings["episode"] == "never" else ():
            if not folder.revision(it.name):
                tensors, is_folder = tensors_of(index.run, it.tensors), "folder" in it.identified_by
                folder.save(
                    it.name, folder.content(it.name, it.state, tensors, is_folder=is_folder), is_folder=is_folder
                )
        folder.store_calibration(stored | {"conditions": conditions(index, scanners)})
