"""What a training recipe may say."""

from typing import Any, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from medtta.settings.section import Section


class ClassLabels(Section):
    """The folders of masks that give one class."""

    masks: str
    exclude: str | None = None
    """These pixels are not the class, whatever `masks` says."""
    ignore: str | None = None
    """These pixels count as unlabelled."""


class TrainingSet(Section):
    """Radiographs, with labels for all of the classes, some, or none."""

    images: str
    labels: dict[str, ClassLabels] = Field(default={})
    teachers: list[str] = Field(default=[])
    """Bundles that label, in turn, those of their classes that are still unlabelled."""
    repeats: PositiveFloat = 1.0
    """How often each radiograph is shown in an epoch, on average."""


class Recipe(Section):
    """configs/train_default.yaml and configs/train_reference.yaml explain each setting."""

    network: dict[str, Any] = Field(default={"_target_": "medtta.TIGUNetPlusPlus"})
    pretrained: str | None = None
    start: str | None = None
    classes: dict[str, PositiveFloat] = Field(default={"lung": 1.0}, min_length=1)
    sets: list[TrainingSet] = Field(default=[])
    guide: bool = True
    size: int = Field(default=256, ge=32)
    epochs: NonNegativeInt = 100
    batch_size: PositiveInt = 8
    learning_rate: PositiveFloat = 2e-3
    pretrained_learning_rate: PositiveFloat = 5e-4
    weight_decay: NonNegativeFloat = 0.05
    strong_augmentation: bool = True
    itta_epochs: NonNegativeInt = 0
    itta_learning_rate: PositiveFloat = 1e-4
    itta_share: float = Field(default=1.0, gt=0, le=1)
    validation_share: float = Field(default=0.15, gt=0, lt=1)
    seed: NonNegativeInt = 0

    @model_validator(mode="after")
    def _labels_name_classes(self) -> Self:
        if unknown := [name for each in self.sets for name in each.labels if name not in self.classes]:
            raise ValueError(f"a set has labels for {unknown[0]!r}, which is none of the classes {list(self.classes)}")
        return self

    @model_validator(mode="after")
    def _trains_at_all(self) -> Self:
        if not self.epochs + self.itta_epochs:
            raise ValueError("epochs and itta_epochs can't both be 0")
        return self
