"""A segmentation on its file's own pixel grid."""

from collections.abc import Sequence
from functools import partial, reduce

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from medtta.engine.engine import Segmentation
from medtta.imaging.entropy import UNCERTAIN_LOGIT
from medtta.imaging.turns import Turn
from medtta.models.structures import Structure

LEVELS_PER_LOGIT = 16
"""Logits are enlarged as bytes, which is several times as fast as floats. They span -8 to 8."""
PROBABILITY_OF_LEVEL = torch.sigmoid((torch.arange(256) - 127.5) / LEVELS_PER_LOGIT).numpy()


class Masks:
    """`turn` is what laid the file's pixels, of `shape`, upright."""

    def __init__(
        self, segmentation: Segmentation, structures: Sequence[Structure], shape: tuple[int, int], turn: Turn
    ) -> None:
        self.segmentation, self.structures, self.shape, self.turn = segmentation, structures, shape, turn
        self.levels = self._enlarged(segmentation.lung_logit[0])
        self.lungs = self.levels >= 128
        self.by_structure = self._by_structure()

    @property
    def uncertain(self) -> np.ndarray:
        margin = round(UNCERTAIN_LOGIT * LEVELS_PER_LOGIT)
        above = self.levels - np.uint8(128 - margin)  # Levels below the band wrap round.
        return np.less(above, 2 * margin, out=above.view(bool))

    def _by_structure(self) -> list[np.ndarray]:
        """Together, the lung structures are exactly `lungs`."""
        pairs = list(zip(self.structures, map(self._enlarged, self.segmentation.structure_logits), strict=True))
        best = reduce(np.maximum, [levels for structure, levels in pairs if structure.is_lung] or [self.levels])
        masks, unclaimed = [], self.lungs
        for structure, levels in pairs:
            if structure.is_lung:
                mask = unclaimed & (levels == best)
                unclaimed = unclaimed & ~mask
                masks.append(mask | (self.lungs & (levels >= 128)) if structure.may_overlap else mask)
            else:
                masks.append(levels >= 128 if structure.may_overlap else (levels >= 128) & ~self.lungs)
        return masks

    def _enlarged(self, logit: Tensor) -> np.ndarray:
        small = (self.turn.undo(logit) * LEVELS_PER_LOGIT + 128).clamp(0, 255).to(torch.uint8)
        (rows, columns), resize = self.shape, partial(F.interpolate, mode="bilinear", antialias=True)
        wide = resize(small[None, None].contiguous(), (len(small), columns))
        # PyTorch's kernel always works on four channels, so each four columns are passed off as one pixel.
        packed = F.pad(wide, (0, -columns % 4)).view(1, len(small), -1, 4).permute(0, 3, 1, 2)
        return resize(packed, (rows, packed.shape[-1])).permute(0, 2, 3, 1).reshape(rows, -1)[:, :columns].numpy()
