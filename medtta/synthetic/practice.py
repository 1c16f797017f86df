"""A checkpoint and a new hospital's films, all from drawn chests, for docs/tutorial.md.

python -m medtta.synthetic.practice practice
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.losses import DiceCELoss
from monai.networks.nets import UNet
from torch import nn

from medtta.imaging.phantoms import chest
from medtta.imaging.ranges import unit_range
from medtta.io.atomic import write_atomically
from medtta.io.masks import png
from medtta.synthetic.dicom import save, synthetic_dicom

FILMS, STEPS, SIZE = 100, 150, (96, 96)


def write_practice(folder: Path) -> None:
    folder.mkdir()
    for number in range(FILMS):
        picture, lungs = chest(1000 + number, (200, 180))
        tags: dict[str, Any] = {"PatientSex": "FM"[number % 2], "PatientAge": f"{20 + number * 7 % 60:03}Y"}
        film = synthetic_dicom(
            picture**2.5, f"practice/{number}", ManufacturerModelName="Ward", ViewPosition="PA", **tags
        )
        save(film, folder / f"dicom/{number}.dcm")
        write_atomically(folder / f"labels/{number}.dcm.png", png(lungs))
    weights = {f"net.{name}": tensor for name, tensor in _trained().state_dict().items()}
    torch.save({"global_step": STEPS, "state_dict": weights}, folder / "model.ckpt")


def _trained() -> nn.Module:
    torch.manual_seed(0)
    pictures, lungs = zip(*(chest(seed, SIZE) for seed in range(32)), strict=True)
    images, masks = (torch.tensor(np.stack(it))[:, None].float() for it in (pictures, lungs))
    network = UNet(2, 1, 2, channels=(8, 16, 32, 64), strides=(2, 2, 2), norm="batch")
    optimiser, loss = torch.optim.Adam(network.parameters(), 1e-2), DiceCELoss(to_onehot_y=True, softmax=True)
    for batch in torch.randint(len(images), (STEPS, 4)):
        optimiser.zero_grad()
        loss(network(unit_range(images[batch])), masks[batch]).backward()
        optimiser.step()
    return network


if __name__ == "__main__":
    write_practice(Path(sys.argv[1]))
