"""`medtta.export`: one scanner's adapted model, as a bundle that runs in plain MONAI."""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from statistics import fmean

from torch.nn import functional as F

from medtta.anatomy.reference import load_reference
from medtta.engine.case import Case
from medtta.engine.runner import Runner, Segmentation, Snapshot
from medtta.errors import MedttaError
from medtta.imaging.dice import dice
from medtta.io.decoders import Decoders
from medtta.io.inventory import quiet_pydicom, read_entry
from medtta.io.sources import exists
from medtta.io.text import digest
from medtta.models.loading import Model, load_model
from medtta.models.upright import Upright
from medtta.pipeline.job import Job
from medtta.pipeline.worker import Opened, Worker, decoding
from medtta.progress import Progress, counted
from medtta.settings import Settings
from medtta.store.conversion.formats import is_same_model
from medtta.store.folders import claim_folder
from medtta.store.opening import open_index
from medtta.store.results import Result, Run
from medtta.store.scanner_states import tensors_of
from medtta.training.runnable import needs_medtta
from medtta.training.saving import MARKER, as_onnx, plain_config, save_bundle
from medtta.training.tuning import check_can_be_saved, tuned

MOST_RADIOGRAPHS = 160
FEWEST_RADIOGRAPHS = 5
HELD_OUT = 5
"""One in this many is not learned from, and shows what to expect."""
STEPS = 300
HARM = 0.005
MASK = ""
"""Stands for `masks/` among the classes' names."""
KEPT = "Fine-tuning did not improve the model, so the bundle holds its weights unchanged."
HARMED = "Fine-tuning would have harmed the {}, so the bundle holds the model's weights unchanged."


@dataclass(frozen=True)
class Export:
    """Each Dice is the one to expect, without labels, on the radiographs that were held out."""

    path: Path
    scanner: str
    learned_from: int
    held_out: int
    expected_dice: float
    expected_dice_of_run: float
    expected_dice_unadapted: float
    notes: list[str]
    classes: dict[str, tuple[float, float, float]]
    """For each class of a model that has several, or no lungs: unadapted, of this bundle, and of the run."""


def export(
    run: str | Path,
    *,
    scanner: str,
    out: str | Path,
    onnx: bool = False,
    model: str | Path | None = None,
    trust_model: bool = False,
    steps: int = STEPS,
    device: str | None = None,
    progress: Progress = lambda *_: None,
) -> Export:
    """Fit the run's model to `scanner` once more, without framing or per-image statistics, and write it to `out`.

    Args:
        onnx: also write models/model.onnx.
        model: where the run's model is now, if it has moved.
        steps: of four radiographs each.
    """
    with open_index(Path(run)) as index:
        finished, out = index.as_run(index.results()), Path(out)
        results = _results_of(finished, scanner)
        known = index.scanner(results[0].scanner) if results else None
        state = Snapshot.from_stored(tensors_of(index.run, known.tensors if known else ""))
        source, root, stored = model or index.located("model_source"), index.located("input"), index.fact("settings")
    if onnx and not find_spec("onnx"):
        raise MedttaError("--onnx needs the extra medtta[onnx]")
    if steps < 1:
        raise MedttaError(f"steps must be 1 or more, not {steps}")
    if not source:
        raise MedttaError(f"the run in {run} doesn't say where its model is; give it as --model")
    settings = Settings.load({name: it for name, it in stored.items() if name != "method_code"})
    if settings.has_own_method and not trust_model:
        raise MedttaError(f"the run's method is the Python in {settings.method}; add --trust-model if you trust it")
    loaded = load_model(source, trust_model=trust_model, settings=settings.model)
    if not is_same_model(finished.model_hash, loaded):
        raise MedttaError(f"{source} is not the model that made {run}; give that one as --model")
    check_can_be_saved(loaded)
    if onnx:
        as_onnx(loaded, loaded.network)  # To fail before the fitting

    job = Job(Path(root or ""), finished.path, settings, finished.threshold, device)
    with claim_folder(out, marker=MARKER, kind="bundle"), closing(Decoders(settings.worker_count)) as decoders:
        reference = load_reference(settings.reference, trust_model)
        worker = Worker(job, loaded, reference, decoding(job, loaded, decoders))
        read = _read(worker, results)
        held_out, learned = read[::HELD_OUT], [case for place, (_, case) in enumerate(read) if place % HELD_OUT]
        network = _fitted(worker, state, learned, steps, progress)
        cases = [case for _, case in held_out]
        of_run = _segmented(worker.runner, cases, worker)
        after, before = (_expected_dice(it, worker, cases, of_run) for it in (network, loaded.network))
        harmed = [name for name in after if name and after[name] < before[name] - HARM]
        if has_helped := fmean(after.values()) > fmean(before.values()) and not harmed:
            notes = _notes(loaded)
        else:
            network, after = loaded.network, before
            notes = [*_notes(loaded), HARMED.format(" and the ".join(harmed)) if harmed else KEPT]
        classes = {
            name: (before[name], after[name], fmean(it.after.assessed.classes[name].expected_dice for it in of_run))
            for name in after
            if name
        }
        about = {"made_by": "medtta export", "radiographs": len(learned) * has_helped, "expected_dice": after[MASK]}
        about |= {"expected_dice_by_class": {name: after[name] for name in classes}} if classes else {}
        save_bundle(out, loaded, network, about, onnx)
    stated = fmean(result.expected_dice_after or result.confidence or 0 for result, _ in held_out)
    return Export(
        out, results[0].scanner, len(learned), len(held_out), after[MASK], stated, before[MASK], notes, classes
    )


