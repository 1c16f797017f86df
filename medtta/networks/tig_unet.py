"""TIG-UNet++: a UNet++ whose skip pathways are gated by the threshold prior."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

import torch
from monai.networks.blocks import Convolution
from torch import Tensor, nn
from torch.nn import functional as F

from medtta.networks.convnext import ConvNeXt

Norm = str | tuple[str, dict]


class TIGUNetPlusPlus(nn.Module):
    """A light 2D UNet++, which takes `AddThresholdGuide`'s output.

    Args:
        in_channels: the image's channels. The guide comes after them, as one more.
        out_channels: classes, background included.
        channels: the stem's width at half resolution, then each level's, from quarter resolution down.
            On ConvNeXt there is no such stem, and the four widths are the decoder's.
        encoder: ``"plain"`` residual blocks, or ``"convnext_atto"``, for which there are pretrained weights.
        norm: a MONAI normalisation, such as ``"batch"`` or ``("group", {"num_groups": 8})``.
        guided: False gives the same network with plain skip pathways, and no guide channel.

    Example:
        >>> logits = TIGUNetPlusPlus()(AddThresholdGuide()(image)[None])
    """

    def __init__(
        self,
        *,
        in_channels: int = 1,
        out_channels: int = 2,
        channels: Sequence[int] = (16, 32, 64, 112, 176),
        encoder: Literal["plain", "convnext_atto"] = "plain",
        norm: Norm = "batch",
        guided: bool = True,
    ) -> None:
        super().__init__()
        self.in_channels = in_channels
        self.encoder: nn.ModuleList
        if encoder == "plain":
            stem, *widths = channels
            self.encoder = nn.ModuleList([_conv(in_channels, stem, norm, stride=2)])
            self.encoder.extend(_Down(wide, wider, norm) for wide, wider in pairwise(channels))
            self.laterals = nn.ModuleList(nn.Identity() for _ in widths)
        elif encoder == "convnext_atto" and in_channels == 1 and len(channels) == 4:
            stem, widths = 0, list(channels)
            self.encoder = ConvNeXt()
            self.laterals = nn.ModuleList(
                _conv(wide, width, norm, kernel=1) for wide, width in zip(self.encoder.widths, widths, strict=True)
            )
        else:
            raise ValueError(f"encoder must be plain, or convnext_atto with one input and four widths, not {encoder}")
        self.gates = nn.ModuleList(_Gate(width) for width in widths[:-1] if guided)
        self.nodes = nn.ModuleList(
            nn.ModuleList(_Node(column, width, below, norm) for column in range(1, len(widths) - level))
            for level, (width, below) in enumerate(pairwise(widths))
        )
        self.last = _Node(1, stem, widths[0], norm) if stem else None
        self.head = nn.Conv2d(stem or widths[0], out_channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        logits = self.decode(self.encode(x), guide=x[:, self.in_channels :])
        return F.interpolate(logits, x.shape[-2:], mode="bilinear")

    def encode(self, x: Tensor) -> list[Tensor]:
        """Each encoder block's features, finest first."""
        expected = self.in_channels + bool(self.gates)
        if x.shape[1] != expected:
            raise ValueError(f"expected {expected} channels, got {x.shape[1]}; AddThresholdGuide adds the guide")
        features = [x[:, : self.in_channels]]
        for block in self.encoder:
            features.append(block(features[-1]))
        return features[1:]

    def decode(self, features: list[Tensor], guide: Tensor) -> Tensor:
        """Logits at the finest features' resolution."""
        levels = [lateral(level) for lateral, level in zip(self.laterals, features[-len(self.laterals) :], strict=True)]
        below = levels[-1:]
        for level in reversed(range(len(self.nodes))):
            gate = self.gates[level](guide, levels[level].shape[-2:]) if self.gates else 1
            row, skips = [levels[level]], []
            for node, deeper in zip(self.nodes[level].children(), below, strict=True):
                skips.append(row[-1] * gate)
                row.append(node(skips, deeper))
            below = row
        finest = self.last(features[:1], below[-1]) if self.last else below[-1]
        return self.head(finest).float().contiguous()


def _conv(inputs: int, outputs: int, norm: Norm, stride: int = 1, kernel: int = 3) -> nn.Module:
    return Convolution(2, inputs, outputs, stride, kernel, norm=norm, act=("relu", {"inplace": True}), bias=False)


class _Down(nn.Module):
    def __init__(self, inputs: int, outputs: int, norm: Norm) -> None:
        super().__init__()
        self.shrink = _conv(inputs, outputs, norm, stride=2)
        self.refine = nn.Sequential(_conv(outputs, outputs, norm), _conv(outputs, outputs, norm))

    def forward(self, x: Tensor) -> Tensor:
        x = self.shrink(x)
        return x + self.refine(x)


class _Gate(nn.Module):
    """Turns the guide into a gain from 0 to 2 for each channel and place. It starts at 1."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(1, width, 3, padding=1)
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, guide: Tensor, size: tuple[int, int]) -> Tensor:
        pooled = F.adaptive_avg_pool2d(guide, (int(size[0]), int(size[1])))  # ONNX takes no traced size here.
        return 2 * torch.sigmoid(self.conv(pooled))


class _Node(nn.Module):
    """Joins a level's earlier nodes with the node below. Narrowing both first keeps dense skips cheap."""

    def __init__(self, skips: int, width: int, below: int, norm: Norm) -> None:
        super().__init__()
        self.across = nn.Conv2d(skips * width, width, 1, bias=False) if skips > 1 else nn.Identity()
        self.up = nn.Conv2d(below, width, 1, bias=False)
        self.conv = _conv(width, width, norm)

    def forward(self, skips: list[Tensor], below: Tensor) -> Tensor:
        across = self.across(torch.cat(skips, 1))
        return self.conv(across + F.interpolate(self.up(below), across.shape[-2:]))
