"""What `AdaptiveInferer` notes on a prediction for the steps that follow it."""

import json
from dataclasses import asdict, dataclass, field

from torch import Tensor

from medtta.abstention.trust import Rule
from medtta.models.channels import classes_of_kinds
from medtta.models.outputs import OutputClasses
from medtta.models.structures import Structure
from medtta.settings import MIN_CONFIDENCE
from medtta.transforms.metadata import each_image

METADATA_KEY = "medtta"


@dataclass(frozen=True)
class PredictionContext:
    classes: OutputClasses | None = None
    rule: Rule = Rule(MIN_CONFIDENCE)
    takes_all_views: bool = False
    instability: dict[str, float] = field(default_factory=dict)
    """It takes the network to find, which only the inferer has."""
    reference: str | None = None
    may_mix: bool = True

    def as_text(self) -> str:
        """For MONAI's metadata, which takes nested values apart."""
        return json.dumps(asdict(self))

    @classmethod
    def on(cls, prediction: Tensor) -> PredictionContext:
        if not (text := each_image(prediction, METADATA_KEY, "", batched=False)[0]):
            return cls()
        values = json.loads(text)
        sigmoid, lungs, structures = values["classes"].values()
        classes = OutputClasses(sigmoid, tuple(lungs), tuple(Structure(**it) for it in structures))
        return cls(**values | {"classes": classes, "rule": Rule(*values["rule"])})

    def classes_or(self, sigmoid: bool, lungs: tuple[int, ...], count: int) -> OutputClasses:
        """The caller's choice for `count` channels, unless there is none, or it is what the inferer used."""
        context = self.classes
        fits = context and (not count or all(it.channel < count for it in context.structures))
        if context and fits and (context.sigmoid or not sigmoid) and lungs in ((), context.lungs):
            return context
        others = [it for it in range(count) if lungs and it not in lungs][not sigmoid :]
        if not others:
            return OutputClasses(sigmoid, lungs)
        return classes_of_kinds(
            {it: "lung" if it in lungs else "unknown" for it in (*lungs, *others)}, [""] * count, sigmoid
        )
