"""Train the stock models with plain MONAI, into WORK/models. They stand in for users' own models.

Networks, classes and preprocessing are those of the tables' models. Their own training schedule was not kept, so the
models that this trains will score somewhat differently. A training site is laid out as the others are, with a folder of
masks for each class but the lungs.
"""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from common import Bench, row
from monai import transforms as T
from monai.bundle import ConfigParser
from monai.losses import DiceCELoss

STEPS, BATCH = int(os.environ.get("STEPS", "2000")), 8
UNET = {"_target_": "UNet", "channels": [16, 32, 64, 128, 256], "strides": [2] * 4, "num_res_units": 2, "norm": "batch"}
NARROW = UNET | {"channels": [12, 24, 48, 96, 128]}
ATTENTION = {"_target_": "AttentionUnet", "channels": [8, 16, 32, 64, 128], "strides": [2] * 4}
SEGRESNET = {"_target_": "SegResNet", "init_filters": 8, "blocks_down": [1, 1, 2, 2, 2], "blocks_up": [1] * 4}
LUNG, BONES = ("background", "lung"), ("lung", "heart", "clavicles")


@dataclass(frozen=True)
class Recipe:
    network: dict[str, Any]
    site: str
    classes: tuple[str, ...] = LUNG
    """With a background they are a softmax, and otherwise sigmoids."""
    size: int = 256
    scaling: str = "ScaleIntensityd"
    columns_first: bool = False


RECIPES = {
    "stock_batch": Recipe(UNET, "sites/shenzhen_train"),
    "stock_instance": Recipe(UNET | {"norm": "instance"}, "sites/shenzhen_train", ("lung",), columns_first=True),
    "stock_attention": Recipe(ATTENTION, "sites/montgomery", ("lung",), columns_first=True),
    "stock_three_class": Recipe(
        NARROW, "training/wingspan", ("background", "right lung", "left lung", "heart"), scaling="NormalizeIntensityd"
    ),
    "stock_behind_heart": Recipe(
        SEGRESNET | {"norm": ["group", {"num_groups": 4}]}, "training/guangzhou", ("lung",), 160
    ),
    "stock_clavicles": Recipe(NARROW, "sites/jsrt_train", BONES, 224),
    "stock_clavicles_softmax": Recipe(
        NARROW | {"norm": "instance"}, "sites/jsrt_train", ("background", *BONES), 224, "NormalizeIntensityd"
    ),
    "stock_no_lungs": Recipe(NARROW, "sites/jsrt_train", ("clavicles",), 192),
    "stock_infection": Recipe(NARROW, "sites/infection_train", (*LUNG, "infection"), 192),
    "stock_512": Recipe(
        UNET | {"channels": [16, 32, 64, 128, 256, 256], "strides": [2] * 5}, "sites/shenzhen_train", size=512
    ),
    "stock_30m": Recipe(UNET | {"channels": [32, 64, 128, 256, 512, 1120], "strides": [2] * 5}, "sites/shenzhen_train"),
}


def config_of(recipe: Recipe) -> dict[str, Any]:
    network = recipe.network | {"spatial_dims": 2, "in_channels": 1, "out_channels": len(recipe.classes)}
    loader = {"ensure_channel_first": True, "reader": "PILReader", "reverse_indexing": recipe.columns_first}
    steps = {"LoadImaged": loader, "Resized": {"spatial_size": [recipe.size] * 2, "mode": "area"}, recipe.scaling: {}}
    activation = {"softmax" if "background" in recipe.classes else "sigmoid": True}

    def composed(key: str, steps: dict[str, dict]) -> dict[str, Any]:
        return {"_target_": "Compose", "transforms": [{"_target_": it, "keys": key} | steps[it] for it in steps]}

    return {
        "network_def": network,
        "preprocessing": composed("image", steps),
        "postprocessing": composed("pred", {"Activationsd": activation}),
    }


def examples(site: Path, recipe: Recipe, steps: T.Compose) -> torch.Tensor:
    """Each picture, with its classes as further channels. In a softmax, a later class covers an earlier one."""
    read_mask, found = T.Compose(steps.transforms[:2]), []
    folders = ["masks" if it == "lung" else it.replace(" ", "_") for it in recipe.classes if it != "background"]
    for path in sorted(site.glob("images/*.png")):
        masks = torch.cat([read_mask({"image": site / it / path.name})["image"].as_tensor() > 127 for it in folders])
        if "background" in recipe.classes:
            numbers = (masks * torch.arange(1, len(masks) + 1)[:, None, None]).amax(0)
            masks = numbers == torch.arange(len(recipe.classes))[:, None, None]
        found.append(torch.cat([steps({"image": path})["image"].as_tensor(), masks]))
    return torch.stack(found)


def train(recipe: Recipe, data: Path, out: Path) -> float:
    torch.manual_seed(0)
    parser, device = ConfigParser(config := config_of(recipe)), "cuda" if torch.cuda.is_available() else "cpu"
    network = parser.get_parsed_content("network_def").to(device)
    pictures = examples(data / recipe.site, recipe, parser.get_parsed_content("preprocessing")).to(device)
    is_softmax = "background" in recipe.classes
    loss_of, optimiser = DiceCELoss(softmax=is_softmax, sigmoid=not is_softmax), torch.optim.Adam(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, total_steps=STEPS)
    for chosen in torch.randint(len(pictures), (STEPS, BATCH)):
        shifts = (torch.eye(2, 3) + 0.04 * torch.randn(BATCH, 2, 3)).to(device)
        grid = torch.nn.functional.affine_grid(shifts, [BATCH, *pictures.shape[1:]], align_corners=False)
        batch = torch.nn.functional.grid_sample(pictures[chosen], grid, padding_mode="border", align_corners=False)
        optimiser.zero_grad()
        (loss := loss_of(network(batch[:, :1]), batch[:, 1:])).backward()
        optimiser.step()
        schedule.step()
    names = {"channel_def": dict(enumerate(recipe.classes))}
    for folder in ("configs", "models"):
        (out / folder).mkdir(parents=True, exist_ok=True)
    (out / "configs/inference.json").write_text(json.dumps(config, indent=1))
    (out / "configs/metadata.json").write_text(json.dumps({"network_data_format": {"outputs": {"pred": names}}}))
    torch.save(network.cpu().state_dict(), out / "models/model.pt")
    return loss.item()


if __name__ == "__main__":
    bench = Bench.from_command_line(__doc__)
    torch.set_num_threads(os.cpu_count() or 1)
    for name in bench.parts(RECIPES):
        row(name, train(RECIPES[name], bench.data, bench.work / "models" / name))
