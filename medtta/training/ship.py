"""From a bundle trained by configs/train_reference.yaml to the package's weights, the view check's included.

python -m medtta.training.ship BUNDLE DATA medtta/weights
"""

import json
import shutil
import sys
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from medtta.models.loading import load_model
from medtta.networks.reference import READOUTS
from medtta.training.data import load_set
from medtta.training.recipe import Recipe, TrainingSet
from medtta.training.view_check import train_view_head


def ship_network(bundle: Path, out: Path) -> None:
    """With the readout of background and lung, and its weights in half precision."""
    inference, metadata = (
        json.loads((bundle / "configs" / f"{name}.json").read_bytes()) for name in ("inference", "metadata")
    )
    del inference["network_def"]["out_channels"]
    inference["network_def"]["_target_"] = "medtta.ReferenceNetwork"
    inference["postprocessing"]["transforms"] = [{"_target_": "Activationsd", "keys": "pred", "softmax": True}]
    metadata["network_data_format"]["outputs"]["pred"] |= {
        "num_channels": 2,
        "channel_def": dict(enumerate(READOUTS["lungs"])),
    }
    for name, content in (("inference", inference), ("metadata", metadata)):
        (out / "configs" / f"{name}.json").write_text(json.dumps(content, indent=2) + "\n")
    weights = safetensors.torch.load_file(bundle / "models" / "model.safetensors")
    safetensors.torch.save_file(_halved(weights), out / "models" / "model.safetensors")
    for name in ("models/learned_loss.safetensors", "history.csv"):
        shutil.copyfile(bundle / name, out / name)


def training_chests(bundle: Path, data: Path) -> Tensor:
    """The radiographs of the bundle's recipe, with each set repeated to about the same size."""
    recipe = Recipe.load(json.loads((bundle / "training.json").read_bytes())["recipe"])
    sets = [load_set(TrainingSet(images=each.images), data, [], recipe.size).images for each in recipe.sets]
    return torch.cat([images.repeat(max(map(len, sets)) // len(images), 1, 1, 1) for images in sets])


def _halved(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.half() if tensor.ndim > 1 else tensor for name, tensor in weights.items()}


if __name__ == "__main__":
    bundle, data, out = map(Path, sys.argv[1:])
    ship_network(bundle, out / "default")
    head = train_view_head(load_model(out / "default").network.network, training_chests(bundle, data))  # type: ignore[arg-type]
    safetensors.torch.save_file(head.state_dict(), out / "view_check.safetensors")
