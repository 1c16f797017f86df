"""`Clahe`: contrast-limited adaptive histogram equalisation, with the parameters that OpenCV gives it."""

from collections.abc import Sequence

import numpy as np
import torch
from monai.config import KeysCollection
from monai.transforms import Transform
from monai.utils import convert_to_dst_type
from torch import Tensor
from torch.nn import functional as F

from medtta.transforms.dictionary import EachKey

__all__ = ["Clahe", "Clahed"]

LEVELS = 256


class Clahe(Transform):
    """Equalise each channel of a (C, H, W) picture, in 256 levels from black to white of `value_range`.

    Most models that need it were trained with OpenCV's. scikit-image's lays its tiles and clips in other ways.

    Args:
        clip_limit: the most pixels that a level of a tile keeps, in times the mean.
        tiles: along each side.
    """

    def __init__(self, clip_limit: float = 2.0, tiles: int = 8, value_range: Sequence[float] = (0, 255)) -> None:
        self.clip_limit, self.tiles, self.value_range = clip_limit, tiles, tuple(value_range)

    def __call__(self, data: Tensor) -> Tensor:
        black, white = self.value_range
        step = (white - black) / (LEVELS - 1)
        levels = ((torch.as_tensor(data).as_subclass(Tensor).cpu() - black) / step).round().clamp(0, LEVELS - 1)
        equalised = torch.stack([self._equalised(it) for it in levels.long().numpy()])
        return convert_to_dst_type(black + step * equalised, data, dtype=torch.float32)[0]

    def _equalised(self, levels: np.ndarray) -> Tensor:
        height, width = levels.shape
        is_whole = not (height % self.tiles or width % self.tiles)
        tile = [side // self.tiles + (not is_whole) for side in levels.shape]  # OpenCV pads both sides, or neither.
        padded = np.pad(levels, ((0, tile[0] * self.tiles - height), (0, tile[1] * self.tiles - width)), "reflect")
        tiles = padded.reshape(self.tiles, tile[0], self.tiles, tile[1]).swapaxes(1, 2).reshape(self.tiles**2, -1)
        curves = torch.from_numpy(np.stack([self._curve(it) for it in tiles], 1)).float()
        # Each pixel looks its level up in the curves of the four nearest tiles.
        rows, columns = torch.meshgrid(torch.arange(height) + 0.0, torch.arange(width) + 0.0, indexing="ij")
        places = [columns / padded.shape[1], rows / padded.shape[0], (torch.from_numpy(levels) + 0.5) / LEVELS]
        grid = 2 * torch.stack(places, -1)[None, None] - 1
        table = curves.reshape(1, 1, LEVELS, self.tiles, self.tiles)
        return F.grid_sample(table, grid, padding_mode="border", align_corners=False)[0, 0, 0].round()

    def _curve(self, tile: np.ndarray) -> np.ndarray:
        counts = np.bincount(tile, minlength=LEVELS).clip(max=max(int(self.clip_limit * tile.size / LEVELS), 1))
        to_each, left = divmod(tile.size - int(counts.sum()), LEVELS)
        counts[:: LEVELS // max(left, 1)][:left] += 1
        return np.rint(np.cumsum(counts + to_each) * (LEVELS - 1) / tile.size)


class Clahed(EachKey):
    """Dictionary wrapper of `Clahe`."""

    def __init__(
        self,
        keys: KeysCollection,
        clip_limit: float = 2.0,
        tiles: int = 8,
        value_range: Sequence[float] = (0, 255),
        *,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, Clahe(clip_limit, tiles, value_range), allow_missing_keys)
