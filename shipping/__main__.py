"""From a bundle trained by configs/train_conventions.yaml to the package's weights, the view check's included.

python -m shipping BUNDLE DATA medtta/weights
"""

import json
import shutil
import sys
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor
from torch.nn import functional as F

from medtta.anatomy.reference import reference_input
from medtta.models.loading import load_model
from medtta.networks.reference import LUNG, READOUTS
from medtta.training.data import hold_out, load_set, stacked
from medtta.training.losses import labelled_dice
from medtta.training.recipe import Recipe, TrainingSet
from medtta.training.train import HEADROOM
from shipping.view_check import train_view_head


def ship_network(bundle: Path, data: Path, out: Path) -> None:
    """With the readout of background and lung, its best operating point, and its weights in half precision."""
    inference, metadata = (
        json.loads((bundle / "configs" / f"{name}.json").read_bytes()) for name in ("inference", "metadata")
    )
    inference = {name: inference[name] for name in ("network_def", "preprocessing", "inferer", "postprocessing")}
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
    weights["head.bias"][LUNG] += best_lung_offset(bundle, data)
    safetensors.torch.save_file(_halved(weights), out / "models" / "model.safetensors")
    for name in ("models/learned_loss.safetensors", "history.csv"):
        shutil.copyfile(bundle / name, out / name)


@torch.no_grad()
def best_lung_offset(bundle: Path, data: Path) -> float:
    """What to add to the lung logit for the best Dice on the recipe's validation split. Each set counts the same."""
    recipe, network, offsets = _recipe(bundle), load_model(bundle).network, torch.linspace(-1, 1, 21)
    side, scores = round(HEADROOM * recipe.size), torch.zeros(len(offsets))
    for described in (each for each in recipe.sets if "lung" in each.labels):
        lungs_only = described.model_copy(update={"labels": {"lung": described.labels["lung"]}})
        validation = hold_out(load_set(lungs_only, data, ["lung"], side), recipe.validation_share, recipe.seed)[1]
        images, labels = stacked(validation)
        logit = F.interpolate(network(reference_input(images))[:, [LUNG]], side, mode="bilinear")
        scores += torch.stack([labelled_dice((logit > -it).float(), labels)[0].mean() for it in offsets])
    return float(offsets[scores.argmax()])


def _recipe(bundle: Path) -> Recipe:
    return Recipe.load(json.loads((bundle / "training.json").read_bytes())["recipe"])


def training_chests(bundle: Path, data: Path) -> Tensor:
    """The radiographs of the bundle's recipe, with each set repeated to about the same size."""
    recipe = _recipe(bundle)
    sets = [stacked(load_set(TrainingSet(images=each.images), data, [], recipe.size))[0] for each in recipe.sets]
    return torch.cat([images.repeat(max(map(len, sets)) // len(images), 1, 1, 1) for images in sets])


def _halved(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.half() if tensor.ndim > 1 else tensor for name, tensor in weights.items()}


if __name__ == "__main__":
    bundle, data, out = map(Path, sys.argv[1:])
    ship_network(bundle, data, out / "default")
    head = train_view_head(load_model(out / "default").network.network, training_chests(bundle, data))  # type: ignore[arg-type]
    safetensors.torch.save_file(head.state_dict(), out / "view_check.safetensors")
