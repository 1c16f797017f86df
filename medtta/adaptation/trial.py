"""What the channels of a bare network are, found out on the pictures that it is given."""

import warnings

import torch
from torch import Tensor

from medtta.anatomy.chest import chest_of
from medtta.anatomy.reference import HEART, VISIBLE, WHOLE
from medtta.imaging.input_transform import NUMBERS, in_frame, transformed
from medtta.imaging.phantoms import chest
from medtta.imaging.ranges import unit_range
from medtta.models.channels import Trial, UnclearChannels, output_classes
from medtta.models.outputs import OutputClasses
from medtta.models.upright import Upright
from medtta.settings import ModelSettings

BEST_GUESS = 0.4
"""In Dice. Here a network can't be refused, and taking all its channels for lung would be worse than a guess."""


def classes_by_trial(network: Upright, settings: ModelSettings, images: Tensor, anatomy: Tensor) -> OutputClasses:
    """`anatomy` is the reference's logits of `images`. Where it stays unclear, all channels are taken for lung."""
    if network.classes and settings == ModelSettings():
        return network.classes
    try:
        return output_classes(network, settings, lambda: _trial(images, anatomy))
    except UnclearChannels as unclear:
        warnings.warn(f"{unclear}. All of them are taken for lung", stacklevel=5)
        return unclear.all_foreground


def drawn_like(like: Tensor, seed: int) -> tuple[Tensor, Tensor]:
    """A phantom with the shape and range of a batch of one, and its (H, W) lungs."""
    drawn, lungs = (like.new_tensor(it) for it in chest(seed, (like.shape[2], like.shape[3])))
    return torch.lerp(like.amin((2, 3), keepdim=True), like.amax((2, 3), keepdim=True), unit_range(drawn)), lungs > 0


def _trial(images: Tensor, anatomy: Tensor) -> Trial:
    """The scanner may defeat the model, and the chests may be ill. So it gets usual films and a phantom too."""
    phantom, lungs = drawn_like(images[:1], seed=0)
    drawn = torch.zeros_like(anatomy[:1])
    drawn[:, [VISIBLE, WHOLE]] = lungs.float() - 0.5
    images, anatomy = torch.cat([images, phantom]), torch.cat([anatomy, drawn])
    chests = images.new_tensor([chest_of(it) for it in anatomy.split(1)])
    usual, affines = transformed(images, chests, images.new_zeros(len(images), NUMBERS))
    masks = (torch.cat([anatomy, in_frame(anatomy, affines)]) > 0).cpu()
    return Trial(torch.cat([images, usual]), masks[:, VISIBLE], masks[:, HEART], BEST_GUESS)
