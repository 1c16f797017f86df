#!/usr/bin/env python3
"""The speed baseline: what a capable MONAI user writes today to run TENT over a DICOM folder.

pydicom decodes and windows in DataLoader workers, MONAI resizes, TENT takes one step a
radiograph, and each mask is saved as a PNG of the radiograph's size.
Needs monai, pydicom, pillow, pylibjpeg, pylibjpeg-libjpeg and pylibjpeg-openjpeg.
"""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from typing import Any

import pydicom
import torch
from monai.bundle import ConfigParser
from monai.data import DataLoader, Dataset
from monai.transforms import Compose, Resized, ScaleIntensityd
from PIL import Image
from pydicom.pixels import apply_modality_lut, apply_voi_lut


def read(path: Path) -> dict[str, Any]:
    ds = pydicom.dcmread(path)
    grey = torch.from_numpy(apply_voi_lut(apply_modality_lut(ds.pixel_array, ds), ds)).float()
    if ds.PhotometricInterpretation == "MONOCHROME1":
        grey = grey.max() - grey
    return {"image": grey[None], "shape": torch.tensor(grey.shape), "name": path.stem}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dicom", type=Path)
    parser.add_argument("--model", required=True, type=Path, help="the bundle of a BatchNorm network of 256 px")
    parser.add_argument("--out", required=True, type=Path)
    parser.add_argument("--no-adaptation", action="store_true")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)

    bundle = args.model
    config = ConfigParser(ConfigParser.load_config_file(bundle / "configs" / "inference.json"))
    network = config.get_parsed_content("network_def")
    network.load_state_dict(torch.load(bundle / "models" / "model.pt", weights_only=True))
    network.eval().requires_grad_(False)
    if not args.no_adaptation:
        for module in network.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.train().requires_grad_(True)
        optimizer = torch.optim.Adam([p for p in network.parameters() if p.requires_grad], lr=1e-4)

    transform = Compose([read, Resized("image", (256, 256), mode="area"), ScaleIntensityd("image")])
    dataset = Dataset(sorted(args.dicom.rglob("*.dcm")), transform)
    for batch in DataLoader(dataset, num_workers=os.cpu_count() or 1):
        logits = network(batch["image"].as_tensor())
        if not args.no_adaptation:
            (-(logits.softmax(1) * logits.log_softmax(1)).sum(1).mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
        lungs = logits.detach().softmax(1)[:, 1:]
        mask = torch.nn.functional.interpolate(lungs, batch["shape"][0].tolist(), mode="bilinear")[0, 0] > 0.5
        Image.fromarray(mask.byte().numpy() * 255).save(args.out / f"{batch['name'][0]}.png")


if __name__ == "__main__":
    main()
