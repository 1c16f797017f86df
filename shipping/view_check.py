"""Training the view check's head, on the frozen encoder. Every other view is made from frontal chests, or drawn."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from medtta.anatomy.reference import SIZE, reference_input
from medtta.anatomy.view_check import POSES, ViewHead, pool_features
from medtta.imaging import phantoms
from medtta.imaging.augmentation import Augment
from medtta.imaging.ranges import unit_range
from medtta.networks.reference import LUNG, WHOLE_LUNG, ReferenceNetwork
from medtta.networks.tig_unet import TIGUNetPlusPlus
from shipping import other_views

ROUNDS = 330
"""Each makes 24 pictures."""
CORONAL_SLICES = 720
EPOCHS = 10
OTHER = len(POSES)


def train_view_head(network: ReferenceNetwork, chests: Tensor) -> ViewHead:
    """From (N, 1, H, W) frontal chests, which need no labels."""
    features, classes = make_examples(network, chests, ROUNDS)
    slices = coronal_slices(network, chests)
    return fit_head(torch.cat([features, slices]), torch.cat([classes, torch.full((len(slices),), OTHER)]))


@torch.no_grad()
def coronal_slices(network: ReferenceNetwork, chests: Tensor) -> Tensor:
    """Pooled features of what is most like a frontal chest, and so needs examples of its own."""
    augment, rng, features = Augment(1), np.random.default_rng(1), []
    for seed in range(0, CORONAL_SLICES, 4):
        chest = F.adaptive_avg_pool2d(chests[rng.integers(len(chests), size=1).tolist()], SIZE)
        found = TIGUNetPlusPlus.forward(network, reference_input(chest))[0].sigmoid().numpy()
        lungs = [found[LUNG], found[WHOLE_LUNG]] * 2  # A slice may pass through the heart, or behind it.
        drawn = [other_views.as_coronal_ct(seed + index, chest[0, 0].numpy(), it) for index, it in enumerate(lungs)]
        pictures = torch.stack([*map(_as_tensor, drawn)])
        pictures = augment.geometry(pictures, pictures[:, :0], SIZE, strength=rng.uniform(0, 0.8))[0]
        features.append(pool_features(network.encode(reference_input(pictures))))
    return torch.cat(features)


@torch.no_grad()
def make_examples(network: ReferenceNetwork, chests: Tensor, rounds: int, seed: int = 0) -> tuple[Tensor, Tensor]:
    """Pooled features, and their classes."""
    augment, rng, features, classes = Augment(seed), np.random.default_rng(seed), [], list[int]()
    for _ in range(rounds):
        chosen = F.adaptive_avg_pool2d(chests[rng.integers(len(chests), size=9).tolist()], SIZE)
        pictures, views = zip(*_round(network, chosen, augment, rng), strict=True)
        features.append(pool_features(network.encode(reference_input(torch.stack(pictures)))))
        classes += views
    return torch.cat(features), torch.tensor(classes)


def fit_head(features: Tensor, classes: Tensor) -> ViewHead:
    torch.manual_seed(0)
    head, batches = ViewHead(), len(features) // 128
    features = features.contiguous(memory_format=torch.channels_last)
    for member in head.members:
        optimizer = torch.optim.AdamW(member.parameters(), weight_decay=0.1, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=EPOCHS * batches)
        for _ in range(EPOCHS):
            for batch in torch.randperm(len(features)).tensor_split(batches):
                optimizer.zero_grad()
                F.cross_entropy(member(features[batch]), classes[batch], label_smoothing=0.003).backward()
                optimizer.step()
                schedule.step()
    return head.eval()


def _round(
    network: ReferenceNetwork, chests: Tensor, augment: Augment, rng: np.random.Generator
) -> Iterator[tuple[Tensor, int]]:
    def seed() -> int:
        return int(rng.integers(1000, 2**31))  # The sample and the tests draw from lower seeds.

    lungs = TIGUNetPlusPlus.forward(network, reference_input(chests[:1]))[0, LUNG].sigmoid()
    if rng.random() < 0.5:
        chests[1] = _as_tensor(phantoms.chest(seed(), SIZE)[0])
    cropped = augment.crop(chests, chests[:, :0], chance=0.08)[0]
    frontal = _varied(cropped, augment, strength=0.9)
    yield from ((picture, 0) for picture in frontal)
    for picture in frontal[1:6]:
        index = int(rng.integers(1, len(POSES)))
        yield POSES[index].turn.undo(1 - picture if POSES[index].negative else picture), index

    draw: Any = [phantoms.lateral_chest, phantoms.limb, other_views.mammogram, other_views.pattern]
    drawn = [draw[kind](seed(), SIZE) for kind in rng.integers(len(draw), size=2)]
    drawn.append(other_views.coronal_ct(seed(), lungs.numpy()) if rng.random() < 0.6 else other_views.axial_ct(seed()))
    drawn.append(other_views.axial_ct(seed()))
    others = [*map(_as_tensor, drawn), *(_part_of(chests[0], lungs > 0.5, rng) for _ in range(6))]
    for picture in _varied(torch.stack(others), augment, strength=0.4):
        pose = POSES[int(rng.integers(len(POSES))) if rng.random() < 0.25 else 0]
        yield pose.put_right(picture), OTHER


def _varied(pictures: Tensor, augment: Augment, strength: float) -> Tensor:
    """Every other one only moves a little, so that no class is told by the marks of augmentation."""
    moved = augment.geometry(pictures, pictures[:, :0], SIZE, strength)[0]
    moved[::2] = augment.geometry(pictures[::2], pictures[::2, :0], SIZE, 0.1)[0]
    dark = (unit_range(moved[1::2]) < 0.4).float()
    moved[1::2] = augment.appearance(unit_range(moved[1::2]), 0.5 * dark)
    return unit_range(moved)


def _part_of(chest: Tensor, lungs: Tensor, rng: np.random.Generator) -> Tensor:
    """Real texture that is no whole chest: one lung as in a lateral view, a spine, an abdomen or a shoulder."""
    rows, columns = (lungs.any(axis).nonzero()[:, 0].tolist() or [40, 215] for axis in (1, 0))
    middle, half, side = (columns[0] + columns[-1]) // 2, (columns[-1] - columns[0]) / 2, len(lungs)
    if rng.random() < 0.5:
        chest, middle = chest.flip(-1), side - middle
    spine = round(half * rng.uniform(0.25, 0.6))
    one_lung = chest[:, :, : middle + round(half * rng.uniform(-0.05, 0.25))]
    parts = [
        one_lung,
        one_lung,
        _superimposed(chest, middle, rng),
        chest[:, int(rng.integers(side // 3)) :, max(middle - spine, 0) : middle + spine + 1],
        chest[:, min(rows[-1] - int(rng.integers(5, 45)), side - 48) :],
        chest[:, : int(rng.integers(70, 130)), : int(rng.integers(60, 110))],
    ]
    part = F.interpolate(parts[int(rng.integers(len(parts)))][None], SIZE, mode="bilinear")
    margins = (rng.integers(0, 70, 2) * rng.integers(2)).tolist()
    return F.interpolate(F.pad(part, margins), SIZE, mode="bilinear")[0]


def _superimposed(chest: Tensor, middle: int, rng: np.random.Generator) -> Tensor:
    """Both lungs over each other, and the spine across their back, as from the side."""
    width = max(min(middle, chest.shape[-1] - middle), 8)
    right, left = chest[..., middle - width : middle], chest[..., middle : middle + width]
    both = F.interpolate(((right + (left.flip(-1) if rng.random() < 0.5 else left)) / 2)[None], SIZE, mode="bilinear")[
        0
    ]
    spine = chest[..., max(middle - 20, 0) : middle + 20]
    start = int(rng.integers(30, 90))
    window = torch.hann_window(spine.shape[-1])
    both[..., start : start + spine.shape[-1]] += (
        window * (spine - both[..., start : start + spine.shape[-1]]) * rng.uniform(0.3, 0.8)
    )
    return both


def _as_tensor(picture: np.ndarray) -> Tensor:
    return torch.from_numpy(picture).float()[None]
