"""A segmentation on its file's own pixel grid."""

from collections.abc import Sequence
from functools import partial, reduce

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from medtta.imaging.entropy import UNCERTAIN_LOGIT
from medtta.imaging.labelmaps import as_labelmap
from medtta.imaging.measurements import Measured, measure
from medtta.imaging.turns import Turn
from medtta.models.structures import LUNGS, Structure

LEVELS_PER_LOGIT = 16
"""Logits are enlarged as bytes, which is several times as fast as floats. They span -8 to 8."""
PROBABILITY_OF_LEVEL = torch.sigmoid((torch.arange(256) - 127.5) / LEVELS_PER_LOGIT).numpy()


class Masks:
    """Of a prediction's `layers`. `turn` is what laid the file's pixels, of `shape`, upright."""

    def __init__(self, layers: Tensor, structures: Sequence[Structure], shape: tuple[int, int], turn: Turn) -> None:
        self.structures, self.shape, self.turn = structures, shape, turn
        self.levels = self._enlarged(layers[0])
        self.mask = self.levels >= 128
        """The lungs; or for a model without them, all its classes."""
        self._levels = [self._enlarged(it) for it in layers[1:]]
        self.by_structure = self._by_structure()
        if structures and not any(it.is_lung for it in structures):
            self.mask = reduce(np.logical_or, self.by_structure)

    @property
    def labelmap(self) -> np.ndarray:
        return as_labelmap(self.by_structure, [place for place, it in enumerate(self.structures) if it.is_lung])

    def measured(self) -> Measured:
        classes = {it.name: mask for it, mask in zip(self.structures, self.by_structure, strict=True)}
        return measure(classes or {LUNGS.name: self.mask}, {it.name: it.kind for it in self.structures}, self.turn)

    @property
    def uncertain(self) -> np.ndarray:
        """Where the model is unsure of the mask, or of any class that isn't part of it."""
        others = (levels for it, levels in zip(self.structures, self._levels, strict=True) if not it.is_lung)
        return reduce(np.logical_or, map(_is_uncertain, [self.levels, *others]))

    def _by_structure(self) -> list[np.ndarray]:
        """Together, the lung structures are exactly `mask`."""
        pairs = list(zip(self.structures, self._levels, strict=True))
        parts = [levels for structure, levels in pairs if structure.is_lung]
        best, masks, unclaimed = reduce(np.maximum, parts or [self.levels]), [], self.mask
        for structure, levels in pairs:
            if structure.is_lung:
                mask = unclaimed & (levels == best)
                unclaimed = unclaimed & ~mask
                masks.append(mask | (self.mask & (levels >= 128)) if structure.may_overlap else mask)
            else:
                lies_beside = parts and structure.is_known and not structure.may_overlap
                masks.append((levels >= 128) & ~self.mask if lies_beside else levels >= 128)
        return masks

    def _enlarged(self, logit: Tensor) -> np.ndarray:
        small = (self.turn.undo(logit) * LEVELS_PER_LOGIT + 128).clamp(0, 255).to(torch.uint8)
        (rows, columns), resize = self.shape, partial(F.interpolate, mode="bilinear", antialias=True)
        wide = resize(small[None, None].contiguous(), (len(small), columns))
        # PyTorch's kernel always works on four channels, so each four columns are passed off as one pixel.
        packed = F.pad(wide, (0, -columns % 4)).view(1, len(small), -1, 4).permute(0, 3, 1, 2)
        return resize(packed, (rows, packed.shape[-1])).permute(0, 2, 3, 1).reshape(rows, -1)[:, :columns].numpy()


def _is_uncertain(levels: np.ndarray) -> np.ndarray:
    margin = round(UNCERTAIN_LOGIT * LEVELS_PER_LOGIT)
    above = levels - np.uint8(128 - margin)  # Levels below the band wrap round.
    return np.less(above, 2 * margin, out=above.view(bool))
