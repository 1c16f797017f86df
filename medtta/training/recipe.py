"""What a training recipe may say."""

from typing import Any

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from medtta.configuration import Section


class Recipe(Section):
    """See configs/train_default.yaml, which explains each setting."""

    network: dict[str, Any] = Field(default={"_target_": "medtta.TIGUNetPlusPlus"})
    guide: bool = True
    size: int = Field(default=256, ge=32)
    epochs: PositiveInt = 100
    batch_size: PositiveInt = 8
    learning_rate: PositiveFloat = 2e-3
    weight_decay: NonNegativeFloat = 0.05
    strong_augmentation: bool = True
    itta_epochs: NonNegativeInt = 0
    itta_learning_rate: PositiveFloat = 1e-4
    validation_share: float = Field(default=0.15, gt=0, lt=1)
    seed: NonNegativeInt = 0
