"""One radiograph's files: masks on its own pixel grid, and what a reviewer sees."""

from pathlib import Path
from typing import Final

import numpy as np

from medtta.engine.case import Case
from medtta.engine.masks import PROBABILITY_OF_LEVEL, Masks
from medtta.imaging.turns import Turn
from medtta.io import masks as encoders
from medtta.io.inventory import Entry
from medtta.io.sources import read_source
from medtta.io.volumes import open_nifti
from medtta.report.preview import previews
from medtta.settings import Settings
from medtta.store.layout import folder_for, output_name


class Outputs:
    """Encodes what `settings` ask for.

    `files` maps paths in the run folder to their content, and `columns` are those of results.csv that name them.
    """

    def __init__(self, entry: Entry, source: Path, case: Case, masks: Masks, settings: Settings) -> None:
        self.entry, self.source, self.case, self.masks = entry, source, case, masks
        self.files: dict[str, bytes] = {}
        formats = [name for name in settings.format if name != "seg" or entry.format == "dicom"] or ["png"]
        self.is_nifti, accepted = formats[0] == "nifti", masks.segmentation.verdict.accepted

        paths = [self._add(folder_for("masks", accepted), kind, self._mask(kind, masks.mask)) for kind in formats]
        self.columns = {"mask": paths[0], "abstention_mask": self._add_picture("uncertain", masks.uncertain)}
        if masks.structures:
            self.columns["labelmap"] = self._add_picture(folder_for("labelmaps", accepted), masks.labelmap)
        if settings.probabilities:
            table = PROBABILITY_OF_LEVEL if self.is_nifti else np.rint(255 * PROBABILITY_OF_LEVEL).astype(np.uint8)
            self.columns["probabilities"] = self._add_picture(
                folder_for("probabilities", accepted), table[masks.levels]
            )
        preview, view = previews(case, masks.segmentation, masks.structures)
        self.columns["preview"] = self._add("previews", "preview", preview)
        self._add("previews", "view", view)

    def _add(self, folder: str, kind: str, content: bytes) -> str:
        self.files[name := output_name(folder, self.entry.file, kind)] = content
        return name

    def _add_picture(self, folder: str, values: np.ndarray) -> str:
        kind = "nifti" if self.is_nifti else "png"
        return self._add(folder, kind, self._mask(kind, values))

    def _mask(self, kind: str, values: np.ndarray) -> bytes:
        if kind == "seg":
            return self._seg()
        like = open_nifti(read_source(self.source)) if kind == self.entry.format == "nifti" else None
        return encoders.png(values) if kind == "png" else encoders.nifti(values, self.entry.grid, like)

    def _seg(self) -> bytes:
        from medtta.io.seg import new_seg  # highdicom is slow to import, and not a default output.

        masks, turn = self.masks, self.masks.turn if self.masks.turn != Turn() else None
        classes = [(it.name, it.is_lung, mask) for it, mask in zip(masks.structures, masks.by_structure, strict=True)]
        standing: Final = "accepted" if masks.segmentation.verdict.accepted else "abstained"
        return new_seg(masks.mask, classes, self.source, standing, turn, self.case.has_heart_on_wrong_side)
