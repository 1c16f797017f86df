"""YAML files and dictionaries into checked settings, with errors of one line."""

import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError

from medtta.errors import MedttaError, one_line


class Section(BaseModel):
    """A group of settings, in which a misspelt name is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def load(cls, source: "str | Path | Mapping[str, Any] | Section | None", **overrides: Any) -> Self:
        """From a YAML file or a mapping. Overrides that are None are left out."""
        if isinstance(source, Section):
            source = source.model_dump(exclude_unset=True)
        values = _read_yaml(Path(source)) if isinstance(source, str | Path) else dict(source or {})
        try:
            return cls.model_validate(values | {key: value for key, value in overrides.items() if value is not None})
        except ValidationError as error:
            raise MedttaError("; ".join(cls._describe(problem) for problem in error.errors())) from None

    @classmethod
    def _describe(cls, problem: Any) -> str:
        name = ".".join(map(str, problem["loc"]))
        if problem["type"] == "missing":
            return f"setting {name} is missing"
        if problem["type"] != "extra_forbidden":
            return f"setting {name}: {problem['msg'].removeprefix('Value error, ')}, not {problem['input']!r}"
        close = difflib.get_close_matches(name, cls._names(), n=1)
        return f"unknown setting {name!r}" + (f" (did you mean {close[0]!r}?)" if close else "")

    @classmethod
    def _names(cls) -> list[str]:
        sections = {name: field.default for name, field in cls.model_fields.items()}
        nested = [f"{name}.{key}" for name, it in sections.items() if isinstance(it, Section) for key in it._names()]
        return [*sections, *nested]


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        values = yaml.safe_load(path.read_bytes()) or {}
    except (OSError, yaml.YAMLError) as error:
        raise MedttaError(f"can't read the settings in {path}: {one_line(error)}") from None
    if not isinstance(values, dict):
        raise MedttaError(f"{path} must hold settings as `name: value` lines")
    return values
