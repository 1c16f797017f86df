"""Every setting of a run. docs/reference.md and the files in configs explain them."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from medtta.settings.section import Section


def split_at_commas(value: Any) -> Any:
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


Names = Annotated[tuple[str, ...], BeforeValidator(split_at_commas)]
Share = Annotated[float, Field(ge=0, le=1)]
Side = Annotated[int, Field(ge=32, le=4096)]
Method = Literal["auto", "input", "none", "adabn", "tent", "sar", "itta"]
Episode = Literal["image", "study", "run", "never"]
MaskFormat = Literal["png", "nifti", "seg", "overlay", "crop"]

MIN_CONFIDENCE = 0.91
LOWEST_THRESHOLD = 0.6
MOST_THREADS = 256
MOST_WORKERS = 8
"""By default. Beyond it, threads mostly wait for Python's lock; a cluster on one machine goes further."""
Threshold = Annotated[float, Field(ge=LOWEST_THRESHOLD, le=1)]


class AdaBNSettings(Section):
    statistics: Literal["image", "scanner", "blend"] = "blend"
    scanner_share: Share = 0.15
    image_share: Share = 0.7
    momentum: float = Field(default=0.05, gt=0, le=1)

    @model_validator(mode="after")
    def _shares_fit(self) -> Self:
        if self.scanner_share + self.image_share > 1:
            raise ValueError("scanner_share and image_share may add up to 1 at most")
        return self


class EntropySettings(AdaBNSettings):
    learning_rate: NonNegativeFloat = 1e-3
    reliable_only: bool = True
    weighted: bool = False
    balanced: bool = True
    guide: bool = True
    information: NonNegativeFloat = 0.0
    class_ratio: NonNegativeFloat = 0.0
    source_lung_share: float = Field(default=0.25, gt=0, lt=1)
    restore: Share = 0.01


class SARSettings(EntropySettings):
    learning_rate: NonNegativeFloat = 5e-2
    restore: Share = 0.0
    rho: NonNegativeFloat = 0.05
    frozen_top: float = Field(default=0.25, ge=0, lt=1)
    collapse_dice: Share = 0.85


class ITTASettings(Section):
    learning_rate: NonNegativeFloat = 0.05
    plain_learning_rate: NonNegativeFloat = 0.05
    fixed_length: bool = True
    pull: Share = 0.02
    learned_loss: bool = True
    loss: Literal["consistency", "entropy"] = "consistency"
    style: Literal["source", "mixed"] = "source"
    fixed_target: bool = True


class InputSettings(Section):
    steps: NonNegativeInt = 40


class AutoSettings(Section):
    steps: NonNegativeInt = 200
    input_steps: NonNegativeInt = 40


class ServiceSettings(Section):
    idle_seconds: PositiveFloat = 60
    send_seconds: PositiveFloat = 30
    stall_seconds: PositiveFloat = 180


class MeanAndDeviation(Section):
    """For each channel, of grey values from 0 to 1."""

    mean: tuple[float, ...]
    std: tuple[PositiveFloat, ...]

    @field_validator("mean", "std", mode="before")
    @classmethod
    def _one_is_a_list(cls, value: Any) -> Any:
        return value if isinstance(value, list | tuple) else [value]


class Clahe(Section):
    clip_limit: PositiveFloat = 2.0
    tiles: int = Field(default=8, ge=1, le=32)


