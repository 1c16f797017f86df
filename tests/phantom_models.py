"""Small networks that have only ever seen clean phantoms."""

import numpy as np
import torch
from monai.networks.nets import UNet
from torch.nn import functional as F

from medtta.imaging.phantoms import chest
from medtta.imaging.ranges import unit_range

UNET = {"spatial_dims": 2, "in_channels": 1, "channels": [8, 16, 16], "strides": [2, 2], "norm": "batch"}


def phantoms(seeds):
    images, lungs = (
        torch.from_numpy(np.stack(part))[:, None] for part in zip(*(chest(it, (64, 64)) for it in seeds), strict=True)
    )
    return unit_range(images), lungs


def elsewhere(images):
    """Another scanner's tone curve."""
    return images**2.5


def trained(labels_of, classes=2):
    torch.manual_seed(0)
    net, (images, lungs) = UNet(out_channels=classes, **UNET), phantoms(range(24))
    labels, optimizer = labels_of(images, lungs)[:, 0].long(), torch.optim.Adam(net.parameters(), 2e-2)
    for step in range(150):
        optimizer.zero_grad()
        F.cross_entropy(net(images[step % 3 :: 3]), labels[step % 3 :: 3]).backward()
        optimizer.step()
    return net.eval()


DESCRIBED = {"network": {"_target_": "UNet", "out_channels": 2, **UNET}, "size": 64, "normalisation": "min_max"}
STEPS = [
    {"_target_": "LoadImaged", "reader": "PILReader", "reverse_indexing": False, "ensure_channel_first": True},
    {"_target_": "Resized", "spatial_size": [64, 64], "mode": "area"},
    {"_target_": "ScaleIntensityd"},
]
CONFIG = {
    "network_def": DESCRIBED["network"],
    "preprocessing": {"_target_": "Compose", "transforms": [step | {"keys": "image"} for step in STEPS]},
}
