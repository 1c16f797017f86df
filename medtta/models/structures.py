"""The classes of a model that has more than one, such as right lung, left lung and heart."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from medtta.models.outputs import OutputClasses


@dataclass(frozen=True)
class Structure:
    """In a label map, the structures of a model are numbered from 1 in the order of their channels."""

    channel: int
    name: str
    is_lung: bool
    may_overlap: bool
    """It has a sigmoid of its own."""


def structures_of(logits: Tensor, classes: OutputClasses, names: Sequence[str]) -> tuple[Structure, ...]:
    """From a network's output for one picture. Nothing for a model of one class."""
    lungs, is_sigmoid = classes.lung_channels(logits), classes.is_sigmoid(logits)
    names = names if len(names) == logits.shape[1] else [""] * logits.shape[1]
    others = [channel for channel in range(len(names)) if channel not in lungs]
    background = [channel for channel in others if names[channel].casefold() in ("background", "bg")]
    if not background and (not is_sigmoid or (0 in others and not names[0] and logits[0, 0, 2, 2] > 0)):
        background = others[:1]
    channels = [channel for channel in range(len(names)) if channel not in background[:1]]
    found = tuple(
        Structure(it, names[it] or f"{'lung' if it in lungs else 'class'} {number}", it in lungs, is_sigmoid)
        for number, it in enumerate(channels, 1)
    )
    return found if len(found) > 1 else ()


def structure_logits(logits: Tensor, structures: Sequence[Structure]) -> Tensor:
    """(C, H, W) to (structures, H, W). In a softmax each competes only within the lungs, or only outside them."""
    lungs, found = {it.channel for it in structures if it.is_lung}, []
    for it in structures:
        rivals = [other for other in range(len(logits)) if other != it.channel and (other in lungs) == it.is_lung]
        found.append(logits[it.channel] - (logits[rivals].amax(0) if rivals and not it.may_overlap else 0))
    return torch.stack(found) if found else logits[:0]
