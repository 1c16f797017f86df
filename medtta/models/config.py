"""A bundle's configuration with its references filled in, as MONAI would, but without running any of it."""

import ast
import posixpath
import re
from collections.abc import Iterator
from typing import Any

from monai.bundle import ConfigParser

from medtta.errors import MedttaError

_MAX_DEPTH = 60
_MAX_ITEMS = 100_000
_REFERENCE = re.compile(r"@(?:\w*(?:::|#))*\w+")


class Unresolved(str):
    """An expression or a reference that only running the bundle could settle."""


class Config:
    def __init__(self, content: dict[str, Any]) -> None:
        self.content, self._items = content, 0

    def resolved(self, name: str) -> Any:
        """A copy of the item with this id, without disabled components. None if there is none."""
        try:
            return self._resolve(self._find(name), name, depth=0)
        except LookupError:
            return None

    def _find(self, name: str) -> Any:
        found: Any = self.content
        try:
            for key in re.split("::|#", name):
                found = found[int(key) if isinstance(found, list) else key]
        except TypeError, ValueError:
            raise LookupError(name) from None
        return found

    def _resolve(self, item: Any, name: str, depth: int) -> Any:
        self._items += 1
        if depth > _MAX_DEPTH or self._items > _MAX_ITEMS:
            raise MedttaError("the bundle's configuration refers to itself in a loop, or far too often")
        if isinstance(item, list):
            parts = [self._resolve(part, f"{name}::{index}", depth + 1) for index, part in enumerate(item)]
            return [part for part, written in zip(parts, item, strict=True) if part is not None or written is None]
        if isinstance(item, dict):
            built = {key: self._resolve(part, f"{name}::{key}", depth + 1) for key, part in item.items()}
            return _unless_disabled(built) if "_target_" in built else built
        if not (isinstance(item, str) and item.startswith(("@", "%", "$"))):
            return item
        try:
            item = ConfigParser.resolve_relative_ids(name, item)
            if item.startswith("$"):
                return self._evaluate(item[1:], depth)
            return self._resolve(self._find(item[1:]), item[1:].replace("#", "::"), depth + 1)
        except LookupError, ValueError, TypeError, SyntaxError:
            return Unresolved(item)

    def _evaluate(self, expression: str, depth: int) -> Any:
        """Only what bundles build paths and switches with: constants, `not`, and joined strings."""
        values: dict[str, Any] = {}

        def name_for(reference: re.Match) -> str:
            target = reference[0][1:].replace("#", "::")
            values[f"value{len(values)}"] = self._resolve(self._find(target), target, depth + 1)
            return f"value{len(values) - 1}"

        return _constant(ast.parse(_REFERENCE.sub(name_for, expression).strip(), mode="eval").body, values)


def _constant(node: ast.expr, values: dict[str, Any]) -> Any:
    match node:
        case ast.Name(id=name) if not isinstance(values[name], Unresolved):
            return values[name]
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return not _constant(operand, values)
        case ast.BinOp(op=ast.Add(), left=left, right=right):
            return _short("".join([_constant(left, values), _constant(right, values)]))
        case ast.JoinedStr(values=parts):
            return _short("".join(str(_constant(part, values)) for part in parts))
        case ast.FormattedValue(value=value, format_spec=None):
            return _constant(value, values)
        case ast.Call(func=function, args=parts, keywords=[]) if ast.unparse(function) == "os.path.join":
            return _short(posixpath.join(*(_constant(part, values) for part in parts)))
    return ast.literal_eval(node)


def _short(text: str) -> str:
    """MONAI would read a result that starts with one of its signs as a reference or an expression again."""
    if len(text) > 4096 or text.startswith(("@", "%", "$")):
        raise ValueError(text[:80])
    return text


def _unless_disabled(component: dict[str, Any]) -> dict[str, Any] | None:
    disabled = component.get("_disabled_", False)
    if isinstance(disabled, Unresolved):
        return component
    if disabled.lower().strip() == "true" if isinstance(disabled, str) else disabled:
        return None
    return {key: value for key, value in component.items() if key not in ("_disabled_", "_desc_")}


def components(item: Any) -> Iterator[dict[str, Any]]:
    if isinstance(item, dict) and "_target_" in item:
        yield item
    if isinstance(item, dict | list):
        for part in list(item.values() if isinstance(item, dict) else item):
            yield from components(part)


def kind_of(component: Any) -> str:
    """Its class's name."""
    return str(component.get("_target_")).rpartition(".")[2] if isinstance(component, dict) else ""
