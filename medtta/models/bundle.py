"""Reading a MONAI bundle: its network, weights, preprocessing and what its outputs mean."""

import copy
import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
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
from medtta.models.programs import hash_of_external_weights, is_program, load_program
from medtta.models.readers import conventions_of
from medtta.models.trust import NeedsTrust, harmless, is_loader
from medtta.models.weights import Weights, load_weights
from medtta.networks.itta import LearnedLoss

_PROGRAMS = ("model.ts", "model.onnx")
_WEIGHTS = ("model.safetensors", "model.pt", "model.pth", "*.pt", "*.pth", *_PROGRAMS)
_CARRIED = ("scripts/**/*.py", "configs/logging.conf", "LICENSE*", "models/learned_loss.safetensors")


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
    config: dict[str, Any] = field(default_factory=dict)
    """As it was written, for a bundle of the same network with other weights."""
    metadata: dict[str, Any] = field(default_factory=dict)
    files: dict[str, Path] = field(default_factory=dict)
    """What else such a bundle needs, by its place there."""
    note: str = ""
    external: str = ""
    """A hash of the further files that hold an ONNX model's weights."""


def config_file_of(folder: Path) -> Path | None:
    return _first_file(folder / "configs", "inference.json", "inference.yaml", "inference.yml")


def read_bundle(
    folder: Path, trusted: bool, weights: Path | None = None, chosen: str | None = None, preprocessing: Any = None
) -> Bundle:
    """`preprocessing` takes the place of the bundle's own."""
    if (config_file := config_file_of(folder)) is None:
        found = _first_file(folder, *(f"{place}{name}" for place in ("", "models/") for name in _WEIGHTS))
        step = f"; to run {found.name} alone, give that file" if found else ""
        raise MedttaError(f"{folder} is not a MONAI bundle: it has no configs/inference.json or inference.yaml{step}")
    with naming(folder):
        metadata_file = folder / "configs" / "metadata.json"
        metadata = json.loads(metadata_file.read_bytes()) if metadata_file.exists() else {}
        written = ConfigParser.load_config_file(config_file) | (
            {"preprocessing": preprocessing} if preprocessing else {}
        )
    files = {path.relative_to(folder).as_posix(): path for pattern in _CARRIED for path in folder.glob(pattern)}
    bundle = build_bundle(written, metadata, folder, trusted, weights, chosen)
    with naming(folder):
        return replace(bundle, learned_loss=_learned_loss(folder), files=files)


def build_bundle(
    written: dict[str, Any],
    metadata: dict[str, Any],
    folder: Path,
    trusted: bool,
    weights: Path | Weights | None,
    chosen: str | None,
) -> Bundle:
    """`chosen` names one of the sets of weights in a checkpoint."""
    with naming(weights if isinstance(weights, Path) else folder):
        content = copy.deepcopy({"_meta_": metadata} | written | {"bundle_root": str(folder)})
        _leave_devices_to_medtta(content)
        config, key = Config(content), "network_def" if "network_def" in content else "network"
        if "preprocessing" not in content:
            raise MedttaError(f"the bundle {folder} defines no preprocessing")
        weights, wrappers = (weights, []) if weights else _checkpoint(folder, config, has_network=key in content)
        external = ""
        if isinstance(weights, Path) and is_program(weights):
            (network, definition), note = load_program(weights, trusted), ""
            external = hash_of_external_weights(weights)
        elif key in content:
            network = _build(key, config, trusted)
            note = load_weights(network, weights, wrappers, chosen)
            definition = json.dumps(config.resolved(key), sort_keys=True, default=str).replace(str(folder), "")
        else:
            raise MedttaError(f"the bundle {folder} defines no network")
        preprocessing = _build("preprocessing", config, trusted)

        inferer, postprocessing = (_in_use(name, config) for name in ("inferer", "postprocessing"))
        is_simple = kind_of(config.resolved(inferer)) in ("", "SimpleInferer", "AdaptiveInferer")
        windows = None if is_simple else _build(inferer, config, trusted)
        sigmoid = any(_applies_sigmoid(step) for step in components(config.resolved(postprocessing)))
        names = _channel_names(metadata)
        return Bundle(
            network,
            preprocessing,
            windows,
            None,
            sigmoid,
            names,
            definition,
            written,
            metadata,
            note=note,
            external=external,
        )


def build_preprocessing(described: dict[str, Any]) -> Step:
    return _build("preprocessing", Config({"preprocessing": described}), trusted=False)


def describe_channels(names: Sequence[str]) -> dict[str, Any]:
    """Metadata that says no more than what the output channels are."""
    channels = {str(channel): name for channel, name in enumerate(names)}
    return {"network_data_format": {"outputs": {"pred": {"channel_def": channels}}}}


@contextmanager
def naming(model: Path) -> Iterator[None]:
    try:
        yield
    except MedttaError:
        raise
    except Exception as error:  # Whatever the configured classes raise.
        raise MedttaError(f"can't load the model {model}: {one_line(error.__cause__ or error)}") from error


def _first_file(folder: Path, *patterns: str) -> Path | None:
    """Of the first pattern that matches just one."""
    return next((found[0] for pattern in patterns if len(found := list(folder.glob(pattern))) == 1), None)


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


def _checkpoint(folder: Path, config: Config, has_network: bool) -> tuple[Path, list[str]]:
    """The file that the bundle's `CheckpointLoader` names, and the key of its network. Without one, the usual file."""
    handlers = (config.resolved(name) for name, item in config.content.items() if "CheckpointLoader" in str(item))
    loader = next((it for item in handlers for it in components(item) if kind_of(it) == "CheckpointLoader"), {})
    named = loader.get("load_path")
    if isinstance(named, Unresolved) and len(list(folder.glob("models/*.pt*"))) > 1:
        raise MedttaError(
            f"can't tell which of the weights in {folder / 'models'} {named[:80]!r} means; write its path out"
        )
    if not isinstance(named, str) or isinstance(named, Unresolved):
        if usual := _first_file(folder / "models", *([] if has_network else _PROGRAMS), *_WEIGHTS):
            return usual, []
        raise MedttaError(f"{folder} is not a MONAI bundle: it has no models/model.safetensors or model.pt")
    for path in (folder / named, folder / "models" / Path(named).name):  # The bundle may have moved.
        if path.is_file():
            return path, list(loader["load_dict"]) if isinstance(loader.get("load_dict"), dict) else []
    if named.endswith("model.pt") and (program := _first_file(folder / "models", *_PROGRAMS)):
        return program, []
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
