"""`Abstain`: the command line's verdict on a mask, as a MONAI transform."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import MapTransform, Transform
from torch import Tensor

from medtta.abstention.trust import Rule
from medtta.anatomy.reference import Reference, load_reference
from medtta.engine.case import Case
from medtta.engine.judge import Judge, layers_of
from medtta.imaging.entropy import UNCERTAIN_LOGIT
from medtta.imaging.turns import Turn
from medtta.models.outputs import are_probabilities, as_logits, plain_tensor
from medtta.plugin.context import METADATA_KEY, PredictionContext
from medtta.reasons import in_english, main_code
from medtta.settings import Settings
from medtta.transforms.metadata import each_image

__all__ = ["Abstain", "Abstaind"]


class Abstain(Transform):
    """Judge a network's (C, H, W) logits or probabilities, before they are made discrete, against its input.

    Returns a dictionary: `accepted`, `confidence`, `reason`, `reason_code`, `mean_entropy`, `reliable_ratio`;
    `uncertain`, the (1, H, W) abstention mask; and `class_confidences` and `class_reasons`, by each class's name.

    Whatever is not given follows the `AdaptiveInferer` that made the prediction.

    Args:
        min_confidence: the lowest confidence to accept. The inferer's comes from its settings or its calibration.
        reference: a bundle to judge by, in place of the shipped reference network.
        columns_first: whether pictures are transposed. By default the metadata says, or else rows are first.
        sigmoid, lung_channels: what the output channels mean, as for `AdaptiveInferer`.
        classes: those that must be trusted.
    """

    def __init__(
        self,
        *,
        min_confidence: float | None = None,
        reference: str | Path | None = None,
        columns_first: bool | None = None,
        sigmoid: bool = False,
        lung_channels: Sequence[int] = (),
        classes: str | Sequence[str] = (),
    ) -> None:
        self.needed = Settings.load({"min_confidence": min_confidence, "classes": classes}).classes
        self.threshold, self.columns_first = min_confidence, columns_first
        self.reference, self._loaded = reference, dict[tuple, Reference]()
        self.sigmoid, self.lung_channels = sigmoid, tuple(lung_channels)

    def __call__(self, prediction: Tensor, image: Tensor) -> dict[str, Any]:
        output = plain_tensor(prediction).detach().float()[None]
        if output.ndim != 4 or (((output == 0) | (output == 1)).all() and output.any()):
            raise ValueError(
                f"expected one picture's logits or probabilities, not masks or a batch: {tuple(prediction.shape)}"
            )
        context = PredictionContext.on(prediction)
        classes = context.classes_or(self.sigmoid, self.lung_channels, output.shape[1])
        (columns_first,) = each_image(image, "columns_first", False, batched=False)
        (columns_first,) = each_image(prediction, "columns_first", columns_first, batched=False)
        turn = Turn(columns_first if self.columns_first is None else self.columns_first)
        logits = turn.undo(as_logits(output) if are_probabilities(output) else output).nan_to_num().cpu()

        case = Case.of_input(
            turn.undo(plain_tensor(image)).detach().float().cpu(), self._reference(context, image.device)
        )
        own = layers_of(classes, case := replace(case, image=logits[0]), logits)  # The two may differ in size.
        rule = Rule(self.threshold or context.rule.threshold, classes.needed(self.needed) or context.rule.needed)
        judged = Judge(classes, rule, context.takes_all_views)(case, own, context.instability)
        verdict, shown = judged.verdict, [0, *(at for at, it in enumerate(classes.structures, 1) if not it.is_lung)]
        return {
            "accepted": verdict.accepted,
            "confidence": verdict.confidence,
            "reason": in_english(verdict.reasons),
            "reason_code": main_code(verdict.reasons),
            "mean_entropy": judged.mean_entropy,
            "reliable_ratio": judged.reliable_ratio,
            "uncertain": turn.apply((own[0, shown].abs() < UNCERTAIN_LOGIT).any(0, keepdim=True)).to(output.device),
            "class_confidences": {name: it.confidence for name, it in judged.trusts.items()},
            "class_reasons": {name: in_english(it) for name, it in verdict.by_class.items()},
        }

    def _reference(self, context: PredictionContext, device: torch.device) -> Reference:
        if (key := (source := self.reference or context.reference, device, context.may_mix)) not in self._loaded:
            self._loaded = {key: load_reference(Path(source) if source else None).on(device, context.may_mix)}
        return self._loaded[key]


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
            if isinstance(image := data[self.image_key], MetaTensor) and (
                classes := PredictionContext.on(data[key]).classes
            ):
                image.meta[METADATA_KEY] = PredictionContext(
                    classes
                ).as_text()  # For Invertd, where the inferer saw only a copy
        return result
