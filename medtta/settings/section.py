"""YAML files and dictionaries into checked settings, with errors of one line."""

import difflib
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

from medtta.errors import MedttaError, one_line


class Section(BaseModel):
    """A group of settings, in which a misspelt name is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _no_booleans_for_numbers(cls, value: Any, info: ValidationInfo) -> Any:
        """YAML reads `no` and `on` as booleans, which would pass for 0 and 1."""
        parts = value if isinstance(value, list) else [value]
        if any(isinstance(part, bool) for part in parts) and "bool" not in str(
            cls.model_fields[info.field_name or ""].annotation
        ):
            raise ValueError("it can't be yes or no")
        return value

    @classmethod
    def load(cls, source: str | Path | Mapping[str, Any] | Section | None, **overrides: Any) -> Self:
        """From a YAML file or a mapping. Overrides that are None are left out."""
        if isinstance(source, Section):
            source = source.model_dump(exclude_unset=True)
        values = _read_yaml(Path(source)) if isinstance(source, str | Path) else dict(source or {})
        given = {key: value for key, value in overrides.items() if value is not None}
        context = None
        if isinstance(source, str | Path):
            context = {"folder": Path(source).absolute().parent, "from_file": values.keys() - given.keys()}
        values |= given
        try:
            return cls.model_validate(values, context=context)
        except ValidationError as error:
            raise MedttaError("; ".join(cls._describe(problem) for problem in error.errors())) from None

    @classmethod
    def _describe(cls, problem: Any) -> str:
        name = ".".join(map(str, problem["loc"]))
        if problem["type"] == "missing":
            return f"setting {name} is missing"
        if problem["type"] != "extra_forbidden":
            return (
                f"setting {name}: {problem['msg'].removeprefix('Value error, ')}, not {reprlib.repr(problem['input'])}"
            )
        close = difflib.get_close_matches(name, cls._names(), n=1)
        return f"unknown setting {name!r}" + (f" (did you mean {close[0]!r}?)" if close else "")

    @classmethod
    def _names(cls) -> list[str]:
        sections = {name: field.default for name, field in cls.model_fields.items()}
        nested = [f"{name}.{key}" for name, it in sections.items() if isinstance(it, Section) for key in it._names()]
        return [*sections, *nested]


class _UniqueKeyLoader(yaml.SafeLoader):
    """PyYAML would let the later of two equal names win."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        names = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value.casefold() in names:
                raise ValueError(f"line {key.start_mark.line + 1} gives {key.value!r} a second time")
            names.add(key.value.casefold())
        return super().construct_mapping(node, deep)


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        values = yaml.load(path.read_bytes(), _UniqueKeyLoader)
    except (OSError, yaml.YAMLError, ValueError, LookupError, AttributeError, RecursionError) as error:
        raise MedttaError(f"can't read the settings in {path}: {one_line(error)}") from None
    if not isinstance(values, dict | None):
        raise MedttaError(f"{path} must hold settings as `name: value` lines")
    return values or {}
