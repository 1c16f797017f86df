"""Labelled radiographs, held in memory for training."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from medtta.errors import MedttaError, NotRadiograph
from medtta.io.inventory import take_inventory
from medtta.io.labels import match_labels, read_mask
from medtta.io.radiograph import read_radiograph
from medtta.prior import unit_range
from medtta.training.trainer import Pairs


def load_pairs(images: Path, labels: Path, side: int) -> Pairs:
    """Every frontal chest under `images` with its label, squashed to `side`. One without a good label is an error."""
    root, entries = take_inventory(images, tags=())
    entries = [entry for entry in entries if not (isinstance(entry.problem, NotRadiograph) or entry.other_view)]
    if not entries:
        raise MedttaError(f"{images} holds no radiographs")
    matches = match_labels(labels, {entry.file: entry.sop_uid for entry in entries})
    if lacking := [entry.file for entry in entries if entry.file not in matches.labels]:
        why = matches.ambiguous.get(lacking[0], "no label matches")
        raise MedttaError(f"{len(lacking)} radiographs have no single label in {labels}, first {lacking[0]}: {why}")

    pictures, masks = [], []
    for entry in entries:
        try:
            radiograph, mask = read_radiograph(root / entry.file, 2 * side), read_mask(matches.labels[entry.file])
        except MedttaError as error:
            raise MedttaError(f"{entry.file} or its label: {error}") from None
        if mask.shape != radiograph.shape:
            raise MedttaError(f"the label of {entry.file} has shape {mask.shape}, not {radiograph.shape}")
        pictures.append(unit_range(_squashed(radiograph.pixels, side)))
        masks.append(_squashed(mask, side).half())
    return torch.cat(pictures), torch.cat(masks)


def hold_out(pairs: Pairs, share: float, seed: int) -> tuple[Pairs, Pairs]:
    """Split into training and validation."""
    images, lungs = pairs
    if len(images) < 2:
        raise MedttaError("training needs at least two labelled radiographs")
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(seed))
    count = min(max(round(share * len(images)), 1), len(images) - 1)
    return (images[order[count:]], lungs[order[count:]]), (images[order[:count]], lungs[order[:count]])


def _squashed(values: np.ndarray, side: int) -> Tensor:
    return F.interpolate(torch.from_numpy(values).float()[None, None], (side, side), mode="bilinear", antialias=True)
