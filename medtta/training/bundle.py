"""Writing a trained network as a MONAI bundle."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from medtta.store.own_files import Ledger
from medtta.training.recipe import Recipe
from medtta.training.runnable import LICENSE, metadata_of, runnable
from medtta.training.saving import as_checkpoint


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
    inference: dict[str, Any] = {
        "network_def": recipe.network,
        "preprocessing": {"_target_": "Compose", "transforms": [step | {"keys": "image"} for step in steps]},
        "inferer": {"_target_": "SimpleInferer"},
        "postprocessing": {"_target_": "Compose", "transforms": [activation]},
    }
    sigmoid, example = "background" not in names, torch.empty(1, 1 + recipe.guide, *size)
    metadata = metadata_of({}, inference, example, names, sigmoid)
    inference = runnable(inference | {"bundle_root": "."}, 0 if sigmoid else None)
    Ledger(out).write("models/model.pt", as_checkpoint(network))
    Ledger(out).write("LICENSE", LICENSE)
    for name, module in (("learned_loss", learned), ("model", network)):
        if module is not None:
            tensors = {key: value.cpu().contiguous().clone() for key, value in module.state_dict().items()}
            Ledger(out).write(f"models/{name}.safetensors", safetensors.torch.save(tensors))
    # inference.json goes last: it is what makes the folder a bundle.
    for name, content in (("metadata", metadata), ("inference", inference)):
        Ledger(out).write(f"configs/{name}.json", json.dumps(content, indent=2) + "\n")
