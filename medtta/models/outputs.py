"""Reading a network's output, whatever its form."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


def plain(tensor: Tensor) -> Tensor:
    """Drop MONAI's metadata, which slows every operation."""
    return tensor.as_subclass(Tensor)


def main_output(output: Any, size: tuple[int, ...] | None = None) -> Tensor:
    """One float32 tensor, of `size` if given. Networks with several outputs put their main one first."""
    while isinstance(output, Mapping | list | tuple):
        output = next(iter(output.values() if isinstance(output, Mapping) else output))
    logits = plain(output).float().contiguous()
    return logits if size is None or logits.shape[-2:] == size else F.interpolate(logits, size, mode="bilinear")


@dataclass(frozen=True)
class OutputClasses:
    """What a network's output channels mean.

    Args:
        sigmoid: each channel has a sigmoid of its own. A single channel always has.
        lungs: the channels that are lung; by default all but a softmax's first.
    """

    sigmoid: bool = False
    lungs: tuple[int, ...] = ()

    def as_text(self) -> str:
        """For MONAI's metadata, which takes nested values apart."""
        return json.dumps(asdict(self))

    @classmethod
    def from_text(cls, text: str) -> "OutputClasses":
        values = json.loads(text)
        return cls(values["sigmoid"], tuple(values["lungs"]))

    def as_softmax(self, logits: Tensor) -> Tensor:
        """Logits for a softmax over axis 1. Each sigmoid channel becomes a two-class image of its own."""
        if not self.is_sigmoid(logits):
            return logits
        logits = logits.flatten(0, 1)[:, None]
        return torch.cat([torch.zeros_like(logits), logits], 1)

    def lung_logit(self, logits: Tensor) -> Tensor:
        """(N, 1, H, W) log-odds of any lung class against all the others."""
        lungs = self.lung_channels(logits)
        if self.is_sigmoid(logits):
            return logits[:, lungs].amax(1, keepdim=True)
        if logits.shape[1] == 2:
            return (logits[:, lungs[0]] - logits[:, 1 - lungs[0]])[:, None]
        others = [channel for channel in range(logits.shape[1]) if channel not in lungs]
        return logits[:, lungs].logsumexp(1, keepdim=True) - logits[:, others].logsumexp(1, keepdim=True)

    def with_lung_logit(self, logits: Tensor, wanted: Tensor) -> Tensor:
        """`logits` with the lung channels moved together, so that their log-odds are `wanted`."""
        moved = logits.clone()
        moved[:, self.lung_channels(logits)] += wanted - self.lung_logit(logits)
        return moved

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid() if self.is_sigmoid(logits) else logits.softmax(1)

    def weighted_mean(self, logits: Tensor, weights: Tensor) -> Tensor:
        """The (1, C, H, W) logits of a batch's mean probabilities."""
        mean = (weights * self.probabilities(logits)).sum(0, keepdim=True)
        return mean.logit(1e-7) if self.is_sigmoid(logits) else mean.clamp_min(1e-9).log()

    def is_sigmoid(self, logits: Tensor) -> bool:
        return self.sigmoid or logits.shape[1] == 1

    def lung_channels(self, logits: Tensor) -> list[int]:
        return list(self.lungs or range(0 if self.is_sigmoid(logits) else 1, logits.shape[1]))


def are_probabilities(output: Tensor) -> bool:
    """Some networks end in their own sigmoid or softmax. Logits never stay between 0 and 1."""
    return bool(output.min() >= 0 and output.max() <= 1)


def sums_to_one(output: Tensor) -> bool:
    return output.shape[1] > 1 and torch.allclose(output.sum(1), output.new_ones(()), atol=0.02)


def as_logits(probabilities: Tensor) -> Tensor:
    return probabilities.clamp_min(1e-6).log() if sums_to_one(probabilities) else probabilities.logit(1e-6)
