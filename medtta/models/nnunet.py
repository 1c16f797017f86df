"""A trained nnU-Net v2 2D folder, as a bundle. Its plans and weights are read, and nothing in them is run."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from medtta.errors import MedttaError
from medtta.models.bundle import Bundle, build_bundle, describe_channels, naming
from medtta.models.weights import read_checkpoint
from medtta.networks.nnunet import NnUNet
from medtta.settings import ModelSettings

_CHECKPOINTS = ("checkpoint_final.pth", "checkpoint_best.pth")
_READ = ("network_weights", "init_args", "inference_allowed_mirroring_axes")
_NETWORKS = ("PlainConvUNet", "ResidualEncoderUNet")
_OWN_NAMES = {
    r"encoder\.stem\.convs": "stem",
    r"encoder\.stages\.(\d+)\.(0\.convs|blocks)": r"down.\1",
    r"decoder\.stages\.(\d+)\.convs": r"merge.\1",
    r"decoder\.transpconvs": "up",
    r"skip\.\d": "skip",
}


def is_nnunet(folder: Path) -> bool:
    return (folder / "plans.json").is_file() and (folder / "dataset.json").is_file()


def is_nnunet_bundle(bundle: Bundle) -> bool:
    """As `read_nnunet` gives it, and not an export of one."""
    return isinstance(bundle.network, NnUNet) and "run" not in bundle.config


def results_folder_in(path: Path) -> Path | None:
    """The one that `path` is, lies in as a fold or a checkpoint, or holds as a dataset's only 2D model."""
    if path.is_file() and not path.parent.name.startswith("fold_"):
        return None
    above = [path.parent if path.is_file() else path]
    above += [above[0].parent] * above[0].name.startswith("fold_")
    found = [it for it in above if is_nnunet(it)] or [it for it in path.glob("*__2d") if is_nnunet(it)]
    return found[0] if len(found) == 1 else None


def read_nnunet(path: Path, folder: Path, settings: ModelSettings, preprocessing: dict[str, Any] | None) -> Bundle:
    """`path` may name one fold or checkpoint of `folder`. `preprocessing` takes the place of the planned one."""
    with naming(folder):
        plans, dataset = (json.loads((folder / name).read_bytes()) for name in ("plans.json", "dataset.json"))
        files = _checkpoints(path, folder)
        saved = [{key: it.get(key) for key in _READ} for it in map(read_checkpoint, files)]
        plan = _configuration(plans["configurations"], name := saved[0]["init_args"]["configuration"])
        if len(plan["patch_size"]) != 2:
            raise MedttaError(f"{folder} is nnU-Net's configuration {name}, and medtta runs only 2D ones")
        _check_network(plan, folder)
        folds = [_renamed(it["network_weights"]) for it in saved]
        mirror_axes = list(saved[0]["inference_allowed_mirroring_axes"] or ())
        names, has_regions = _classes(dataset["labels"])
        activation = {"_target_": "Activationsd", "keys": "pred", "sigmoid" if has_regions else "softmax": True}
        config = {
            "network_def": _network(folds[0]) | {"folds": len(folds), "mirror_axes": mirror_axes},
            "preprocessing": preprocessing or _preprocessing(plans, plan, settings.columns_first),
            "inferer": {"_target_": "medtta.EvenWindows", "roi_size": plan["patch_size"]},
            "postprocessing": {"_target_": "Compose", "transforms": [activation]},
        }
        weights = {f"folds.{number}.{key}": it for number, fold in enumerate(folds) for key, it in fold.items()}
        bundle = build_bundle(config, describe_channels(names), folder, False, weights, None)
    passes = len(folds) * 2 ** len(mirror_axes)
    taken = ", ".join(it.relative_to(folder).as_posix() for it in files)
    quicker = f" For one fold, give --model {files[0].parent}." * (len(files) > 1)
    return replace(bundle, note=f"This nnU-Net runs {taken}, in {passes} passes for each window.{quicker}")


def _checkpoints(path: Path, folder: Path) -> list[Path]:
    """As nnU-Net's predictor, all numbered folds."""
    if path.is_file():
        return [path]
    groups = [[path]] if path.parent == folder else [sorted(folder.glob("fold_[0-9]*")), [folder / "fold_all"]]
    for name in _CHECKPOINTS:
        for folds in groups:
            if found := [it / name for it in folds if (it / name).is_file()]:
                return found
    raise MedttaError(f"the nnU-Net in {path} has no fold with a {' or '.join(_CHECKPOINTS)}")


def _configuration(configurations: Mapping[str, Any], name: str) -> dict[str, Any]:
    own = configurations[name]
    return (_configuration(configurations, own["inherits_from"]) if "inherits_from" in own else {}) | own