class ModelSettings(Section):
    network: dict[str, Any] | None = None
    weights: str | None = None
    output: NonNegativeInt | str | None = None
    size: tuple[Side, Side] | None = None
    resize: Literal["area", "bilinear", "bicubic", "nearest"] = "area"
    normalisation: Literal["min_max", "z_score", "unit", "none"] | MeanAndDeviation | None = None
    equalisation: Literal["histogram"] | Clahe | None = None
    channels: Literal[1, 3] = 1
    columns_first: bool = False
    classes: tuple[str, ...] = ()
    value_range: tuple[float, float] = (0.0, 255.0)
    activation: Literal["sigmoid", "softmax"] | None = None
    lung_channels: tuple[NonNegativeInt, ...] = ()
    findings: Names | None = None
    check: bool = True

    @field_validator("network")
    @classmethod
    def _file_lies_beside_the_settings(cls, value: dict[str, Any] | None, info: ValidationInfo) -> Any:
        file, _, name = str((value or {}).get("_target_", "")).rpartition(":")
        if value and file and info.context and (beside := info.context["folder"] / file).is_file():
            return value | {"_target_": f"{beside}:{name}"}
        return value

    @field_validator("equalisation", mode="before")
    @classmethod
    def _clahe_has_defaults(cls, value: Any) -> Any:
        return Clahe() if value == "clahe" else value

    @field_validator("size", mode="before")
    @classmethod
    def _one_side_is_a_square(cls, value: Any) -> Any:
        return (value, value) if isinstance(value, int) else value

    @model_validator(mode="after")
    def _a_mean_for_each_channel(self) -> Self:
        given = self.normalisation
        if isinstance(given, MeanAndDeviation) and not len(given.mean) == len(given.std) == self.channels:
            raise ValueError(f"normalisation needs a mean and a std for each of the {self.channels} channels")
        return self

    @field_validator("value_range")
    @classmethod
    def _has_two_ends(cls, value: tuple[float, float]) -> tuple[float, float]:
        if value[0] == value[1]:
            raise ValueError("black and white must differ")
        return value

    def overridden(self, sigmoid: bool, lung_channels: Sequence[int]) -> Self:
        """By the plugin's short forms, where they are given."""
        return self.load(self, activation="sigmoid" if sigmoid else None, lung_channels=tuple(lung_channels) or None)


class Settings(Section):
    method: str = "auto"
    episode: Episode = "never"
    seed: int = Field(default=0, ge=0, lt=2**31)
    min_confidence: Threshold | None = None
    classes: Names = ()
    format: Annotated[tuple[MaskFormat, ...], BeforeValidator(split_at_commas)] = Field(default=("png",), min_length=1)
    probabilities: bool = False
    scanner_tags: Names = ()
    scanner_table: Path | None = None
    polarity: dict[str, Literal["MONOCHROME1", "MONOCHROME2"]] = Field(default_factory=dict)
    reference: Path | None = None
    workers: Annotated[int, Field(ge=1, le=MOST_THREADS)] | None = None
    batch_size: PositiveInt | None = None
    mixed_precision: bool | None = None
    model: ModelSettings = ModelSettings()
    service: ServiceSettings = ServiceSettings()
    auto: AutoSettings = AutoSettings()
    input: InputSettings = InputSettings()
    adabn: AdaBNSettings = AdaBNSettings()
    tent: EntropySettings = EntropySettings()
    sar: SARSettings = SARSettings()
    itta: ITTASettings = ITTASettings()

    @field_validator("method")
    @classmethod
    def _is_known_or_a_class(cls, value: str, info: ValidationInfo) -> str:
        file, _, name = value.rpartition(":")
        if value in get_args(Method):
            return value
        if not (file.endswith(".py") and name.isidentifier()):
            raise ValueError(f"it must be {', '.join(map(repr, get_args(Method)))} or your own as FILE.py:CLASS")
        if info.context and "method" in info.context["from_file"]:  # Settings are passed around, and must run no code.
            raise ValueError("a method of your own is given as --method, and never in a file")
        if not Path(file).is_file():
            raise ValueError("its file must exist")
        return f"{Path(file).absolute()}:{name}"

    @property
    def has_own_method(self) -> bool:
        return ":" in self.method

    @field_validator("format")
    @classmethod
    def _in_standard_order(cls, value: tuple[MaskFormat, ...]) -> tuple[MaskFormat, ...]:
        return tuple(sorted(set(value), key=get_args(MaskFormat).index))

    @property
    def for_method(self) -> Section:
        return getattr(self, self.method, Section())

    @property
    def may_mix(self) -> bool:
        """Whether the reference, `auto` and `tent` may use bfloat16."""
        return self.mixed_precision is not False

    @property
    def worker_count(self) -> int:
        return self.workers or min(os.process_cpu_count() or 1, MOST_WORKERS)

    def is_inverted(self, scanner: str) -> bool | None:
        """None where its files' own polarity holds."""
        found = (polarity for name, polarity in self.polarity.items() if name.casefold() == scanner.casefold())
        return next((polarity == "MONOCHROME1" for polarity in found), None)

    def affecting_results(self) -> dict[str, Any]:
        unused = {"auto", "input", "adabn", "tent", "sar", "itta"} - {self.method}
        values = self.model_dump(mode="json", exclude={"workers", "batch_size", "scanner_table", "service", *unused})
        del values["model"]["check"]
        if self.has_own_method:
            values["method_code"] = hashlib.sha256(Path(self.method.rpartition(":")[0]).read_bytes()).hexdigest()
        return values
