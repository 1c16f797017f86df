"""Which parts of a bundle's configuration can be built without running the bundle's own Python."""

import re
from typing import Any

import monai

from medtta.errors import MedttaError
from medtta.networks.dino import DinoSegmenter
from medtta.networks.tig_unet import TIGUNetPlusPlus
from medtta.transforms.guide import AddThresholdGuide, AddThresholdGuided
from medtta.transforms.load import LoadRadiograph, LoadRadiographd

_OURS = {
    it.__name__: it
    for it in (AddThresholdGuide, AddThresholdGuided, LoadRadiograph, LoadRadiographd, TIGUNetPlusPlus, DinoSegmenter)
}
_SAFE_MODULES = (
    *("monai.networks.nets.", "monai.transforms.compose", "monai.inferers.inferer", "monai.data.image_reader"),
    *(f"monai.transforms.{part}." for part in ("spatial", "croppad", "intensity", "utility", "post")),
)
# These call a function that the configuration names, or read or write files.
_UNSAFE_NAMES = re.compile("Lambda|TorchVision|TorchIO|CuCIM|DataStats|Transchex|MILModel|DiNTS|Topology")
_UNSAFE_ARGUMENTS = re.compile("_mode_|_requires_|.*(path|_dir|_url|file|filename)$")
_LOADERS = ("LoadImaged", "LoadImageD", "LoadImageDict", "LoadImage")
_MAX_DEPTH = 40


class NeedsTrust(MedttaError):
    def __init__(self, what: str) -> None:
        super().__init__(f"this bundle would run Python of its own ({what[:80]}); add --trust-model if you trust it")


def is_loader(item: Any) -> bool:
    return isinstance(item, dict) and str(item.get("_target_")).rpartition(".")[2] in _LOADERS


def self_contained(item: Any, config: dict[str, Any], depth: int = 0) -> Any:
    """`item` with its references filled in, so that nothing else in `config` is ever evaluated.

    Raises:
        NeedsTrust: if it holds an expression, or names anything but MONAI's and medtta's own components.
    """
    if depth > _MAX_DEPTH:
        raise MedttaError("the bundle's configuration refers to itself in a loop")
    if isinstance(item, list):
        return [self_contained(part, config, depth + 1) for part in item]
    if isinstance(item, dict):
        built = {key: self_contained(part, config, depth + 1) for key, part in item.items() if key != "_desc_"}
        if "_target_" in built and not is_loader(built):  # A loader is only read, never built.
            built["_target_"] = _known_component(built)
        return built | ({"pretrained": False} if "pretrained" in built else {})  # It would download, to no end.
    if isinstance(item, str) and item.startswith(("@", "%", "$")):
        return self_contained(_referred_to(item, config), config, depth + 1)
    return item


def _referred_to(reference: str, config: dict[str, Any]) -> Any:
    if reference.startswith("$"):
        raise NeedsTrust(f"the expression {reference}")
    found: Any = config
    try:
        for key in re.split("::|#", reference[1:]):
            found = found[int(key) if isinstance(found, list) else key]
    except (LookupError, TypeError, ValueError):
        raise NeedsTrust(f"the reference {reference}") from None
    return found


def _known_component(item: dict[str, Any]) -> str:
    target = str(item["_target_"])
    package, _, name = target.rpartition(".")
    if arguments := [key for key in item if _UNSAFE_ARGUMENTS.match(str(key))]:
        raise NeedsTrust(f"{arguments[0]} of {target}")
    if package.partition(".")[0] == "medtta" and name in _OURS:
        return f"{_OURS[name].__module__}.{name}"
    if package.partition(".")[0] in ("", "monai"):
        for home in (monai.networks.nets, monai.transforms, monai.inferers, monai.data):
            found = getattr(home, name, None)
            if (
                isinstance(found, type)
                and found.__module__.startswith(_SAFE_MODULES)
                and not _UNSAFE_NAMES.search(name)
            ):
                return f"{found.__module__}.{found.__name__}"
    raise NeedsTrust(target)
