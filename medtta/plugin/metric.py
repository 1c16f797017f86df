"""`ScannerDice`: Dice for each scanner, as a MONAI metric."""

import math
import zlib
from collections.abc import Sequence
from typing import Any

import torch
from monai.metrics import CumulativeIterationMetric
from torch import Tensor

from medtta.imaging.dice import dice
from medtta.io.scanners import UNKNOWN
from medtta.plugin.context import PredictionContext
from medtta.transforms.metadata import each_image

__all__ = ["ScannerDice"]

MOST_CLASSES = 32


class ScannerDice(CumulativeIterationMetric):
    """Takes discrete masks, a channel for each class or as class numbers, and scores their lungs, or without
    lungs all their classes together.

    Scanners come from the predictions' metadata, or from `scanners`.

    Args:
        lung_channels: the channels, or class numbers, that are lung. By default, those that `AdaptiveInferer` used;
            or else all but the background, which is the first channel if that covers the picture's corners.

    Example:
        >>> metric(y_pred=masks, y=labels)
        >>> metric.aggregate()  # {"Acme DX1": 0.96, ...}
        >>> metric.by_class()  # {"Acme DX1": {1: 0.97, 2: 0.95, 3: 0.91}, ...}
    """

    def __init__(self, lung_channels: Sequence[int] = ()) -> None:
        super().__init__()
        self.lung_channels = tuple(lung_channels)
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
        by_class = torch.stack([_by_class(*pair) for pair in zip(y_pred, y, strict=True)])
        self.extend(scores[:, None], torch.tensor(codes)[:, None], by_class)
        return scores

    def aggregate(self) -> dict[str, float]:
        """The lungs' Dice."""
        return {scanner: float(scores.mean()) for scanner, scores in self._by_scanner(buffer=0).items()}

    def by_class(self) -> dict[str, dict[int, float]]:
        """The Dice of each channel or class number but the background, where labels have several."""
        return {
            scanner: {number: it for number, it in enumerate(scores.nanmean(0).tolist()) if not math.isnan(it)}
            for scanner, scores in self._by_scanner(buffer=2).items()
        }

    def _by_scanner(self, buffer: int) -> dict[str, Tensor]:
        if not len(self):
            return {}
        scores, codes = self.get_buffer()[buffer], self.get_buffer()[1].flatten()
        names = {self._names.get(code, str(code)): code for code in codes.unique().tolist()}
        return {name: scores[codes == code] for name, code in sorted(names.items())}

    def _compute_tensor(self, y_pred: Tensor, y: Tensor) -> float:
        if y_pred.shape[1:] != y.shape[1:] or (y_pred != y_pred.long()).any():
            raise ValueError(f"expected discrete masks of one size (see AsDiscrete), got {y_pred.shape} and {y.shape}")
        classes = PredictionContext.on(y_pred).classes_or(False, self.lung_channels, count=0)
        predicted, truth = (mask.as_subclass(Tensor).cpu() for mask in (y_pred, y))
        label_lungs = classes.lungs if len(truth) == len(predicted) > 1 or _has_class_numbers(truth) else ()
        predicted_lungs = () if classes.sigmoid and len(predicted) == 1 else classes.lungs
        found, wanted = _lungs(predicted, predicted_lungs), _lungs(truth, label_lungs)
        if classes.lungs and classes.overlying and not classes.sigmoid:  # A softmax doesn't say what is beneath these.
            shown = ~_lungs(predicted, [it.channel for it in classes.overlying])
            found, wanted = found & shown, wanted & shown
        return float(dice(found, wanted))


def _by_class(predicted: Tensor, truth: Tensor) -> Tensor:
    """The Dice of each channel or class number. NaN for one that the label lacks, and for a label of one class."""
    scores = torch.full((MOST_CLASSES,), torch.nan, dtype=torch.float64)
    found, labelled = (_each_class(mask.as_subclass(Tensor).cpu()) for mask in (predicted, truth))
    for number, mask in labelled.items() if len(labelled) > 1 else ():
        scores[number] = dice(found[number], mask) if number in found else 0
    return scores


def _each_class(mask: Tensor) -> dict[int, Tensor]:
    """Those that are present, without the background."""
    if len(mask) == 1:
        return {number: mask[0] == number for number in mask.unique().long().tolist() if 0 < number < MOST_CLASSES}
    channels = range(int(_covers_corners(mask[0])), min(len(mask), MOST_CLASSES))
    return {channel: mask[channel] > 0 for channel in channels if mask[channel].any()}


def _covers_corners(mask: Tensor) -> bool:
    return bool(mask[[0, 0, -1, -1], [0, -1, 0, -1]].bool().sum() > 2)


def _has_class_numbers(mask: Tensor) -> bool:
    """A label of one value, such as 0 and 255, is just the lungs."""
    return len(mask) == 1 and len(mask[mask > 0].unique()) > 1


def _lungs(mask: Tensor, channels: Sequence[int]) -> Tensor:
    if len(mask) == 1:
        return torch.isin(mask[0], torch.tensor(channels)) if channels else mask[0] > 0
    return (mask[list(channels or range(int(_covers_corners(mask[0])), len(mask)))] > 0).any(0)
