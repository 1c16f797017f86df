"""What each part of `auto` is worth, and whether choosing among them on two sites carries over to the third."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from common import TARGETS, Bench, row

import medtta
from medtta.adaptation import auto, self_training

VARIANTS: dict[str, dict[str, Any]] = {
    "as shipped": {},
    "no self-training": {"steps": 0},
    "half the steps": {"steps": 30},
    "a third of the learning rate": {"patch": (self_training, "LEARNING_RATE", 5e-4)},
    "no lean": {"patch": (auto, "LEAN", 0.0)},
    "labels at 0.5": {"patch": (auto, "LABEL_THRESHOLD", 0.5)},
    "sample of 8": {"sample": 8},
    "sample of 1": {"sample": 1},
}


def scores(bench: Bench, name: str) -> Iterator[list[float]]:
    model = medtta.load_model(bench.model(name))
    sites = [bench.tensors(site, model) for site in TARGETS]
    for label, variant in VARIANTS.items():
        dice = []
        for images, lungs, scored in sites:
            with ExitStack() as patches:
                if "patch" in variant:
                    patches.enter_context(patch.object(*variant["patch"]))
                adapter = medtta.AutoAdapter(model.network, classes=model.classes, steps=variant.get("steps"))
                order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
                adapter.fit(images[order[: variant.get("sample", 32)]])
                masks = torch.cat([model.classes.lung_logit(adapter.predict(image)) > 0 for image in images.split(1)])
            dice.append(soft_dice(masks & scored, lungs & scored).mean().item())
        row(name, label, *dice, np.mean(dice))
        yield dice


if __name__ == "__main__":
    bench = Bench.from_command_line(__doc__)
    table = np.mean([list(scores(bench, name)) for name in bench.parts(["stock_batch", "stock_instance"])], axis=0)
    row("held out", "best on the other two", "its Dice", "Dice as shipped")
    for index, site in enumerate(TARGETS):
        best = np.delete(table, index, axis=1).mean(1).argmax()
        row(site, list(VARIANTS)[best], table[best, index], table[0, index])
