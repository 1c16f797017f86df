"""A model in one file, made into a bundle by a few settings."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from medtta.errors import MedttaError
from medtta.models.bundle import Bundle, build_bundle, config_file_of, describe_channels, naming, read_bundle
from medtta.models.programs import OnnxNetwork, is_program
from medtta.models.user_code import import_file
from medtta.settings import Clahe, MeanAndDeviation, ModelSettings

WEIGHT_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".tar", ".safetensors")
_TO_ONNX = "convert it to ONNX, and give that file"
_NEXT_STEPS = {
    ".zip": "unpack it, and give the bundle's folder",
    ".pt2": "save its network's state_dict, or export it to ONNX",
    ".py": "give the file of its weights, and name the class in the setting model.network as FILE.py:CLASS",
    **dict.fromkeys((".json", ".yaml", ".yml"), "give the bundle's folder, which holds configs/ and models/"),
    **dict.fromkeys((".h5", ".hdf5", ".keras", ".pb", ".tflite", ".engine", ".plan", ".mlmodel"), _TO_ONNX),
}
_UNIT = {"_target_": "ScaleIntensityRanged", "a_min": 0, "a_max": 255, "b_min": 0, "b_max": 1}
_NORMALISATIONS: dict[str, list[dict[str, Any]]] = {
    "min_max": [{"_target_": "ScaleIntensityd"}],
    "z_score": [{"_target_": "NormalizeIntensityd"}],
    "unit": [_UNIT],
    "none": [],
}
_EXAMPLE_NETWORK = "network: {_target_: UNet, spatial_dims: 2, ...}, "


class Undescribed(MedttaError):
    """A file needs settings that were not given."""


def read_model_file(path: Path, settings: ModelSettings, trusted: bool) -> Bundle:
    """A file in a bundle's models/ takes that bundle's configuration, unless the settings describe it."""
    needs_network = not is_program(path)
    if needs_network and path.suffix.lower() not in WEIGHT_SUFFIXES:
        step = _NEXT_STEPS.get(path.suffix.lower(), "give a bundle's folder, a state dict, TorchScript or ONNX")
        raise MedttaError(f"{path} is no model that medtta reads; {step}")
    if not settings.size and path.parent.name == "models" and config_file_of(path.parents[1]):
        return read_bundle(path.parents[1], trusted, path, settings.weights)
    if not settings.size and path.suffix.lower() == ".onnx":
        with naming(path):
            settings = ModelSettings.load(settings, size=OnnxNetwork(path).fixed_size)
    needed = [*["network"] * needs_network, "size", "normalisation"]
    if missing := [f"model.{name}" for name in needed if not getattr(settings, name)]:
        raise Undescribed(
            f"{path.name} doesn't say how it is run, so it needs the settings {', '.join(missing)}. Put a line such as "
            f"`model: {{{_EXAMPLE_NETWORK * needs_network}size: 256, normalisation: min_max}}` in a file for --config. "
            "`medtta check` finds all but the network"
        )

    config: dict[str, Any] = {
        "preprocessing": described_preprocessing(settings),
        "inferer": {"_target_": "SimpleInferer"},
    }
    network = dict(settings.network or {}) if needs_network else {}
    file, _, name = str(network.get("_target_", "")).rpartition(":")
    built = network | {"_target_": f"{_import(Path(file), trusted)}.{name}"} if file else network
    bundle = build_bundle(
        config | {"network_def": built},
        describe_channels(settings.classes),
        path.parent,
        trusted,
        path,
        settings.weights,
    )
    if not file:
        return bundle
    exported = config | {"network_def": network | {"_target_": f"scripts.network.{name}"}}
    return replace(bundle, config=exported, files={"scripts/network.py": Path(file).resolve()})


def described_preprocessing(settings: ModelSettings) -> dict[str, Any]:
    if isinstance(given := settings.normalisation, MeanAndDeviation):
        normalise = {"_target_": "NormalizeIntensityd", "subtrahend": list(given.mean), "divisor": list(given.std)}
        scaling: list[dict[str, Any]] = [_UNIT, normalise | {"channel_wise": True}]
    else:
        scaling = _NORMALISATIONS[str(given)]
    loader = {"reader": "PILReader", "reverse_indexing": settings.columns_first, "ensure_channel_first": True}
    steps: list[dict[str, Any]] = [
        {"_target_": "LoadImaged", **loader},
        {"_target_": "Resized", "spatial_size": list(settings.size or ()), "mode": settings.resize},
        *([_equalisation(settings)] if settings.equalisation else []),
        *([{"_target_": "RepeatChanneld", "repeats": settings.channels}] if settings.channels > 1 else []),
        *scaling,
    ]
    return {"_target_": "Compose", "transforms": [step | {"keys": "image"} for step in steps]}


def _equalisation(settings: ModelSettings) -> dict[str, Any]:
    if isinstance(given := settings.equalisation, Clahe):
        return {"_target_": "medtta.Clahed", **given.model_dump(), "value_range": list(settings.value_range)}
    black, white = settings.value_range
    return {"_target_": "HistogramNormalized", "min": black, "max": white}


def _import(file: Path, trusted: bool) -> str:
    if not trusted:
        raise MedttaError(f"model.network names {file}, which is Python; add --trust-model if you trust it")
    return import_file(file, "network")
