"""One radiograph's outputs: masks on its own pixel grid, and what a reviewer sees."""

from pathlib import Path

import numpy as np

from medtta.engine.case import Case
from medtta.engine.masks import PROBABILITY_OF_LEVEL, Masks
from medtta.engine.runner import Segmentation
from medtta.imaging.labelmaps import named_masks
from medtta.imaging.measurements import cropped
from medtta.imaging.turns import Turn
from medtta.io import masks as encoders
from medtta.io.decoders import in_child_process
from medtta.io.derived import Edition, Standing
from medtta.io.dicom_header import read_dicom
from medtta.io.inventory import Entry
from medtta.io.radiograph import read_radiograph
from medtta.io.shrink import Shrink
from medtta.io.sources import open_source, read_source
from medtta.io.volumes import open_nifti
from medtta.report.preview import previews
from medtta.settings import Settings
from medtta.store.layout import BACKGROUND, CROP, NIFTI, OVERLAY, PNG, PREVIEW, SEG, UNCROPPED, VIEW, Output

_SUFFIXES = {"png": PNG, "nifti": NIFTI, "seg": SEG}


def encoded(
    entry: Entry, source: Path, case: Case, made: Segmentation, masks: Masks, settings: Settings
) -> dict[Output, bytes]:
    """What `settings` ask for. The first of each folder is the one that results.csv names."""
    wanted = [name for name in settings.format if name in ("png", "nifti") or entry.format == "dicom"]
    formats = [_SUFFIXES[name] for name in wanted if name in _SUFFIXES] or [PNG]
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
    if "overlay" in wanted:
        outputs |= _overlay(source, settings.is_inverted(entry.scanner), case, made, masks)
    if "crop" in settings.format:
        outputs |= _crop(source, settings.is_inverted(entry.scanner), case, masks)
    outputs[f"previews{PREVIEW}"], outputs[f"previews{VIEW}"] = previews(case, made, masks.structures)
    return outputs


def _seg(source: Path, case: Case, made: Segmentation, masks: Masks) -> bytes:
    from medtta.io.seg import new_seg  # highdicom is slow to import, and not a default output.

    classes = [(it.name, it.is_lung, mask) for it, mask in zip(masks.structures, masks.by_structure, strict=True)]
    turn = masks.turn if masks.turn != Turn() else None
    return new_seg(masks.mask, classes, source, _standing(made), turn, case.has_heart_on_wrong_side)


def _overlay(source: Path, inverted: bool | None, case: Case, made: Segmentation, masks: Masks) -> dict[Output, bytes]:
    """The radiograph is decoded again, since the model's copy is too small to look at."""
    from medtta.io.overlay import SIDE, background, drawn

    picture = case.correction.put_right(
        in_child_process(read_radiograph, source, Shrink(3 * SIDE // 4), inverted).pixels
    )
    with open_source(source) as file:
        plain = background(read_dicom(file, pixels=False), picture, masks.mask, case.has_heart_on_wrong_side)
    lungs = [number for number, it in enumerate(masks.structures, 1) if it.is_lung]
    classes = named_masks(
        masks.mask, masks.labelmap if masks.structures else None, [it.name for it in masks.structures], lungs
    )
    upright = [(name, masks.turn.apply(mask)) for name, mask in classes]
    return {BACKGROUND: plain, f"overlays{OVERLAY}": drawn(plain, upright, Edition(_standing(made)))}


def _crop(source: Path, inverted: bool | None, case: Case, masks: Masks) -> dict[Output, bytes]:
    """Upright, at the file's own resolution. For a model without lungs, the reference finds them."""
    pixels = case.correction.put_right(in_child_process(read_radiograph, source, Shrink(), inverted).pixels)
    picture = (pixels + 0.5).clip(0, 255).astype(np.uint8)
    has_lungs = not masks.structures or any(it.is_lung for it in masks.structures)
    lungs = masks.turn.apply(masks.mask) if has_lungs else case.examination.mask_of_size((256, 256))
    return {UNCROPPED: encoders.png(picture, level=1), CROP: encoders.png(cropped(picture, lungs))}


def _standing(made: Segmentation) -> Standing:
    return "accepted" if made.after.verdict.accepted else "abstained"