def _check_network(plan: Mapping[str, Any], folder: Path) -> None:
    """The weights show all else."""
    architecture = plan.get("architecture", {})
    kind = architecture.get("network_class_name", plan.get("UNet_class_name", "")).rpartition(".")[2]
    options = architecture.get("arch_kwargs", {})
    layers = [str(options.get("nonlin", "LeakyReLU")), str(options.get("norm_op", "InstanceNorm2d"))]
    if kind not in _NETWORKS or not all(it.endswith(("LeakyReLU", "InstanceNorm2d", "BatchNorm2d")) for it in layers):
        raise MedttaError(
            f"the nnU-Net in {folder} is a {kind} with {' and '.join(layers)}, which medtta can't build; "
            "export it to ONNX, and give that file"
        )


def _renamed(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """nnU-Net saves each layer under several names, and a head for each size, of which the last is used."""
    own = {}
    for key, value in weights.items():
        key = re.sub(r"^(module\.|_orig_mod\.)+", "", key)
        if "all_modules" not in key and not key.startswith("decoder.encoder."):
            for pattern, name in _OWN_NAMES.items():
                key = re.sub(pattern, name, key)
            own[re.sub(r"decoder\.seg_layers\.\d+", "head", key)] = value
    return own


def _network(weights: Mapping[str, Tensor]) -> dict[str, Any]:
    """From the weights, since the plans have had two formats, and a trainer may overrule them."""

    def count(prefix: str) -> int:
        return len({key.removeprefix(prefix).partition(".")[0] for key in weights if key.startswith(prefix)})

    is_residual, last, stages = "stem.0.conv.weight" in weights, count("down.") - 1, []
    for stage in range(last + 1):
        features, _, *kernel = weights[f"down.{stage}.0.{'conv1.' * is_residual}conv.weight"].shape
        stride = list(weights[f"up.{last - stage}.weight"].shape[2:]) if stage else [1, 1]
        depths = {"depth": count(f"down.{stage}."), "decoder_depth": count(f"merge.{last - stage - 1}.")}
        stages.append({"features": features, "kernel": kernel, "stride": stride, **depths})
    return {
        "_target_": "medtta.NnUNet",
        "in_channels": weights["stem.0.conv.weight" if is_residual else "down.0.0.conv.weight"].shape[1],
        "out_channels": len(weights["head.weight"]),
        "stages": stages,
        "residual": is_residual,
        "batch_norm": any(key.endswith("running_mean") for key in weights),
    }


def _classes(labels: Mapping[str, int | Sequence[int]]) -> tuple[list[str], bool]:
    """Each channel's name. Regions, which may overlap, have a sigmoid each and no background."""
    values = {
        name: [*map(int, it)] if isinstance(it, Sequence) else [it] for name, it in labels.items() if name != "ignore"
    }
    if any(len(it) > 1 for it in values.values()):
        return [name for name, it in values.items() if any(it)], True
    return sorted(values, key=values.__getitem__), False


def _preprocessing(plans: Mapping[str, Any], plan: Mapping[str, Any], columns_first: bool) -> dict[str, Any]:
    _, first, second = plans["transpose_forward"]
    spacing = [] if list(plan["spacing"]) == [1, 1] else plan["spacing"]  # As nnU-Net notes pictures that have none
    steps = [
        {
            "_target_": "medtta.LoadRadiographd",
            "columns_first": (first > second) != columns_first,
            "affine": "physical",
        },
        {"_target_": "CropForegroundd", "source_key": "image"},
        *_normalisation(plans, plan),
        {"_target_": "medtta.ResampleToPland", "usual_size": plan["median_image_size_in_voxels"], "spacing": spacing},
    ]
    return {"_target_": "Compose", "transforms": [step | {"keys": "image"} for step in steps]}


def _normalisation(plans: Mapping[str, Any], plan: Mapping[str, Any]) -> list[dict[str, Any]]:
    match sorted(set(plan["normalization_schemes"])):
        case ["ZScoreNormalization"]:
            return [{"_target_": "medtta.NormalizeExposedd" if plan["use_mask_for_norm"][0] else "NormalizeIntensityd"}]
        case ["RescaleTo01Normalization"]:
            return [{"_target_": "ScaleIntensityd"}]
        case ["RGBTo01Normalization"]:
            return [{"_target_": "NormalizeIntensityd", "subtrahend": 0, "divisor": 255}]
        case ["CTNormalization"]:
            found = plans["foreground_intensity_properties_per_channel"]["0"]
            low, high = found["percentile_00_5"], found["percentile_99_5"]
            return [
                {
                    "_target_": "ScaleIntensityRanged",
                    "a_min": low,
                    "a_max": high,
                    "b_min": low,
                    "b_max": high,
                    "clip": True,
                },
                {"_target_": "NormalizeIntensityd", "subtrahend": found["mean"], "divisor": found["std"]},
            ]
        case ["NoNormalization"]:
            return []
        case others:
            raise MedttaError(
                f"medtta doesn't know nnU-Net's {' with '.join(others)}; set model.size and model.normalisation"
            )
