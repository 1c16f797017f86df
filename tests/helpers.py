import csv
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pydicom
import pytest
import torch
from monai.bundle.utils import DEFAULT_METADATA
from monai.networks import nets
from monai.transforms import Compose, Resize, ScaleIntensity
from PIL import Image
from torch import nn

from medtta.imaging.phantoms import chest
from medtta.synthetic.dicom import save, synthetic_dicom

ROOT = Path(__file__).parents[1]
SHAPE = (160, 128)
SMALL = Compose([Resize((64, 64), mode="area"), ScaleIntensity()])

NETWORKS = {
    "UNet": lambda: nets.UNet(2, 1, 1, (4, 8, 16), (2, 2), num_res_units=1),
    "BatchUNet": lambda: nets.UNet(2, 1, 2, (4, 8, 16), (2, 2), num_res_units=1, norm="batch", dropout=0.3),
    "BasicUNetPlusPlus": lambda: nets.BasicUNetPlusPlus(2, 1, 3, (4, 4, 4, 8, 8, 4)),
    "DynUNet": lambda: nets.DynUNet(2, 1, 2, [3] * 4, [1, 2, 2, 2], [2] * 3, [4, 8, 8, 8], deep_supervision=True),
    "SegResNet": lambda: nets.SegResNet(2, 8, 1, 2, blocks_down=(1, 1, 1), blocks_up=(1, 1)),
    "AttentionUnet": lambda: nets.AttentionUnet(2, 1, 1, (4, 8, 16), (2, 2)),
    "LayerNorm": lambda: nn.Sequential(
        nn.Conv2d(1, 4, 3, padding=1), nn.LayerNorm((4, 64, 64), elementwise_affine=False), nn.Conv2d(4, 2, 1)
    ),
}


def network(name, seed=0):
    torch.manual_seed(seed)
    return NETWORKS[name]().eval()


def pictures(count, first=0, side=64):
    return torch.stack([torch.from_numpy(chest(first + seed, (side, side))[0])[None] for seed in range(count)])


def write_chest(path, seed=0, look=lambda picture: picture, **tags):
    picture, lungs = chest(seed, SHAPE)
    save(synthetic_dicom(look(picture), f"{seed}{sorted(tags.items())}", **tags), path)
    return lungs


def write_export(folder, scanners, each):
    for number, scanner in enumerate(scanners):
        for index in range(each):
            name = f"{scanner}{index}"
            path = folder / "dicom" / f"{name}.dcm"
            lungs = write_chest(
                path, 100 * number + index, lambda it, n=number: it ** (1 + n), ManufacturerModelName=scanner
            )
            write_png(folder / "labels" / f"{name}.png", lungs)
    return folder


def write_png(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.rint(values * 255).astype(np.uint8)).save(path)


def edit(path, row=60):
    """Takes a band out of a mask, as a person might in another program. Returns the file's new content."""
    mask = np.asarray(Image.open(path)) > 0
    mask[row : row + 10] = False
    write_png(path, mask)
    return path.read_bytes()


def write_bundle(folder, config, weights, metadata=None):
    (folder / "configs").mkdir(parents=True)
    (folder / "models").mkdir()
    (folder / "configs" / "inference.json").write_text(json.dumps(config))
    (folder / "configs" / "metadata.json").write_text(json.dumps(metadata or {}))
    torch.save(weights, folder / "models" / "model.pt")
    return folder


def mask_of(run, file):
    (result,) = (result for result in run.results if result.file == file)
    return np.asarray(Image.open(run.path / result.mask)) > 0


def by_file(run):
    return {result.file: result for result in run.results}


def dice(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum())


def rows(path):
    with path.open(newline="", encoding="utf-8") as table:
        return list(csv.DictReader(table))


def outputs(run):
    """Everything in a run folder that two equal runs share."""
    paths = [path for name in ("masks", "abstained", "uncertain", "previews") for path in (run / name).rglob("*")]
    paths += [run / "results.csv", run / "flagged.csv"]
    return {str(path.relative_to(run)): path.read_bytes() for path in paths if path.is_file()}


def contents(folder):
    return {str(it.relative_to(folder)): it.read_bytes() for it in folder.rglob("[!.]*") if it.is_file()}


def retag(path):
    dataset = pydicom.dcmread(path)
    dataset.StudyDescription, dataset.SOPInstanceUID = f"{dataset.get('StudyDescription', '')}x", "1.2.3"
    dataset.save_as(path)


def program(name):
    found = shutil.which(name) or shutil.which(name, path="/usr/sbin")
    if not found and not os.environ.get("CI"):
        pytest.skip(f"{name} is not installed")
    assert found, f"CI must install {name}"
    return found


def run_in_monai(bundle, images, out):
    """Each file's class numbers, from MONAI's own command line."""
    configs = ["--config_file", bundle / "configs/inference.json", "--meta_file", bundle / "configs/metadata.json"]
    folders = ["--bundle_root", bundle, "--dataset_dir", images, "--output_dir", out]
    done = subprocess.run(
        [sys.executable, "-m", "monai.bundle", "run", *configs, *folders], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    metadata = json.loads((bundle / "configs/metadata.json").read_text())
    assert metadata.keys() >= DEFAULT_METADATA.keys() - {"changelog"} and (bundle / "LICENSE").exists()
    tensor = {"type", "format", "modality", "num_channels", "spatial_shape", "dtype", "value_range", "is_patch_data"}
    assert all(it.keys() > tensor for side in metadata["network_data_format"].values() for it in side.values())
    return {it.stem: np.asarray(Image.open(it)) for it in out.iterdir()}
