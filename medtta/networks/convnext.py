"""ConvNeXt (Liu et al., CVPR 2022) as an encoder of grey pictures."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from medtta.networks.pretrained import ChannelNorm, grey_kernel, standardised

ATTO_WIDTHS = (40, 80, 160, 320)
ATTO_DEPTHS = (2, 2, 6, 2)


class ConvNeXt(nn.ModuleList):
    """Stages to call in turn, at 1/4, 1/8, 1/16 and 1/32 of the resolution. Pictures run from 0 to 1."""

    def __init__(self, widths: Sequence[int] = ATTO_WIDTHS, depths: Sequence[int] = ATTO_DEPTHS) -> None:
        entries = [nn.Sequential(_Patches(1, widths[0], 4, stride=4), ChannelNorm(widths[0]))]
        for narrow, wide in pairwise(widths):
            entries.append(nn.Sequential(ChannelNorm(narrow), nn.Conv2d(narrow, wide, 2, stride=2)))
        super().__init__(map(_Stage, entries, widths, depths, strict=True))
        self.widths = tuple(widths)

    def load_pretrained(self, weights: Mapping[str, Tensor]) -> None:
        """Take the weights of timm's model of the same size."""
        ours = {
            name.replace("stem.", "0.downsample.").removeprefix("stages.").replace("mlp.", ""): tensor
            for name, tensor in weights.items()
        }
        ours["0.downsample.0.weight"] = grey_kernel(weights["stem.0.weight"])
        self.load_state_dict({name: ours[name].reshape(like.shape) for name, like in self.state_dict().items()})


class _Patches(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        # One channel has no layout of its own, and the stages are far quicker channels last.
        return super().forward(standardised(input)).contiguous(memory_format=torch.channels_last)


class _Stage(nn.Module):
    def __init__(self, downsample: nn.Module, width: int, depth: int) -> None:
        super().__init__()
        self.downsample = downsample
        self.blocks = nn.Sequential(*(_Block(width) for _ in range(depth)))

    def forward(self, x: Tensor) -> Tensor:
        return self.blocks(self.downsample(x))


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv_dw = nn.Conv2d(width, width, 7, padding=3, groups=width)
        self.norm = nn.LayerNorm(width, eps=1e-6)
        self.fc1 = nn.Linear(width, 4 * width)
        self.fc2 = nn.Linear(4 * width, width)
        self.gamma = nn.Parameter(torch.full((width,), 1e-6))

    def forward(self, x: Tensor) -> Tensor:
        mixed = self.norm(self.conv_dw(x).permute(0, 2, 3, 1))
        residual = self.fc2(F.gelu(self.fc1(mixed)))
        return x + (residual * self.gamma.to(residual.dtype)).permute(0, 3, 1, 2)