def _results_of(run: Run, scanner: str) -> list[Result]:
    """Its frontal chests that no person has rejected, in a shuffled order."""
    names = [summary.scanner for summary in run.scanners]
    exact = [name for name in names if name.casefold() == scanner.casefold()]
    if len(found := exact or [name for name in names if scanner.casefold() in name.casefold()]) != 1:
        raise MedttaError(f"{scanner!r} doesn't name one scanner of {run.path}, which has: {'; '.join(names[:12])}")
    chests = [it for it in run.results if it.scanner == found[0] and it.is_chest and it.review != "rejected"]
    return sorted(chests, key=lambda result: digest(result.file))


def _read(worker: Worker, results: Sequence[Result]) -> list[tuple[Result, Case]]:
    present = list(islice((it for it in results if exists(worker.job.root / it.file)), MOST_RADIOGRAPHS))
    with quiet_pydicom():
        entries = [replace(read_entry(worker.job.root, it.file, ()), scanner=it.scanner) for it in present]
        pairs = zip(counted("Reading: radiograph", present), worker.read(entries), strict=True)
        read = {it.case.fingerprint: (result, it.case) for result, it in pairs if isinstance(it, Opened)}
    if len(read) < FEWEST_RADIOGRAPHS:
        raise MedttaError(
            f"export needs {FEWEST_RADIOGRAPHS} frontal chests, and can read {len(read)} in {worker.job.root}"
        )
    return list(read.values())


def _fitted(worker: Worker, state: Snapshot, cases: Sequence[Case], steps: int, progress: Progress) -> Upright:
    """On the pseudo-labels of the run's method, in the state that the run left."""
    runner, size = worker.runner, cases[0].image.shape[-2:]
    runner.load(state)
    examples = []
    for case in counted("Making masks to learn from: radiograph", cases):
        if worker.settings.episode in ("image", "study"):  # Those leave no state.
            runner.learn([case])
        examples.append((F.interpolate(case.image[None], size), F.interpolate(runner.pseudo_labels(case), size)))
    return tuned(replace(worker.model, classes=runner.inferred_classes), examples, steps, worker.settings, progress)


def _segmented(runner: Runner, cases: Sequence[Case], worker: Worker) -> list[Segmentation]:
    made = [
        it for case in counted("Checking: radiograph", cases) for it in runner.segment([case], worker.job.threshold)
    ]
    if problem := next((it for it in made if isinstance(it, MedttaError)), None):
        raise MedttaError(f"the model can't be exported: {problem}")
    return [it for it in made if isinstance(it, Segmentation)]


def _expected_dice(
    network: Upright, worker: Worker, cases: Sequence[Case], of_run: Sequence[Segmentation]
) -> dict[str, float]:
    """Of the mask, and of each class.

    A network that has lost a class is sure of that, so one that the reference lacks is held against the run's.
    """
    classes = worker.runner.inferred_classes
    made = _segmented(Runner(network, classes, Settings(method="none"), worker.reference), cases, worker)
    expected = {MASK: fmean(it.after.assessed.expected_dice for it in made)}
    for place, structure in enumerate(classes.structures, 1):
        figures = []
        for own, runs in zip(made, of_run, strict=True):
            figure = (own if structure.is_known else runs).after.assessed.classes[structure.name].expected_dice
            apart = (
                0 if structure.is_known else 1 - float(dice(own.after.layers[place] > 0, runs.after.layers[place] > 0))
            )
            figures.append(max(1 - math.hypot(1 - figure, apart), 0))
        expected[structure.name] = fmean(figures)
    if not classes.has_lungs:
        expected[MASK] = fmean(expected[it.name] for it in classes.structures)
    return expected


def _notes(model: Model) -> list[str]:
    note = "This model's network or preprocessing is medtta's own, so the bundle needs medtta installed."
    return [note] * needs_medtta(plain_config(model))
