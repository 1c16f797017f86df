"""`medtta train --from`: a few labelled radiographs improve a model that exists."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from medtta.anatomy.organs import with_organs
from medtta.anatomy.reference import load_reference
from medtta.engine.case import Case
from medtta.errors import MedttaError, NotRadiograph
from medtta.imaging.dice import dice
from medtta.imaging.geometry import onto_input
from medtta.io.decoders import in_child_process
from medtta.io.inventory import Entry, quiet_pydicom, take_inventory
from medtta.io.labels.classes import ClassLabels
from medtta.io.labels.reading import Subject, better_flip
from medtta.io.radiograph import read_radiograph
from medtta.io.scanners import assign_scanners, tags_to_read
from medtta.models.loading import load_model
from medtta.models.upright import Upright
from medtta.pipeline.scan import Config
from medtta.pipeline.segmenter import Segmenter
from medtta.progress import Progress, counted
from medtta.settings import Settings
from medtta.store.folders import claim_folder
from medtta.training.saving import MARKER, save_bundle
from medtta.training.tuning import check_can_be_saved, tuned

FEWEST, MOST = 4, 500
HELD_OUT = 4
"""One patient in this many."""
STEPS = 120
SURE = 16.0
"""The logit that stands for a label."""


@dataclass(frozen=True)
class FineTuning:
    """Each Dice is on radiographs that were held out of a trial: of the lungs, or without them of all classes."""

    model: Path
    radiographs: int
    held_out: int
    dice_before: float
    dice_after: float

    @property
    def helped(self) -> bool:
        return self.dice_after > self.dice_before


def fine_tune_on_labels(
    source: str | Path,
    images: Path,
    labels: Path,
    out: Path,
    config: Config,
    trust_model: bool,
    device: str | None,
    steps: int | None,
    say: Callable[[str], object],
    progress: Progress,
) -> FineTuning:
    """A trial without some patients shows whether it helps. If so, all labels train the model that is written."""
    settings = Settings.load(config)
    model = load_model(source, trust_model=trust_model, settings=settings.model)
    check_can_be_saved(model)
    if Path(str(model.source)).is_relative_to(out.resolve()):
        raise MedttaError(f"{out} is, or holds, the model to start from; choose another --out")
    with claim_folder(out, marker=MARKER, kind="bundle"):
        with quiet_pydicom():
            patients = _examples_by_patient(Segmenter(model, load_reference(), settings, device), images, labels)
        held_out = [example for patient in patients[::HELD_OUT] for example in patient]
        learned = [example for place, patient in enumerate(patients) if place % HELD_OUT for example in patient]
        steps = steps or max(STEPS, 3 * (len(learned) + len(held_out)))

        def trained_on(examples: Sequence[tuple[Tensor, Tensor]]) -> Upright:
            return tuned(model, examples, steps, settings, lambda count, _: progress(count, 2 * steps))

        @torch.no_grad()
        def held_out_dice(network: Upright) -> float:
            lungs = model.classes.mask_channels(model.network.first_output)
            pairs = (
                (model.classes.mask_logit(network(image)), it[:, lungs].sum(1, keepdim=True))
                for image, it in counted("Checking: radiograph", held_out)
            )
            return fmean(float(dice(logit > 0, truth > 0.5)) for logit, truth in pairs)

        say(f"A trial on {len(learned)} radiographs, with {len(held_out)} held out")
        before, after = held_out_dice(model.network), held_out_dice(trained_on(learned))
        result = FineTuning(out, len(learned) + len(held_out), len(held_out), before, after)
        if result.helped:
            say(f"Training on all {result.radiographs}")
        about = {name: value for name, value in vars(result).items() if name != "model"}
        network = trained_on(learned + held_out) if result.helped else model.network
        save_bundle(out, model, network, {"made_by": "medtta train --from"} | about)
    return result


def _examples_by_patient(segmenter: Segmenter, images: Path, labels: Path) -> list[list[tuple[Tensor, Tensor]]]:
    """Radiographs without a label are left out, so a run's input and its corrected/ can be given as they lie."""
    root, entries = take_inventory(images, tags_to_read(segmenter.settings.scanner_tags))
    assign_scanners(entries, root, tags_chosen=bool(segmenter.settings.scanner_tags), table=None)  # For polarity
    entries = [entry for entry in entries if not isinstance(entry.problem, NotRadiograph)]
    uids, structures = {entry.file: entry.sop_uid for entry in entries}, segmenter.model.structures
    # Unlike in `evaluate`, an unknown class needs a label: taken for absent, it would be unlearned.
    lungs, findings = ([it.name for it in structures if it.kind == kind] for kind in ("lung", "finding"))
    classes = ClassLabels(labels, uids, [it.name for it in structures], lungs, findings)
    labelled = classes.shared.labels.keys() if classes.has_lungs else classes.files
    for file, why in classes.shared.ambiguous.items():
        raise MedttaError(f"{file} has no single label in {labels}: {why}")
    if len(labelled) > MOST:
        raise MedttaError(f"{len(labelled)} labels is past the limit of {MOST} for --from; train from a recipe")

    patients: dict[object, dict[int, tuple[Tensor, Tensor]]] = defaultdict(dict)
    seen = set[int]()
    wanted = sorted((it for it in entries if it.file in labelled), key=lambda it: it.key)
    for entry in counted("Reading: radiograph", wanted):
        try:
            case, example = _example(segmenter, root, entry, classes)
        except MedttaError as error:
            raise MedttaError(f"{entry.file} or its label: {error}") from None
        if case.fingerprint not in seen:
            patients[entry.patient or entry.study_uid or entry.file][case.fingerprint] = example
        seen.add(case.fingerprint)
    if len(seen) < FEWEST:
        raise MedttaError(
            f"--from needs {FEWEST} labelled radiographs or more, and {labels} has labels for {len(seen)} of {images}"
        )
    groups = [list(examples.values()) for examples in patients.values()]
    return (
        groups if len(groups) >= FEWEST else [[it] for group in groups for it in group]
    )  # One dummy ID may cover all.


