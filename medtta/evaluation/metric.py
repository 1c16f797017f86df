"""`ScannerDice`: Dice for each scanner, as a MONAI metric."""

import zlib
from collections.abc import Sequence
from typing import Any

import torch
from monai.metrics import CumulativeIterationMetric
from torch import Tensor

from medtta.evaluation.measures import dice
from medtta.io.scanners import UNKNOWN
from medtta.transforms.metadata import each_image

__all__ = ["ScannerDice"]


class ScannerDice(CumulativeIterationMetric):
    """Takes discrete masks, one-hot or as class numbers, in which everything but the background is lung.

    Scanners come from the predictions' metadata, or from `scanners`.

    Example:
        >>> metric(y_pred=masks, y=labels)
        >>> metric.aggregate()  # {"Acme DX1": 0.96, ...}
    """

    def __init__(self) -> None:
        super().__init__()
        self._names: dict[int, str] = {}

    def __call__(self, y_pred: Any, y: Any = None, scanners: Sequence[str] | None = None) -> Tensor:
        if scanners is None:
            batches = [y_pred] if isinstance(y_pred, Tensor) else y_pred
            scanners = [name for it in batches for name in each_image(it, "scanner", UNKNOWN, batched=it.ndim == 4)]
        scores = torch.tensor(
            [self._compute_tensor(*pair) for pair in zip(y_pred, y, strict=True)], dtype=torch.float64
        )
        codes = [zlib.crc32(name.casefold().encode()) for name in scanners]  # Buffers hold only numbers.
        self._names |= dict(zip(codes, scanners, strict=True))
        self.extend(scores[:, None], torch.tensor(codes)[:, None])
        return scores

    def aggregate(self) -> dict[str, float]:
        if not len(self):
            return {}
        scores, codes = self.get_buffer()
        return dict(
            sorted(
                (self._names.get(code, str(code)), float(scores[codes == code].mean()))
                for code in codes.unique().tolist()
            )
        )

    def _compute_tensor(self, y_pred: Tensor, y: Tensor) -> float:
        if y_pred.shape[1:] != y.shape[1:] or (y_pred != y_pred.long()).any():
            raise ValueError(f"expected discrete masks of one size (see AsDiscrete), got {y_pred.shape} and {y.shape}")
        return dice(*((mask[int(len(mask) > 1) :] > 0).any(0).cpu().numpy() for mask in (y_pred, y)))
