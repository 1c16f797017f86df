"""The methods by name."""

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
from medtta.models.outputs import OutputClasses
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


def make_adapter(
    network: nn.Module, classes: OutputClasses, settings: Settings, reference: Reference, is_reference: bool
) -> Adapter:
    method = OwnViews if is_reference and settings.method == "auto" else METHODS[settings.method]
    options: dict[str, Any] = {"classes": classes, "seed": settings.seed, "mixed": settings.may_mix}
    options |= {"reference": reference} if method.uses_reference else {}
    return method(network, settings.for_method, **options)
