"""Short trainings at 128 px: normalisation, the guide, another architecture, and ITTA's parts."""

from typing import Any

import numpy as np
from common import FIRST_THREE, Bench, row

import medtta

TIG = {"_target_": "medtta.TIGUNetPlusPlus"}
UNET = {"_target_": "UNet", "spatial_dims": 2, "in_channels": 1, "out_channels": 2, "num_res_units": 2, "norm": "batch"}
RECIPES: dict[str, dict[str, Any]] = {
    "batch": {"network": TIG},
    "instance": {"network": TIG | {"norm": ["instance", {"affine": True}]}},
    "group": {"network": TIG | {"norm": ["group", {"num_groups": 8}]}},
    "unguided": {"network": TIG | {"guided": False}, "guide": False},
    "unet": {"network": UNET | {"channels": [16, 32, 64, 128, 256], "strides": [2, 2, 2, 2]}, "guide": False},
    "itta": {"network": TIG, "itta_epochs": 3, "itta_learning_rate": 3e-5},
}
TEST_TIME = {
    "no test-time step": {"method": "none"},
    "step with f_w": {"method": "itta"},
    "step without f_w": {"method": "itta", "itta": {"learned_loss": False, "plain_learning_rate": 0.02}},
}

if __name__ == "__main__":
    bench = Bench.from_command_line(__doc__)
    export = bench.export("targets", FIRST_THREE)
    row("training", "test time", "validation", "perturbed", *FIRST_THREE, "mean")
    for name in bench.parts(RECIPES):
        training = bench.train(f"ablation-{name}", {"size": 128, "epochs": 24} | RECIPES[name])
        for label in list(TEST_TIME)[: {"itta": 3}.get(name, 1)]:
            out = bench.work / "runs" / f"ablation-{name}-{label}"
            medtta.adapt(export / "dicom", out, model=training.model, config=TEST_TIME[label])
            scores = medtta.evaluate(out, labels=export / "labels", ignore=export / "ignore").scanners
            dice = [next(it.dice for it in scores if site in it.scanner) for site in FIRST_THREE]
            row(name, label, training.chosen.dice, training.chosen.perturbed_dice, *dice, np.mean(dice))
