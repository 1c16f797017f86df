"""Reading a MONAI bundle: its network, weights, preprocessing and what its outputs mean."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from monai.bundle import ConfigParser
from monai.inferers import Inferer
from torch import nn

from medtta.errors import MedttaError, one_line
from medtta.models.config import Config, Unresolved, components, kind_of
from medtta.models.preprocessing import Step
from medtta.models.readers import conventions_of
from medtta.models.trust import NeedsTrust, harmless, is_loader
from medtta.models.weights import load_weights
from medtta.networks.itta import LearnedLoss


@dataclass(frozen=True)
class Bundle:
    network: nn.Module
    preprocessing: Step
    windows: Inferer | None = None
    learned_loss: LearnedLoss | None = None
    sigmoid: bool = False
    channel_names: tuple[str, ...] = ()
    definition: Any = None
    """The network's, as the configuration gives it."""


def read_bundle(folder: Path, trusted: bool) -> Bundle:
    config_file = _first_file(folder / "configs", "inference.json", "inference.yaml", "inference.yml")
    try:
        metadata_file = folder / "configs" / "metadata.json"
        metadata = json.loads(metadata_file.read_bytes()) if metadata_file.exists() else {}
        content = {"_meta_": metadata} | ConfigParser.load_config_file(config_file) | {"bundle_root": str(folder)}
        _leave_devices_to_medtta(content)
        config, key = Config(content), "network_def" if "network_def" in content else "network"
        if missing := [name for name in (key, "preprocessing") if name not in content]:
            raise MedttaError(f"{config_file} defines no {missing[0]}")
        network, preprocessing = (_build(name, config, trusted) for name in (key, "preprocessing"))
        load_weights(network, *_checkpoint(folder, config))

        inferer, postprocessing = (_in_use(name, config) for name in ("inferer", "postprocessing"))
        is_simple = kind_of(config.resolved(inferer)) in ("", "SimpleInferer", "AdaptiveInferer")
        windows = None if is_simple else _build(inferer, config, trusted)
        sigmoid = any(_applies_sigmoid(step) for step in components(config.resolved(postprocessing)))
        definition = json.dumps(config.resolved(key), sort_keys=True, default=str).replace(str(folder), "")
        return Bundle(
            network, preprocessing, windows, _learned_loss(folder), sigmoid, _channel_names(metadata), definition
        )
    except MedttaError:
        raise
    except Exception as error:  # Whatever the configured classes raise.
        raise MedttaError(f"can't load the bundle {folder}: {one_line(error.__cause__ or error)}") from error


def _first_file(folder: Path, *patterns: str) -> Path:
    for pattern in patterns:
        if len(found := list(folder.glob(pattern))) == 1:
            return found[0]
    raise MedttaError(f"{folder.parent} is not a MONAI bundle: it has no {folder.name}/{' or '.join(patterns[:2])}")


def _leave_devices_to_medtta(content: dict[str, Any]) -> None:
    """So the usual expression for a device needs no trust. Sliding windows then run wherever their input is."""
    for step in components(content):
        device = None if "Inferer" in kind_of(step) else "cpu"
        step.update({key: device for key in ("device", "sw_device") if key in step})


def _in_use(name: str, config: Config) -> str:
    """The id of what the evaluator is given, or without one of the item of that name."""
    return f"evaluator::{name}" if isinstance(config.resolved(f"evaluator::{name}"), dict) else name


def _applies_sigmoid(step: dict[str, Any]) -> bool:
    sigmoid = step.get("sigmoid")
    return (sigmoid[0] if isinstance(sigmoid, list) and sigmoid else sigmoid) is True


def _build(name: str, config: Config, trusted: bool) -> Any:
    try:
        needed, name = {"item": harmless(config.resolved(name))}, "item"
    except NeedsTrust:
        if not trusted:
            raise
        needed = config.content
        if needed["bundle_root"] not in sys.path:  # Where a bundle's `scripts` package is found.
            sys.path.insert(0, needed["bundle_root"])
    for step in filter(is_loader, components(needed)):
        _stand_in(step, config, trusted)
    with torch.random.fork_rng(devices=[]):
        return ConfigParser(needed).get_parsed_content(name)


def _stand_in(loader: dict[str, Any], config: Config, trusted: bool) -> None:
    """Our reader takes the loader's place, axis order and affine, so the bundle's own need not be installed."""
    options = Config(config.content | {"loader": loader | {"_disabled_": False}}).resolved("loader")
    reader = options.get("reader") or ""
    name, options = (reader["_target_"], reader) if isinstance(reader, dict) else (str(reader), options)
    keys = loader.get("keys", "image")
    ours = {"_target_": "medtta.LoadRadiographd", "keys": keys if trusted else harmless(keys)}
    loader.clear()
    loader.update(ours | conventions_of(name, options))


def _checkpoint(folder: Path, config: Config) -> tuple[Path, list[str]]:
    """The file that the bundle's `CheckpointLoader` names, and the key of its network. Without one, the usual file."""
    handlers = (config.resolved(name) for name, item in config.content.items() if "CheckpointLoader" in str(item))
    loader = next((it for item in handlers for it in components(item) if kind_of(it) == "CheckpointLoader"), {})
    named, usual = loader.get("load_path"), ("model.safetensors", "model.pt", "model.pth", "*.pt", "*.pth")
    if isinstance(named, Unresolved) and len(list(folder.glob("models/*.pt*"))) > 1:
        raise MedttaError(
            f"can't tell which of the weights in {folder / 'models'} {named[:80]!r} means; write its path out"
        )
    if not isinstance(named, str) or isinstance(named, Unresolved):
        return _first_file(folder / "models", *usual), []
    for path in (folder / named, folder / "models" / Path(named).name):  # The bundle may have moved.
        if path.is_file():
            return path, list(loader["load_dict"]) if isinstance(loader.get("load_dict"), dict) else []
    raise MedttaError(f"the bundle's CheckpointLoader names {named}, which does not exist")


def _learned_loss(folder: Path) -> LearnedLoss | None:
    path = folder / "models" / "learned_loss.safetensors"
    if not path.exists():
        return None
    weights = safetensors.torch.load_file(path)
    learned = LearnedLoss(weights["a"].shape[1])
    learned.load_state_dict(weights)
    return learned


def _channel_names(metadata: dict[str, Any]) -> tuple[str, ...]:
    output: dict[str, Any] = next(iter(metadata.get("network_data_format", {}).get("outputs", {}).values()), {})
    names = output.get("channel_def", {})
    return tuple(str(names.get(str(channel), "")) for channel in range(len(names)))
