"""The chests that a model is tried on: drawn ones, which no scanner has spoiled, and a few of the user's."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, islice, zip_longest
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from medtta.anatomy.reference import Reference
from medtta.engine.case import put_right
from medtta.errors import MedttaError
from medtta.imaging.phantoms import chest
from medtta.io.decoders import in_child_process
from medtta.io.grid import Spacing
from medtta.io.inventory import Entry, quiet_pydicom
from medtta.io.radiograph import read_radiograph
from medtta.io.shrink import Shrink
from medtta.models.preprocessing import PROBE_SHAPE, PROBE_SPACING
from medtta.settings import Settings
from medtta.transforms.load import decoded_spacing

GRID = (128, 128)
MIN_SIDE = 768
MOST_TRIED = 60


@dataclass(frozen=True)
class Film:
    pixels: np.ndarray
    """Upright, from 0 to 255."""
    spacing: Spacing
    organs: Tensor
    """The reference's masks, as its `Examination` order them, on `GRID`."""


def _film(pixels: Tensor, spacing: Spacing, logits: Tensor) -> Film:
    return Film(pixels[0].numpy(), spacing, F.interpolate(logits[None], GRID, mode="bilinear")[0] > 0)


@lru_cache(2)
def drawn_films(reference: Reference) -> list[Film]:
    pictures = (
        torch.from_numpy(255 * chest(seed, PROBE_SHAPE)[0] ** gamma)[None] for seed, gamma in enumerate((1, 1.4))
    )
    return [_film(it, PROBE_SPACING, reference.examine(it).first_view) for it in pictures]


def sampled_films(
    root: Path, entries: Sequence[Entry], settings: Settings, reference: Reference, count: int
) -> list[Film]:
    """Frontal chests, from each scanner in turn."""
    by_scanner = defaultdict(list)
    for entry in sorted((it for it in entries if not (it.problem or it.other_view)), key=lambda it: it.key):
        by_scanner[entry.scanner].append(entry)
    films: list[Film] = []
    for entry in islice(filter(None, chain(*zip_longest(*by_scanner.values()))), MOST_TRIED):
        try:
            with quiet_pydicom():
                read = in_child_process(
                    read_radiograph, root / entry.file, Shrink(MIN_SIDE), settings.is_inverted(entry.scanner)
                )
        except MedttaError:
            continue
        examination, _, spacing = put_right(
            read.pixels, reference, decoded_spacing(entry, read), True, entry.is_mirrored
        )
        if not examination.refusal:
            films.append(_film(examination.picture, spacing or (1, 1), examination.first_view))
        if len(films) == count:
            break
    return films
