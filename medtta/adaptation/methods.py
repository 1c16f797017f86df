"""The methods by name."""

import sys
from functools import lru_cache
from pathlib import Path
from typing import Any

from torch import nn

from medtta.adaptation.adabn import AdaBNAdapter
from medtta.adaptation.auto import AutoAdapter
from medtta.adaptation.base import Adapter
from medtta.adaptation.input import InputAdapter
from medtta.adaptation.itta import ITTAAdapter
from medtta.adaptation.own_views import OwnViews
from medtta.adaptation.sar import SARAdapter
from medtta.adaptation.tent import EntropyAdapter
from medtta.anatomy.reference import Reference
from medtta.errors import MedttaError
from medtta.models.outputs import OutputClasses
from medtta.models.user_code import import_file
from medtta.settings import Settings

METHODS: dict[str, type[Adapter]] = {
    "auto": AutoAdapter,
    "input": InputAdapter,
    "none": Adapter,
    "adabn": AdaBNAdapter,
    "tent": EntropyAdapter,
    "sar": SARAdapter,
    "itta": ITTAAdapter,
}


@lru_cache
def _own_method(file: Path, name: str, _changed: int) -> type[Adapter]:
    found = getattr(sys.modules[import_file(file, "method")], name, None)
    if not (isinstance(found, type) and issubclass(found, Adapter)):
        raise MedttaError(f"{file} defines no subclass of medtta.Adapter called {name}")
    if found.update is not Adapter.update and not found.online and found.wants_more is Adapter.wants_more:
        raise MedttaError(f"{name} would never learn; set its `online` to True, or give it a `wants_more`")
    return found


def method_class(method: str) -> type[Adapter]:
    """By its name, or as FILE.py:CLASS."""
    file, _, name = method.rpartition(":")
    return _own_method(Path(file), name, Path(file).stat().st_mtime_ns) if file else METHODS[method]


def make_adapter(
    network: nn.Module, classes: OutputClasses, settings: Settings, reference: Reference, is_reference: bool
) -> Adapter:
    method = OwnViews if is_reference and settings.method == "auto" else method_class(settings.method)
    options: dict[str, Any] = {"classes": classes, "seed": settings.seed, "mixed": settings.may_mix}
    options |= {"reference": reference} if method.uses_reference else {}
    return method(network, settings.for_method, **options)
