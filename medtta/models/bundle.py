"""Reading a MONAI bundle: its network, weights, preprocessing and what its outputs mean."""

import json
import pickle
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from monai.bundle import ConfigParser
from monai.inferers import SlidingWindowInferer
from torch import Tensor, nn

from medtta.errors import MedttaError, one_line
from medtta.models.preprocessing import Step, reads_columns_first
from medtta.models.trust import NeedsTrust, is_loader, self_contained
from medtta.networks.itta import LearnedLoss

_WRAPPERS = ("state_dict", "model_state_dict", "model", "network", "net", "network_weights", "weights")
_PREFIXES = ("module.", "_orig_mod.", "model.", "network.", "net.")


@dataclass(frozen=True)
class Bundle:
    network: nn.Module
    preprocessing: Step
    windows: SlidingWindowInferer | None = None
    learned_loss: LearnedLoss | None = None
    sigmoid: bool = False
    channel_names: tuple[str, ...] = ()


def read_bundle(folder: Path, trusted: bool) -> Bundle:
    config_file = _first_file(folder / "configs", "inference.json", "inference.yaml", "inference.yml")
    weights_file = _first_file(folder / "models", "model.safetensors", "model.pt", "model.pth", "*.pt", "*.pth")
    try:
        config = ConfigParser.load_config_file(config_file) | {"bundle_root": str(folder)}
        key = "network_def" if "network_def" in config else "network"
        if missing := [name for name in (key, "preprocessing") if name not in config]:
            raise MedttaError(f"{config_file} defines no {missing[0]}")
        network, preprocessing = (_build(name, config, trusted) for name in (key, "preprocessing"))
        slides = "SlidingWindow" in json.dumps(config.get("inferer"))
        windows = _build("inferer", config, trusted) if slides else None
        load_weights(network, weights_file)
        sigmoid = any(step.get("sigmoid") in (True, [True]) for step in _components(config.get("postprocessing")))
        return Bundle(network, preprocessing, windows, _learned_loss(folder), sigmoid, _channel_names(folder))
    except MedttaError:
        raise
    except Exception as error:  # Whatever the configured classes raise.
        raise MedttaError(f"can't load the bundle {folder}: {one_line(error.__cause__ or error)}") from error


def _first_file(folder: Path, *patterns: str) -> Path:
    for pattern in patterns:
        if len(found := list(folder.glob(pattern))) == 1:
            return found[0]
    raise MedttaError(f"{folder.parent} is not a MONAI bundle: it has no {folder.name}/{' or '.join(patterns[:2])}")


def _components(item: Any) -> Iterator[dict[str, Any]]:
    if isinstance(item, dict) and "_target_" in item:
        yield item
    if isinstance(item, dict | list):
        for part in list(item.values() if isinstance(item, dict) else item):
            yield from _components(part)


def _build(name: str, config: dict[str, Any], trusted: bool) -> Any:
    for step in _components(config):  # medtta chooses the device, so the usual expression for it needs no trust.
        step.update({key: "cpu" for key in ("device", "sw_device") if key in step})
    try:
        needed = {name: self_contained(config[name], config)}
    except NeedsTrust:
        if not trusted:
            raise
        needed = config
        if config["bundle_root"] not in sys.path:  # Where a bundle's `scripts` package is found.
            sys.path.insert(0, config["bundle_root"])
    for step in filter(is_loader, _components(needed)):
        _stand_in(step)
    with torch.random.fork_rng(devices=[]):
        return ConfigParser(needed).get_parsed_content(name)


def _stand_in(loader: dict[str, Any]) -> None:
    """Our reader takes the loader's place and axis order, so the bundle's own reader need not be installed."""
    reader = loader.get("reader") or ""
    name, options = (reader["_target_"], reader) if isinstance(reader, dict) else (str(reader), loader)
    ours = {"_target_": "medtta.LoadRadiographd", "keys": loader.get("keys", "image")}
    ours["columns_first"] = reads_columns_first(name, options)
    loader.clear()
    loader.update(ours)


def load_weights(network: nn.Module, path: Path) -> None:
    """Strictly, and as tensors only, so that no code in a checkpoint runs."""
    try:
        is_safetensors = path.suffix == ".safetensors"
        saved = safetensors.torch.load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise MedttaError(
            f"{path} is damaged, or holds more than tensors; save the network's state_dict alone"
        ) from None
    expected = network.state_dict().keys()
    weights = max(_unwrapped(saved), key=lambda candidate: len(expected & candidate.keys()), default={})
    try:
        network.load_state_dict(weights, strict=True)
    except RuntimeError as error:
        raise MedttaError(f"the weights in {path} don't fit the bundle's network: {one_line(error)}") from None


def _unwrapped(saved: Any) -> Iterator[Mapping[str, Tensor]]:
    if isinstance(saved, Mapping) and saved:
        yield saved
        for key in _WRAPPERS:
            yield from _unwrapped(saved.get(key))
        for prefix in _PREFIXES:
            if all(str(key).startswith(prefix) for key in saved):
                yield from _unwrapped({key.removeprefix(prefix): value for key, value in saved.items()})


def _learned_loss(folder: Path) -> LearnedLoss | None:
    path = folder / "models" / "learned_loss.safetensors"
    if not path.exists():
        return None
    weights = safetensors.torch.load_file(path)
    learned = LearnedLoss(weights["a"].shape[1])
    learned.load_state_dict(weights)
    return learned


def _channel_names(folder: Path) -> tuple[str, ...]:
    path = folder / "configs" / "metadata.json"
    metadata = json.loads(path.read_bytes()) if path.exists() else {}
    output: dict[str, Any] = next(iter(metadata.get("network_data_format", {}).get("outputs", {}).values()), {})
    names = output.get("channel_def", {})
    return tuple(str(names.get(str(channel), "")) for channel in range(len(names)))