def _example(
    segmenter: Segmenter, root: Path, entry: Entry, classes: ClassLabels
) -> tuple[Case, tuple[Tensor, Tensor]]:
    """The input, and its classes' probabilities. Whatever the label doesn't say stays as the model sees it."""
    model = segmenter.model
    radiograph = in_child_process(
        read_radiograph, root / entry.file, model.preprocessing.shrink, segmenter.settings.is_inverted(entry.scanner)
    )
    case, subject = segmenter.case(entry, radiograph), Subject(radiograph.shape, entry.grid, entry.sop_uid)
    image = F.interpolate(case.image[None], model.example.shape[-2:])

    def as_logit(mask: np.ndarray) -> Tensor:
        upright = torch.from_numpy(case.correction.turn.apply(mask).copy()).float()[None, None]
        share = F.adaptive_avg_pool2d(upright, (case.picture.shape[1], case.picture.shape[2]))
        on_input = onto_input(SURE * (2 * share - 1), case.placement, case.image.shape[-2:])
        return F.interpolate(on_input, image.shape[-2:]).to(image.device)

    label = classes.label(entry.file, subject)
    lungs = classes.lungs_in(entry.file, label) if label and classes.has_lungs else None
    if lungs is not None and not case.examination.refusal:
        upright = case.correction.turn.apply(lungs)
        if misplaced := better_flip(upright, case.examination.mask_of_size(upright.shape)):
            raise MedttaError(misplaced)
    with torch.no_grad():
        logits = model.network(image)
    logits = logits if model.classes.is_sigmoid(logits) else logits.log_softmax(1).clamp_min(-SURE / 2)
    masks = classes.read(entry.file, subject, label) if model.structures else {}
    if len(model.structures) > 1 and not classes.own_files:  # A label of the lungs alone says nothing of a finding.
        masks = {name: mask for name, mask in masks.items() if mask.any()}
    for structure in (it for it in model.structures if it.name in masks):
        logits[:, [structure.channel]] = as_logit(masks[structure.name])
    logits = logits if lungs is None else with_organs(model.classes, logits, as_logit(lungs))
    return case, (image, model.classes.probabilities(logits))
