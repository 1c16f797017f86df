"""Training the view check, from frontal chests alone: every other view is made from them, or drawn.

python -m medtta.training.view_check IMAGES LABELS medtta/weights/view_check.safetensors
"""

import sys
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor
from torch.nn import functional as F

from medtta.anatomy.view_check import VIEWS, view_input, view_network
from medtta.devices import mixed_precision
from medtta.imaging import phantoms
from medtta.imaging.augmentation import Augment
from medtta.imaging.ranges import unit_range
from medtta.training.data import load_pairs

SIZE = (128, 128)
STEPS = 2500


def train_view_check(images: Path, labels: Path, out: Path) -> None:
    torch.manual_seed(0)
    augment, network = Augment(0), view_network().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    chests, lungs = load_pairs(images, labels, SIZE[0])
    drawn = [phantoms.chest(seed, SIZE) for seed in range(1000, 1030)]
    chests = torch.cat([chests, _stacked([image for image, _ in drawn])])
    lungs = torch.cat([lungs.float(), _stacked([mask for _, mask in drawn])])
    others = _stacked(
        [draw(seed, SIZE) for seed in range(1000, 1100) for draw in (phantoms.lateral_chest, phantoms.limb)]
    )

    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=STEPS)
    for _ in range(STEPS):
        chosen = torch.randint(len(chests), (24,))
        inputs, views = _batch(chests[chosen], lungs[chosen], others[torch.randint(len(others), (3,))], augment)
        with mixed_precision(inputs.device):
            logits = network(inputs)
        optimizer.zero_grad()
        F.cross_entropy(logits.float(), views, label_smoothing=0.01).backward()
        optimizer.step()
        schedule.step()
    safetensors.torch.save_file({name: value.contiguous() for name, value in network.state_dict().items()}, out)


def _batch(chests: Tensor, lungs: Tensor, drawn: Tensor, augment: Augment) -> tuple[Tensor, Tensor]:
    parts = torch.cat([_part_of(chests[:9], lungs[:9]), drawn, _patterns(2)])
    parts, _ = augment.geometry(parts, parts[:, :0], SIZE, strength=0.4)
    parts = augment.appearance(parts, (unit_range(parts) < 0.4).float() * (torch.rand(len(parts), 1, 1, 1) < 0.3))
    frontal = augment.appearance(*augment.geometry(chests[9:], lungs[9:], SIZE, strength=1.1))
    slanted = _turned(frontal[:1], torch.empty(1).uniform_(0.7, 2.4) * (-1) ** torch.randint(2, (1,)))
    groups = [
        ("frontal", frontal),
        ("rotated", torch.cat([frontal[1:3].rot90(1, (2, 3)), frontal[3:5].rot90(3, (2, 3)), slanted])),
        ("upside down", frontal[5:9].flip(2)),
        ("negative", 1 - frontal[9:13]),
        ("other", torch.cat([parts, 1 - parts[::5], parts[1::5].mT, _patterns(2), 1 - frontal[13:14].flip(2)])),
        ("other", frontal[14:] + torch.randn(1, 1, *SIZE) * torch.empty(1).uniform_(0.5, 3)),
    ]
    views = torch.tensor([VIEWS.index(name) for name, group in groups for _ in group])
    return view_input(torch.cat([group for _, group in groups])), views


def _part_of(chests: Tensor, lungs: Tensor) -> Tensor:
    """Half a chest, which looks like a lateral view; an abdomen; a shoulder."""
    parts = []
    for index, (chest, mask) in enumerate(zip(chests, lungs, strict=True)):
        rows, columns = (mask[0].amax(axis).gt(0.5).nonzero()[[0, -1], 0].tolist() for axis in (1, 0))
        middle, slack = sum(columns) // 2, int(torch.randint(-4, 10, ()))
        crops = [
            chest[:, :, : middle + slack],
            chest[:, :, middle - slack :],
            chest[:, :, : middle + slack],
            chest[:, min(rows[1] - 15 - slack, 96) :],
            chest[:, : 50 + 2 * slack, : 45 + slack],
        ]
        part = F.interpolate(crops[index % 5][None], SIZE, mode="bilinear")
        margins = torch.randint(0, 30, (2,)).tolist()
        parts.append(F.interpolate(F.pad(part, margins), SIZE, mode="bilinear"))
    return torch.cat(parts)


def _patterns(count: int) -> Tensor:
    """Noise of every grain, some of it mirrored like a body, some of it hard-edged."""
    made = []
    for _ in range(count):
        cells = (2 ** torch.empty(1).uniform_(1, 7) * torch.empty(2).uniform_(1, 1.6)).int().tolist()
        noise = F.interpolate(torch.randn(1, 1, *cells), SIZE, mode="bicubic" if torch.rand(()) < 0.8 else "nearest")
        noise = noise + noise.flip(-1) * (torch.rand(()) < 0.5)
        made.append(torch.sigmoid(noise * 2 ** torch.empty(1).uniform_(-1, 3)))
    return torch.cat(made)


def _turned(images: Tensor, angle: Tensor) -> Tensor:
    matrix = torch.stack([angle.cos(), -angle.sin(), 0 * angle, angle.sin(), angle.cos(), 0 * angle], 1).view(-1, 2, 3)
    return F.grid_sample(images, F.affine_grid(matrix, list(images.shape), False), align_corners=False)


def _stacked(pictures: list[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.stack(pictures)).float()[:, None]


if __name__ == "__main__":
    train_view_check(*map(Path, sys.argv[1:]))
