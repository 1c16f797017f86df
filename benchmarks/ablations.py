"""ITTA's ablation and the threshold guide's trial, on networks trained briefly on Shenzhen with little augmentation."""

from typing import Any

import numpy as np
from common import CONFIGS, UNSEEN, Bench, row

import medtta
from medtta.adaptation.methods import make_adapter
from medtta.anatomy.reference import load_reference
from medtta.imaging.dice import dice

TIG = {"_target_": "medtta.TIGUNetPlusPlus"}
UNET = {"_target_": "UNet", "spatial_dims": 2, "in_channels": 1, "out_channels": 2, "num_res_units": 2, "norm": "batch"}
PLAIN = {"network": UNET | {"channels": [16, 32, 64, 128, 256], "strides": [2, 2, 2, 2]}, "guide": False}
RECIPE = {"size": 128, "epochs": 16, "strong_augmentation": False}
NONE = {"method": "none"}
TEST_TIME: dict[str, Any] = {
    "no test-time step": NONE,
    "itta": {"method": "itta"},
    "without f_w": {"method": "itta", "itta": {"learned_loss": False}},
    "entropy in place of the learned loss": {"method": "itta", "itta": {"loss": "entropy"}},
    "mixed style in place of the source's": {"method": "itta", "itta": {"style": "mixed"}},
    "as published": CONFIGS / "itta_reference.yaml",
}


def scores(model: Any, config: Any, sites: list) -> list[float]:
    found = []
    for images, lungs, scored in sites:
        adapter = make_adapter(model.network, model.classes, medtta.Settings.load(config), load_reference())
        masks = (model.classes.mask_logit(adapter(image)) > 0 for image in images.split(1))
        found.append(
            float(
                np.mean(
                    [dice(mask & kept, truth & kept) for mask, truth, kept in zip(masks, lungs, scored, strict=True)]
                )
            )
        )
    return found


def itta(bench: Bench) -> None:
    row("training", "test time", *UNSEEN, "mean")
    from_the_start = {"epochs": 0, "itta_epochs": RECIPE["epochs"], "itta_learning_rate": 2e-3}
    for name, recipe, labels in (
        ("unet", PLAIN, ["no test-time step", "itta"]),
        ("unet-itta", PLAIN | from_the_start, TEST_TIME),
    ):
        model = medtta.load_model(bench.train(name, RECIPE | recipe).model)
        sites = [bench.tensors(site, model) for site in UNSEEN]
        for label in labels:
            row(name, label, *(found := scores(model, TEST_TIME[label], sites)), float(np.mean(found)))


def guide(bench: Bench) -> None:
    row("network", "seed", *(names := ("wingspan_test", *UNSEEN)))
    for name, recipe in (
        ("guided", {"network": TIG}),
        ("unguided", {"network": TIG | {"guided": False}, "guide": False}),
    ):
        models = [
            medtta.load_model(bench.train(f"{name}-{seed}", RECIPE | recipe | {"seed": seed}).model)
            for seed in range(3)
        ]
        sites = [bench.tensors(site, models[0]) for site in names]
        for seed, found in enumerate(each := [scores(model, NONE, sites) for model in models]):
            row(name, seed, *found)
        row(name, "mean", *np.mean(each, 0))


if __name__ == "__main__":
    bench = Bench.from_command_line(__doc__)
    parts = {part.__name__: part for part in (itta, guide)}
    for name in bench.parts(parts):
        parts[name](bench)
