"""`medtta.train`: from a recipe and labelled radiographs to a bundle."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from monai.bundle import ConfigParser
from torch import nn

from medtta.devices import choose_device
from medtta.errors import MedttaError, one_line
from medtta.io.atomic import write_atomically
from medtta.io.folders import claim_folder
from medtta.io.tables import write_table
from medtta.networks.outputs import main_output
from medtta.training.bundle import write_bundle
from medtta.training.data import hold_out, load_pairs
from medtta.training.recipe import Recipe
from medtta.training.trainer import Epoch, Trainer

HEADROOM = 1.25
"""Pictures are held larger than the network's input, so that zooming in stays sharp."""


@dataclass(frozen=True)
class Training:
    model: Path
    chosen: Epoch
    history: list[Epoch]


def train(
    config: str | Path | Mapping[str, Any],
    *,
    images: str | Path,
    labels: str | Path,
    out: str | Path,
    val_images: str | Path | None = None,
    val_labels: str | Path | None = None,
    device: str | None = None,
    on_epoch: Callable[[Epoch], None] = lambda _: None,
) -> Training:
    """Train a network by the recipe `config`, and write a bundle to `out`. The same call resumes a stopped training.

    The best epoch is chosen on `val_images`, or without them on a share of `images` that is held out.
    """
    recipe, out, where = Recipe.load(config), Path(out), choose_device(device)
    if (val_images is None) != (val_labels is None):
        raise MedttaError("give validation images and their labels together")
    network, classes = _build(recipe)
    side = round(HEADROOM * recipe.size)
    training = load_pairs(Path(images), Path(labels), side)
    if val_images and val_labels:
        validation = load_pairs(Path(val_images), Path(val_labels), side)
    else:
        training, validation = hold_out(training, recipe.validation_share, recipe.seed)

    data = hashlib.sha256()
    for tensor in (*training, *validation):
        data.update(tensor.numpy().data)
    identity = json.dumps(
        {"format_version": 1, "recipe": recipe.model_dump(), "radiographs": len(training[0]), "data": data.hexdigest()},
        indent=2,
    )
    with claim_folder(out, marker="training.json", kind="training"):
        if (out / "training.json").exists() and (out / "training.json").read_text() != identity:
            raise MedttaError(f"{out} was trained by another recipe or on other data; choose a new folder")
        write_atomically(out / "training.json", identity, durable=True)
        trainer = Trainer(network, recipe, where)
        for epoch in trainer.run(training, validation, out / "checkpoint.pt"):
            on_epoch(epoch)
        write_table(out / "history.csv", list(vars(trainer.chosen())), map(vars, trainer.history))
        write_bundle(out, network, trainer.learned if recipe.itta_epochs else None, recipe, classes)
    return Training(out, trainer.chosen(), trainer.history)


def _build(recipe: Recipe) -> tuple[nn.Module, int]:
    torch.manual_seed(recipe.seed)
    try:
        network = ConfigParser({"network": recipe.network}).get_parsed_content("network")
        with torch.no_grad():
            classes = main_output(network.eval()(torch.zeros(1, 1 + recipe.guide, recipe.size, recipe.size))).shape[1]
    except Exception as error:  # Whatever the named class raises.
        raise MedttaError(f"the recipe's network doesn't run: {one_line(error.__cause__ or error)}") from error
    if classes > 2:
        raise MedttaError(f"the recipe's network has {classes} output channels; labels are lung or not, so use 1 or 2")
    return network, classes
