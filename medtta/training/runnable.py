"""What MONAI's bundle specification asks for, and what `python -m monai.bundle run` needs to segment a folder."""

from collections.abc import Mapping, Sequence
from typing import Any

import monai
import numpy as np
import torch
from torch import Tensor

from medtta import __version__
from medtta.models.config import components

SCHEMA = "https://github.com/Project-MONAI/MONAI-extra-test-data/releases/download/0.8.1/meta_schema_20240725.json"
LICENSE = (
    "No licence has been stated for these weights. The terms of the model and the data that they come from apply.\n"
)
PICTURES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff")


def metadata_of(
    own: Mapping[str, Any], config: Mapping[str, Any], example: Tensor, names: Sequence[str], sigmoid: bool
) -> dict[str, Any]:
    """The model's `own`, with whatever it lacks. `example` is a batch of inputs, and `names` are the outputs'."""
    packages = {"pillow": "10"} | ({"medtta": __version__} if needs_medtta(config) else {})
    unsaid = {
        "schema": SCHEMA,
        "version": "1.0.0",
        "task": "Segmentation of frontal chest radiographs",
        "description": f"A network that marks {', '.join(it for it in names if it != 'background')}, written by medtta",
        "authors": "Not stated",
        "copyright": "Not stated",
    }
    versions = {"monai_version": monai.__version__, "pytorch_version": torch.__version__.partition("+")[0]}
    versions |= {"numpy_version": np.__version__}
    size, formats = list(example.shape[2:]), own.get("network_data_format", {})
    tensors = {
        "inputs": ("image", _tensor("magnitude", ["image"] * example.shape[1], size)),
        "outputs": ("pred", _tensor("classes" if sigmoid else "labels", names, size)),
    }
    complete = {}
    for side, (usual, tensor) in tensors.items():
        said = dict(formats.get(side) or {usual: {}})
        first = usual if usual in said else next(iter(said))
        known = {key: tensor[key] for key in ("num_channels", "channel_def") if side == "outputs"}
        complete[side] = said | {first: tensor | said[first] | known}
    required = {"required_packages_version": packages | own.get("required_packages_version", {})}
    return unsaid | dict(own) | versions | required | {"network_data_format": dict(formats) | complete}


def needs_medtta(config: Mapping[str, Any]) -> bool:
    return any(str(step["_target_"]).startswith("medtta.") for step in components(dict(config)))


def _tensor(kind: str, channels: Sequence[str], size: list[int]) -> dict[str, Any]:
    return {
        "type": "image",
        "format": kind,
        "modality": "X-ray",
        "num_channels": len(channels),
        "spatial_shape": size,
        "dtype": "float32",
        "value_range": [],
        "is_patch_data": False,
        "channel_def": {str(number): name for number, name in enumerate(channels)},
    }


def runnable(
    config: dict[str, Any], cut: float | None, key: str = "image", columns_first: bool = False, index: str = ""
) -> dict[str, Any]:
    """With a `run` that writes a PNG of class numbers for each file in `dataset_dir`. It needs no Ignite.

    Args:
        cut: what a channel must pass, where each has a sigmoid of its own. None for a softmax.
        index: picks the segmentation from the network's outputs, as `['out']` does.
    """
    if "run" in config and any(str(it["_target_"]).endswith("CheckpointLoader") for it in components(config)):
        return config
    network = "@network_def" if "network_def" in config else "@network"
    # For any other format, MONAI would take another reader, whose axes may lie the other way.
    reads_any = any(str(it["_target_"]).endswith("LoadRadiographd") for it in components(config)) or columns_first
    wanted = "it.is_file() and not it.name.startswith('.')" if reads_any else f"it.suffix.lower() in {PICTURES}"
    numbers = "x.argmax(0)" if cut is None else f"((x > {cut}) * torch.arange(1, len(x) + 1)[:, None, None]).amax(0)"
    undo = {
        "_target_": "Invertd",
        "keys": "pred",
        "orig_keys": key,
        "transform": "@preprocessing",
        "nearest_interp": False,
    }
    imports = [*config.get("imports", []), "$import pathlib", "$from PIL import Image"]
    return (
        {"inferer": {"_target_": "SimpleInferer"}}
        | config
        | {
            "imports": list(dict.fromkeys(imports)),
            "dataset_dir": "images",
            "output_dir": "masks",
            "input_files": f"$sorted(it for it in pathlib.Path(@dataset_dir).iterdir() if {wanted})",
            "predict": f"$lambda x: @inferer(x[None], lambda part: {network}(part){index})[0].detach()",
            "put_back": undo,
            "with_prediction": f"$lambda case: @put_back(case | {{'pred': @predict(case[{key!r}])}})['pred']",
            "class_numbers": f"$lambda x: {numbers}.byte().numpy(){'.T' * columns_first}",
            "segment": f"$lambda path: @class_numbers(@with_prediction(@preprocessing({{{key!r}: str(path)}})).cpu())",
            "run": [
                f"${network}.cpu().eval().requires_grad_(False)"
                ".load_state_dict(torch.load(@bundle_root + '/models/model.pt', 'cpu'))",
                "$pathlib.Path(@output_dir).mkdir(parents=True, exist_ok=True)",
                "$[Image.fromarray(@segment(it)).save(f'{@output_dir}/{it.name}.png') for it in @input_files]",
            ],
        }
    )
