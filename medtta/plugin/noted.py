"""What `AdaptiveInferer` notes on a prediction for the steps that follow it."""

import json
from dataclasses import asdict, dataclass, field

from torch import Tensor

from medtta.models.outputs import OutputClasses
from medtta.models.structures import Structure
from medtta.transforms.metadata import each_image

NOTED = "medtta"


@dataclass(frozen=True)
class Noted:
    classes: OutputClasses | None = None
    needed: list[str] = field(default_factory=list)
    instability: dict[str, float] = field(default_factory=dict)
    """It takes the network to find, which only the inferer has."""
    is_reference: bool = False

    def as_text(self) -> str:
        """For MONAI's metadata, which takes nested values apart."""
        return json.dumps(asdict(self))

    @classmethod
    def on(cls, prediction: Tensor) -> Noted:
        if not (text := each_image(prediction, NOTED, "", batched=False)[0]):
            return cls()
        values = json.loads(text)
        sigmoid, lungs, structures = values["classes"].values()
        return cls(
            **values | {"classes": OutputClasses(sigmoid, tuple(lungs), tuple(Structure(**it) for it in structures))}
        )

    def classes_or(self, sigmoid: bool, lungs: tuple[int, ...], count: int) -> OutputClasses:
        """The caller's choice for `count` channels, unless there is none, or it is what the inferer used."""
        noted = self.classes
        fits = noted and (not count or all(it.channel < count for it in noted.structures))
        if noted and fits and (noted.sigmoid or not sigmoid) and lungs in ((), noted.lungs):
            return noted
        others = [it for it in range(count) if lungs and it not in lungs][not sigmoid :]
        structures = (
            Structure(
                it, f"{'lung' if it in lungs else 'class'} {number}", "lung" if it in lungs else "unknown", sigmoid
            )
            for number, it in enumerate(sorted([*lungs, *others]), 1)
        )
        return OutputClasses(sigmoid, lungs, tuple(structures) if others else ())
