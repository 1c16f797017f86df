"""One radiograph's outputs: masks on its own pixel grid, and what a reviewer sees."""

from pathlib import Path

import numpy as np

from medtta.engine.case import Case
from medtta.engine.masks import PROBABILITY_OF_LEVEL, Masks
from medtta.engine.runner import Segmentation
from medtta.imaging.turns import Turn
from medtta.io import masks as encoders
from medtta.io.inventory import Entry
from medtta.io.sources import read_source
from medtta.io.volumes import open_nifti
from medtta.report.preview import previews
from medtta.settings import Settings
from medtta.store.layout import NIFTI, PNG, PREVIEW, SEG, VIEW, Output

_SUFFIXES = {"png": PNG, "nifti": NIFTI, "seg": SEG}


def encoded(
    entry: Entry, source: Path, case: Case, made: Segmentation, masks: Masks, settings: Settings
) -> dict[Output, bytes]:
    """What `settings` ask for. The first of each folder is the one that results.csv names."""
    formats = [_SUFFIXES[name] for name in settings.format if name != "seg" or entry.format == "dicom"] or [PNG]
    usual = NIFTI if formats[0] == NIFTI else PNG

    def picture(suffix: str, values: np.ndarray) -> bytes:
        if suffix == PNG:
            return encoders.png(values)
        return encoders.nifti(values, entry.grid, open_nifti(read_source(source)) if entry.format == "nifti" else None)

    outputs = {
        f"masks{it}": _seg(source, case, made, masks) if it == SEG else picture(it, masks.mask) for it in formats
    }
    outputs[f"uncertain{usual}"] = picture(usual, masks.uncertain)
    if masks.structures:
        outputs[f"labelmaps{usual}"] = picture(usual, masks.labelmap)
    if settings.probabilities:
        table = PROBABILITY_OF_LEVEL if usual == NIFTI else np.rint(255 * PROBABILITY_OF_LEVEL).astype(np.uint8)
        outputs[f"probabilities{usual}"] = picture(usual, table[masks.levels])
    outputs[f"previews{PREVIEW}"], outputs[f"previews{VIEW}"] = previews(case, made, masks.structures)
    return outputs


def _seg(source: Path, case: Case, made: Segmentation, masks: Masks) -> bytes:
    from medtta.io.seg import Standing, new_seg  # highdicom is slow to import, and not a default output.

    classes = [(it.name, it.is_lung, mask) for it, mask in zip(masks.structures, masks.by_structure, strict=True)]
    standing: Standing = "accepted" if made.after.verdict.accepted else "abstained"
    turn = masks.turn if masks.turn != Turn() else None
    return new_seg(masks.mask, classes, source, standing, turn, case.has_heart_on_wrong_side)
