"""Writing a trained network as a MONAI bundle."""

import json
from pathlib import Path
from typing import Any

import monai
import numpy as np
import safetensors.torch
import torch
from torch import nn

from medtta.store.own_files import Ledger
from medtta.training.recipe import Recipe


def write_bundle(out: Path, network: nn.Module, learned: nn.Module | None, recipe: Recipe, channels: int) -> None:
    size = [recipe.size, recipe.size]
    steps: list[dict[str, Any]] = [
        {"_target_": "medtta.LoadRadiographd"},
        {"_target_": "Resized", "spatial_size": size, "mode": "area"},
        {"_target_": "ScaleIntensityd"},
        *([{"_target_": "medtta.AddThresholdGuided"}] if recipe.guide else []),
    ]
    names = ["background", *recipe.classes][-channels:]
    activation = {"_target_": "Activationsd", "keys": "pred", "softmax" if "background" in names else "sigmoid": True}
    inference = {
        "network_def": recipe.network,
        "preprocessing": {"_target_": "Compose", "transforms": [step | {"keys": "image"} for step in steps]},
        "inferer": {"_target_": "SimpleInferer"},
        "postprocessing": {"_target_": "Compose", "transforms": [activation]},
    }
    metadata = {
        "version": "1.0.0",
        "monai_version": monai.__version__,
        "pytorch_version": torch.__version__,
        "numpy_version": np.__version__,
        "task": "Lung segmentation on frontal chest radiographs",
        "description": "Trained by `medtta train`; rows are the first spatial axis",
        "network_data_format": {
            "inputs": {"image": _tensor("magnitude", ["image", "guide"][: 1 + recipe.guide], size)},
            "outputs": {"pred": _tensor("segmentation", names, size)},
        },
    }
    for name, module in (("learned_loss", learned), ("model", network)):
        if module is not None:
            tensors = {key: value.cpu().contiguous().clone() for key, value in module.state_dict().items()}
            Ledger(out).write(f"models/{name}.safetensors", safetensors.torch.save(tensors))
    # inference.json goes last: it is what makes the folder a bundle.
    for name, content in (("metadata", metadata), ("inference", inference)):
        Ledger(out).write(f"configs/{name}.json", json.dumps(content, indent=2) + "\n")


def _tensor(kind: str, channels: list[str], size: list[int]) -> dict[str, Any]:
    return {
        "type": "image",
        "format": kind,
        "num_channels": len(channels),
        "spatial_shape": size,
        "dtype": "float32",
        "value_range": [0, 1],
        "is_patch_data": False,
        "channel_def": dict(enumerate(channels)),
    }
