"""One radiograph's files: masks on its own pixel grid, and a preview."""

from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from medtta.imaging.entropy import UNCERTAIN_LOGIT
from medtta.imaging.turns import Turn
from medtta.io import masks
from medtta.io.inventory import Entry
from medtta.io.sources import read_source
from medtta.io.text import output_stem
from medtta.io.volumes import open_nifti
from medtta.settings import Settings
from medtta.store.run_folder import SUFFIXES

LEVELS_PER_LOGIT = 16
"""Logits are enlarged as bytes, which is several times as fast as floats. They span -8 to 8."""


class Outputs:
    """Encodes what `settings` ask for. `files` maps paths in the run folder to their content."""

    def __init__(
        self, entry: Entry, source: Path, logit: Tensor, shape: tuple[int, int], settings: Settings, turn: Turn | None
    ) -> None:
        self.entry, self.source, self.settings = entry, source, settings
        self.logit, self.shape, self.turn = logit, shape, turn
        self.files: dict[str, bytes] = {}

    @cached_property
    def levels(self) -> np.ndarray:
        small = (self.logit * LEVELS_PER_LOGIT + 128).clamp(0, 255).to(torch.uint8)
        return F.interpolate(small[None], self.shape, mode="bilinear", antialias=True)[0, 0].numpy()

    def encode(self, accepted: bool) -> dict[str, str]:
        """Returns the columns of results.csv that name the files."""
        formats = [name for name in self.settings.format if name != "seg" or self.entry.format == "dicom"] or ["png"]
        image_format = "nifti" if formats[0] == "nifti" else "png"
        mask = self.levels >= 128
        paths = [
            self.add("masks" if accepted else "abstained", name, self._mask(name, mask, accepted)) for name in formats
        ]
        margin = round(UNCERTAIN_LOGIT * LEVELS_PER_LOGIT)
        uncertain = self.levels - np.uint8(128 - margin) < 2 * margin  # Levels below the band wrap round.
        columns = {
            "mask": paths[0],
            "abstention_mask": self.add("uncertain", image_format, self._mask(image_format, uncertain)),
        }
        if self.settings.probabilities:
            table = torch.sigmoid((torch.arange(256) - 127.5) / LEVELS_PER_LOGIT).numpy()
            as_png = image_format == "png"
            content = (
                masks.grey_png(np.rint(255 * table).astype(np.uint8)[self.levels])
                if as_png
                else self._nifti(table[self.levels])
            )
            columns["probabilities"] = self.add(
                "probabilities" if accepted else "abstained_probabilities", image_format, content
            )
        return columns

    def add(self, folder: str, kind: str, content: bytes) -> str:
        name = f"{folder}/{output_stem(self.entry.file)}{SUFFIXES[kind]}"
        self.files[name] = content
        return name

    def _mask(self, kind: str, mask: np.ndarray, accepted: bool = False) -> bytes:
        if kind == "seg":
            from medtta.io.seg import lung_seg  # highdicom is slow to import, and not a default output.

            return lung_seg(mask, self.source, accepted=accepted, turn=self.turn)
        return masks.mask_png(mask) if kind == "png" else self._nifti(mask.view(np.uint8))

    def _nifti(self, values: np.ndarray) -> bytes:
        return masks.nifti(
            values, self.entry.grid, open_nifti(read_source(self.source)) if self.entry.format == "nifti" else None
        )
