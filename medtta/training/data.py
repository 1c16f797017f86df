"""Radiographs and their labels, held in memory for training."""

import re
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from medtta.anatomy.names import names_lung
from medtta.anatomy.reference import Reference, load_reference
from medtta.devices import threads_per_operation
from medtta.errors import MedttaError, NotRadiograph
from medtta.imaging.ranges import unit_range
from medtta.io.inventory import Entry, take_inventory
from medtta.io.labels.classes import ClassLabels
from medtta.io.labels.matching import match_labels
from medtta.io.labels.reading import LabelFile, Subject, better_flip, read_label
from medtta.io.radiograph import read_radiograph
from medtta.io.shrink import Shrink
from medtta.progress import counted
from medtta.training.recipe import TrainingSet

READING_THREADS = 2
"""Each one keeps the memory that its full-size pictures took, all through the training."""


@dataclass(frozen=True)
class Example:
    image: Tensor
    """(1, H, W), from 0 to 1."""
    labels: Tensor
    """(classes, H, W), from 0 to 1, and NaN where unlabelled."""
    repeats: float
    """How often it is shown in an epoch."""


def stacked(examples: Sequence[Example]) -> tuple[Tensor, Tensor]:
    """A batch's images and labels."""
    return torch.stack([it.image for it in examples]), torch.stack([it.labels for it in examples]).float()


def load_set(described: TrainingSet, data: Path, classes: Sequence[str], side: int) -> list[Example]:
    """Every frontal chest of a set, squashed to `side`. One that lacks a label which the set names is an error.

    Classes that name the same folder are told apart within its labels, or else by what they exclude or ignore.
    """
    root, entries = take_inventory(data / described.images, tags=())
    entries = [entry for entry in entries if not (isinstance(entry.problem, NotRadiograph) or entry.other_view)]
    if not entries:
        raise MedttaError(f"{data / described.images} holds no radiographs")
    folders = {folder for labels in described.labels.values() for folder in labels.model_dump().values() if folder}
    sharing = Counter(labels.masks for labels in described.labels.values())
    shared = next((folder for folder, count in sharing.items() if count > 1), None)
    names = [name for name, labels in described.labels.items() if labels.masks == shared]
    are_alike = len({described.labels[name].model_dump_json() for name in names}) < len(names)
    uids = {entry.file: entry.sop_uid for entry in entries}
    by_class = ClassLabels(data / shared, uids, names, [*filter(names_lung, names)]) if shared else None
    files = {folder: _label_files(data / folder, entries) for folder in sorted(folders)}
    lung_folder = described.labels["lung"].masks if "lung" in described.labels else None

    images = torch.empty(len(entries), 1, side, side)
    labels = torch.full((len(entries), len(classes), side, side), torch.nan, dtype=torch.half)
    reference = load_reference()

    def example(entry: Entry, image: Tensor, its_labels: Tensor) -> Example:
        try:
            radiograph = read_radiograph(root / entry.file, Shrink(2 * side))
            subject = Subject(radiograph.shape, entry.grid, entry.sop_uid)
            read = {folder: read_label(paths[entry.file], subject) for folder, paths in files.items()}
            masks = {folder: it.lungs() if folder == lung_folder else it.region for folder, it in read.items()}
            if lung_folder and (misplaced := _misplacement(masks[lung_folder], radiograph.pixels, reference)):
                raise MedttaError(misplaced)
            own = by_class.read(entry.file, subject) if by_class else {}
            if are_alike and not own:
                raise MedttaError(f"it doesn't tell the classes {', '.join(names)} apart, by name or by number")
        except MedttaError as error:
            raise MedttaError(f"{entry.file} or its label: {error}") from None
        image[:] = unit_range(_squashed(radiograph.pixels, side))
        for name, source in described.labels.items():
            if (mask := own.get(name) if own and name in names else masks[source.masks]) is None:
                continue
            mask = mask & ~masks[source.exclude] if source.exclude else mask
            label = _squashed(mask, side)
            if source.ignore:
                label[_squashed(masks[source.ignore], side) > 0] = torch.nan
            its_labels[classes.index(name)] = label
        return Example(image, its_labels, described.repeats)

    with threads_per_operation(1), ThreadPoolExecutor(READING_THREADS) as threads:
        examples = threads.map(example, entries, images, labels, buffersize=READING_THREADS)
        return list(counted("Reading: radiograph", examples, len(entries)))


def hold_out(examples: Sequence[Example], share: float, seed: int) -> tuple[list[Example], list[Example]]:
    """Split into training and validation."""
    if len(examples) < 2:
        raise MedttaError("training needs at least two labelled radiographs")
    order = torch.randperm(len(examples), generator=torch.Generator().manual_seed(seed))
    shuffled = [examples[place] for place in order]
    count = min(max(round(share * len(examples)), 1), len(examples) - 1)
    return shuffled[count:], shuffled[:count]


def mirror_order(classes: Sequence[str]) -> list[int]:
    """Each class's channel in a mirror image. Right and left change places, so a side is a side of the picture."""
    opposite = {"left": "right", "right": "left"}
    names = [name.lower() for name in classes]
    mirrored = [re.sub("(?<![a-z])(left|right)", lambda side: opposite[side[0]], name) for name in names]
    return [names.index(name) if name in names else channel for channel, name in enumerate(mirrored)]


def _misplacement(lungs: np.ndarray, pixels: np.ndarray, reference: Reference) -> str:
    """The reference network only checks which way round a label lies. Nothing of it is learned."""
    found = reference.examine(torch.from_numpy(pixels)[None])
    return "" if found.refusal else better_flip(lungs, found.mask_of_size(lungs.shape))


def _label_files(folder: Path, entries: Sequence[Entry]) -> dict[str, tuple[LabelFile, ...]]:
    matches = match_labels(folder, {entry.file: entry.sop_uid for entry in entries})
    if lacking := [entry.file for entry in entries if entry.file not in matches.labels]:
        why = (matches.missing | matches.ambiguous).get(lacking[0], "no label matches")
        raise MedttaError(f"{len(lacking)} radiographs have no single label in {folder}, first {lacking[0]}: {why}")
    return matches.labels


def _squashed(values: np.ndarray, side: int) -> Tensor:
    picture = torch.from_numpy(values).float()[None, None]
    return F.interpolate(picture, (side, side), mode="bilinear", antialias=True)[0, 0]
