"""`Abstain`: the command line's verdict on a mask, as a MONAI transform."""

from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import MapTransform, Transform
from torch import Tensor
from torch.nn import functional as F

from medtta.abstention.verdict import judge
from medtta.anatomy.assessment import assess
from medtta.anatomy.organs import layers
from medtta.anatomy.reference import Reference, load_reference
from medtta.imaging.entropy import UNCERTAIN_LOGIT
from medtta.imaging.turns import Turn
from medtta.models.outputs import are_probabilities, as_logits, plain
from medtta.plugin.noted import NOTED, Noted
from medtta.settings import MIN_CONFIDENCE, Settings
from medtta.transforms.metadata import each_image

__all__ = ["Abstain", "Abstaind"]

STATED = ("accepted", "confidence", "reason", "mean_entropy", "reliable_ratio")


class Abstain(Transform):
    """Judge a network's (C, H, W) logits or probabilities, before they are made discrete, against its input.

    Returns a dictionary: `accepted`, `confidence`, `reason`, `mean_entropy`, `reliable_ratio`; `uncertain`, the
    (1, H, W) abstention mask; and `class_confidences` and `class_reasons`, by each class's name.

    Args:
        min_confidence: the lowest confidence to accept.
        reference: a bundle to judge by, in place of the shipped reference network.
        columns_first: whether pictures are transposed. By default the metadata says, or else rows are first.
        sigmoid, lung_channels: what the output channels mean, as for `AdaptiveInferer`, which they default to.
        classes: those that must be trusted. By default the inferer's setting `classes`, or else all.
    """

    def __init__(
        self,
        *,
        min_confidence: float = MIN_CONFIDENCE,
        reference: str | Path | None = None,
        columns_first: bool | None = None,
        sigmoid: bool = False,
        lung_channels: Sequence[int] = (),
        classes: str | Sequence[str] = (),
    ) -> None:
        self.needed = Settings.load({"min_confidence": min_confidence, "classes": classes}).classes
        self.threshold, self.columns_first = min_confidence, columns_first
        self.reference = Path(reference) if reference else None
        self._loaded: Reference | None = None
        self.sigmoid, self.lung_channels = sigmoid, tuple(lung_channels)

    def __call__(self, prediction: Tensor, image: Tensor) -> dict[str, Any]:
        output = plain(prediction).detach().float()[None]
        if output.ndim != 4 or (((output == 0) | (output == 1)).all() and output.any()):
            raise ValueError(
                f"expected one picture's logits or probabilities, not masks or a batch: {tuple(prediction.shape)}"
            )
        noted = Noted.on(prediction)
        classes = noted.classes_or(self.sigmoid, self.lung_channels, output.shape[1])
        (columns_first,) = each_image(image, "columns_first", False, batched=False)
        (columns_first,) = each_image(prediction, "columns_first", columns_first, batched=False)
        turn = Turn(columns_first if self.columns_first is None else self.columns_first)
        logits = turn.undo(as_logits(output) if are_probabilities(output) else output).nan_to_num().cpu()

        findings = self._reference(image.device).examine(turn.undo(plain(image))[:1].detach().float().cpu())
        found = layers(classes, logits, F.interpolate(findings.first_view[None], logits.shape[-2:], mode="bilinear"))[0]
        assessed = assess(classes, found, findings, noted.instability, noted.is_reference)
        verdict = judge(assessed, found[:1], self.threshold, classes.needed(self.needed) or noted.needed)
        shown = [0, *(place for place, it in enumerate(classes.structures, 1) if not it.is_lung)]
        return {name: getattr(verdict, name) for name in STATED} | {
            "uncertain": turn.apply((found[shown].abs() < UNCERTAIN_LOGIT).any(0, keepdim=True)).to(output.device),
            "class_confidences": {name: it.confidence for name, it in verdict.classes.items()},
            "class_reasons": verdict.reasons,
        }

    def _reference(self, device: torch.device) -> Reference:
        if self._loaded is None or self._loaded.device != device:
            self._loaded = load_reference(self.reference).on(device, mixed=True)
        return self._loaded


class Abstaind(MapTransform):
    """Dictionary wrapper of `Abstain`. For a key `pred` it adds `pred_accepted`, `pred_confidence` and so on."""

    def __init__(
        self, keys: KeysCollection, *, image_key: str = "image", allow_missing_keys: bool = False, **options: Any
    ) -> None:
        super().__init__(keys, allow_missing_keys)
        self.image_key, self.abstain = image_key, Abstain(**options)

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        result = dict(data)
        for key in self.key_iterator(data):
            result |= {f"{key}_{name}": value for name, value in self.abstain(data[key], data[self.image_key]).items()}
            if isinstance(image := data[self.image_key], MetaTensor) and (classes := Noted.on(data[key]).classes):
                image.meta[NOTED] = Noted(classes).as_text()  # For Invertd, where the inferer saw only a copy
        return result
