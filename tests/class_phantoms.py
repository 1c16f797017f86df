"""Phantoms with bones and, on every other one, an opacity; and models of them."""

import numpy as np
import torch
from helpers import SMALL, by_file, dice, write_bundle, write_png
from monai.networks.nets import UNet
from phantom_models import CONFIG, UNET
from PIL import Image

from medtta.imaging.phantoms import chest

NAMES = ["background", "lung", "clavicles", "opacity"]
LUNG, BONE, OPACITY = 1, 2, 3
SIDE, FILMS = 128, range(100, 132)


def film(seed, is_ill=None):
    """A picture, its label map, and its whole lungs."""
    picture, lungs = chest(seed, (SIDE, SIDE))
    rng, (y, x) = np.random.default_rng(seed), np.indices(lungs.shape)
    top = np.flatnonzero(lungs.any(1))[0]
    bones = (abs(y - top - 14) < 4) & (abs(abs(x - SIDE / 2) - 24) < 16)
    is_ill = seed % 2 if is_ill is None else is_ill
    patch = np.hypot(y - top - 42, x - rng.choice([36, 96])) < rng.uniform(10, 18) * is_ill
    picture = np.where(bones, 1, np.where(patch & lungs, picture + 0.17 + 0.07 * np.sin(x + y), picture))
    return picture, np.where(bones, BONE, np.where(patch & lungs, OPACITY, lungs)), lungs


def without_bones(seed):
    picture, labels, _ = film(seed)
    return np.where(labels == BONE, chest(seed, labels.shape)[0], picture)


def other_scanner(picture):
    return picture**2.2


def trained(channels, loss):
    torch.manual_seed(0)
    pictures, labels, _ = zip(*map(film, range(32)), strict=True)
    images = torch.stack([SMALL(torch.tensor(it, dtype=torch.float32)[None]).as_tensor() for it in pictures])
    net, labels = UNet(out_channels=channels, **UNET), torch.tensor(np.stack(labels))[:, ::2, ::2]
    optimizer = torch.optim.Adam(net.parameters(), 2e-2)
    for step in range(260):
        optimizer.param_groups[0]["lr"] = 2e-2 * min(2 - step / 130, 1)
        optimizer.zero_grad()
        some = torch.randperm(32)[:8]
        loss(net(images[some] ** (0.8 + 0.4 * torch.rand(8, 1, 1, 1))), labels[some]).backward()
        optimizer.step()
    return net.eval()


def as_bundle(folder, net, names):
    config = CONFIG | {"network_def": CONFIG["network_def"] | {"out_channels": len(names)}}
    metadata = {"network_data_format": {"outputs": {"pred": {"channel_def": dict(enumerate(names))}}}}
    return write_bundle(folder, config, net.state_dict(), metadata)


def write_site(folder, look, is_ill=None, seeds=FILMS):
    for seed in seeds:
        picture, labels, _ = film(seed, is_ill)
        write_png(folder / f"in/{seed}.png", look(picture))
        write_png(folder / f"labels/{seed}.png", labels / 255)
    return folder


def labelmap(run, file):
    return np.asarray(Image.open(run.path / by_file(run)[file].labelmap))


def scores(run, number, truth_number=None, is_ill=None):
    """Mean Dice where the class is there, and the share of false alarms where it isn't."""
    pairs = [
        (labelmap(run, it.file) == number, film(int(it.file[:3]), is_ill)[1] == (truth_number or number))
        for it in run.results
    ]
    found = [dice(mask, truth) for mask, truth in pairs if truth.any()]
    return np.mean(found or [1]), np.mean([mask.mean() > 0.01 for mask, truth in pairs if not truth.any()] or [0])
