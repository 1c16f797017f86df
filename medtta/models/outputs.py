"""Reading a network's output, whatever its form."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from medtta.models.structures import LUNGS, Structure, named

_SIDE_OUTPUT = re.compile("aux|deep|side|feat|embed|hidden|attention|attn|edge|boundar|recon")


def plain_tensor(tensor: Tensor) -> Tensor:
    """Drop MONAI's metadata, which slows every operation."""
    return tensor.as_subclass(Tensor)


def main_output(output: Any, size: tuple[int, ...] | None = None, name: str | None = None) -> Tensor:
    """One float32 tensor, of `size` if given. Of several outputs, the one of this `name`, or else the likeliest."""
    maps = output_maps(output)
    logits = plain_tensor(maps[likeliest_outputs(maps)[0] if name is None else name]).float().contiguous()
    return logits if size is None or logits.shape[-2:] == size else F.interpolate(logits, size, mode="bilinear")


def output_maps(output: Any, name: str = "") -> dict[str, Tensor]:
    """Each output that is a batch of pictures, as (N, C, H, W), by its key or its position."""
    if isinstance(output, Tensor):
        return {name: output[:, None] if output.ndim == 3 else output} if output.ndim in (3, 4) else {}
    parts = output.items() if isinstance(output, Mapping) else enumerate(output) if isinstance(output, Sequence) else ()
    inner = (output_maps(part, f"{name}.{key}".lstrip(".")) for key, part in parts if not isinstance(part, str))
    return {key: it for maps in inner for key, it in maps.items()}


def likeliest_outputs(maps: Mapping[str, Tensor], classes: int = 0) -> list[str]:
    """The segmentation first. Its name may tell; deep supervision is smaller; and otherwise the order decides."""
    if not maps:
        raise ValueError("the network gives no output of shape (N, C, H, W)")

    def rank(name: str) -> tuple[bool, bool, int]:
        is_side_output = bool(_SIDE_OUTPUT.search(name.casefold()))
        return is_side_output, maps[name].shape[1] != classes, -maps[name].shape[2:].numel()

    return sorted(maps, key=rank)


@dataclass(frozen=True)
class OutputClasses:
    """What a network's output channels mean. With no arguments, all but a softmax's first are lung.

    Args:
        sigmoid: each channel has a sigmoid of its own. A single channel always has.
        lungs: the channels that are lung.
        structures: every class but the background. Empty for a model whose one class is the lungs.
    """

    sigmoid: bool = False
    lungs: tuple[int, ...] = ()
    structures: tuple[Structure, ...] = ()

    @property
    def has_lungs(self) -> bool:
        return bool(self.lungs or not self.structures)

    @property
    def others(self) -> list[Structure]:
        """The classes that aren't lung."""
        return [it for it in self.structures if not it.is_lung]

    @property
    def overlying(self) -> list[Structure]:
        """The classes that the reference doesn't know."""
        return [it for it in self.structures if not it.is_known]

    def needed(self, names: Sequence[str]) -> list[str]:
        """The classes that the setting `classes` names, as the model spells them. With none, all are needed."""
        return [it.name for it in named(names, self.structures or [LUNGS], "classes")]

    def as_softmax(self, logits: Tensor) -> Tensor:
        """Logits for a softmax over axis 1. Each sigmoid channel becomes a two-class image of its own."""
        if not self.is_sigmoid(logits):
            return logits
        logits = logits.flatten(0, 1)[:, None]
        return torch.cat([torch.zeros_like(logits), logits], 1)

    def logit_of(self, logits: Tensor, channels: Sequence[int]) -> Tensor:
        """(N, 1, H, W) log-odds of any of `channels` against all the others."""
        if self.is_sigmoid(logits):
            return logits[:, channels].amax(1, keepdim=True)
        if logits.shape[1] == 2:
            return (logits[:, channels[0]] - logits[:, 1 - channels[0]])[:, None]
        rest = [channel for channel in range(logits.shape[1]) if channel not in channels]
        own, others = (reduce(torch.logaddexp, (logits[:, it] for it in group)) for group in (channels, rest))
        return (own - others)[:, None]

    def mask_channels(self, logits: Tensor) -> list[int]:
        """Those that make up `masks/`: the lungs, or without them all classes."""
        foreground = [it.channel for it in self.structures] or range(not self.is_sigmoid(logits), logits.shape[1])
        return list(self.lungs or foreground)

    def mask_logit(self, logits: Tensor) -> Tensor:
        return self.logit_of(logits, self.mask_channels(logits))

    def with_mask_logit(self, logits: Tensor, wanted: Tensor) -> Tensor:
        """`logits` with the mask's channels moved together, so that their log-odds are `wanted`."""
        moved = logits.clone()
        moved[:, self.mask_channels(logits)] += wanted - self.mask_logit(logits)
        return moved

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid() if self.is_sigmoid(logits) else logits.softmax(1)

    def weighted_mean(self, logits: Tensor, weights: Tensor | float) -> Tensor:
        """The (1, C, H, W) logits of a batch's mean probabilities."""
        mean = (weights * self.probabilities(logits)).sum(0, keepdim=True)
        return mean.logit(1e-7) if self.is_sigmoid(logits) else mean.clamp_min(1e-9).log()

    def with_channels_of(self, logits: Tensor, other: Tensor, channels: Sequence[int]) -> Tensor:
        """`logits`, but with the probabilities that `other` gives these channels."""
        if self.is_sigmoid(logits):
            return logits.index_copy(1, logits.new_tensor(channels).long(), other[:, channels])
        taken = other.softmax(1)[:, channels]
        chances = logits.index_fill(1, logits.new_tensor(channels).long(), -torch.inf).softmax(1)
        chances *= (1 - taken.sum(1, keepdim=True)).clamp_min(0)
        chances[:, channels] = taken
        return chances.clamp_min(1e-9).log()

    def is_sigmoid(self, logits: Tensor) -> bool:
        return self.sigmoid or logits.shape[1] == 1


def are_probabilities(output: Tensor) -> bool:
    """Some networks end in their own sigmoid or softmax. Logits never stay between 0 and 1."""
    return bool(output.min() >= 0 and output.max() <= 1)


def are_class_numbers(output: Tensor) -> bool:
    """Some networks end in an argmax."""
    return output.shape[1] == 1 and bool(output.min() >= 0) and torch.equal(output, output.round())


def sums_to_one(output: Tensor) -> bool:
    return output.shape[1] > 1 and torch.allclose(output.sum(1), output.new_ones(()), atol=0.02)


def as_logits(probabilities: Tensor) -> Tensor:
    return probabilities.clamp_min(1e-6).log() if sums_to_one(probabilities) else probabilities.logit(1e-6)
