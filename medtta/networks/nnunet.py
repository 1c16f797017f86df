"""The 2D networks of nnU-Net v2 (Isensee et al., Nature Methods 18, 2021), as its predictor runs them."""

import math
from collections.abc import Callable, Sequence
from itertools import combinations, product
from typing import Any

import torch
from monai.inferers import Inferer
from torch import Tensor, nn
from torch.nn import functional as F

Pair = Sequence[int]


class NnUNet(nn.Module):
    """The mean logits of its folds, each over the picture and its mirror images.

    Args:
        stages: of the encoder, each with its `features`, `kernel`, `stride`, and the `depth` of it and of its decoder
            (`decoder_depth`, which the last one lacks).
        residual: the encoder is of residual blocks, as in the ResEnc plans.
        mirror_axes: 0 for rows, 1 for columns.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        stages: Sequence[dict[str, Any]],
        residual: bool = False,
        batch_norm: bool = False,
        folds: int = 1,
        mirror_axes: Sequence[int] = (),
    ) -> None:
        super().__init__()
        self.folds = nn.ModuleList(_Fold(in_channels, out_channels, stages, residual, batch_norm) for _ in range(folds))
        self.mirror_axes = [2 + it for it in mirror_axes]

    def forward(self, images: Tensor) -> Tensor:
        if torch.is_grad_enabled() and (images.requires_grad or any(it.requires_grad for it in self.parameters())):
            return self.folds[0](images)  # Five folds in four views would need twenty times the memory.
        flips = [it for count in range(len(self.mirror_axes) + 1) for it in combinations(self.mirror_axes, count)]
        total = sum(fold(images.flip(it)).flip(it) if it else fold(images) for fold, it in product(self.folds, flips))
        return torch.div(total, len(self.folds) * len(flips))

    @property
    def ensemble(self) -> dict[str, Any]:
        """Those of its arguments that fine-tuning changes."""
        return {"folds": len(self.folds), "mirror_axes": [it - 2 for it in self.mirror_axes]}

    def keep_what_learns(self) -> None:
        """For a copy that is fine-tuned."""
        self.folds, self.mirror_axes = self.folds[:1], []


class _Convolution(nn.Module):
    def __init__(
        self, inputs: int, outputs: int, kernel: Pair, stride: Pair, batch_norm: bool, bias: bool = True
    ) -> None:
        super().__init__()
        padding = (kernel[0] // 2, kernel[1] // 2)
        self.conv = nn.Conv2d(inputs, outputs, (kernel[0], kernel[1]), (stride[0], stride[1]), padding, bias=bias)
        self.norm = nn.BatchNorm2d(outputs) if batch_norm else nn.InstanceNorm2d(outputs, affine=True)

    def forward(self, x: Tensor, activated: bool = True) -> Tensor:
        x = self.norm(self.conv(x))
        return F.leaky_relu(x) if activated else x


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: Pair, stride: Pair, batch_norm: bool) -> None:
        super().__init__()
        self.conv1 = _Convolution(inputs, outputs, kernel, stride, batch_norm)
        self.conv2 = _Convolution(outputs, outputs, kernel, (1, 1), batch_norm)
        self.skip = _Convolution(inputs, outputs, (1, 1), (1, 1), batch_norm, bias=False) if inputs != outputs else None
        self.stride = tuple(stride)

    def forward(self, x: Tensor) -> Tensor:
        carried = F.avg_pool2d(x, self.stride) if max(self.stride) > 1 else x
        carried = self.skip(carried, activated=False) if self.skip else carried
        return F.leaky_relu(carried + self.conv2(self.conv1(x), activated=False))


class _Fold(nn.Module):
    def __init__(
        self, inputs: int, outputs: int, stages: Sequence[dict[str, Any]], residual: bool, batch_norm: bool
    ) -> None:
        super().__init__()

        def stack(block: Any, width: int, stage: dict[str, Any], depth: int, stride: Pair = (1, 1)) -> nn.Sequential:
            layers = [(width, stride), *[(stage["features"], (1, 1))] * (depth - 1)]
            return nn.Sequential(
                *(block(it, stage["features"], stage["kernel"], step, batch_norm) for it, step in layers)
            )

        widths = [it["features"] for it in stages]
        self.stem = stack(_Convolution, inputs, stages[0], 1) if residual else nn.Identity()
        self.down = nn.ModuleList(
            stack(_Residual if residual else _Convolution, width, it, it["depth"], it["stride"])
            for width, it in zip([widths[0] if residual else inputs, *widths], stages, strict=False)
        )
        upwards = list(zip(stages[:0:-1], stages[-2::-1], strict=True))
        self.up = nn.ModuleList(
            nn.ConvTranspose2d(below["features"], it["features"], tuple(below["stride"]), tuple(below["stride"]))
            for below, it in upwards
        )
        self.merge = nn.ModuleList(
            stack(_Convolution, 2 * it["features"], it, it["decoder_depth"]) for _, it in upwards
        )
        self.head = nn.Conv2d(widths[0], outputs, 1)

    def forward(self, images: Tensor) -> Tensor:
        features = [self.stem(images)]
        for stage in self.down:
            features.append(stage(features[-1]))
        x = features.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([up(x), features.pop()], 1))
        return self.head(x)


class EvenWindows(Inferer):
    """nnU-Net's sliding window. MONAI's steps by a fixed length, and where a window lies changes its instance norms."""

    def __init__(self, roi_size: Pair) -> None:
        self.roi_size = tuple(roi_size)

    def __call__(self, inputs: Tensor, network: Callable[[Tensor], Tensor], *_: Any, **__: Any) -> Tensor:
        (height, width), (tall, wide) = inputs.shape[-2:], self.roi_size
        down, across = max(tall - height, 0), max(wide - width, 0)
        padded = F.pad(inputs, (across // 2, across - across // 2, down // 2, down - down // 2))
        bells = (torch.exp(-32 * ((torch.arange(it) - it // 2) / it) ** 2) for it in self.roi_size)  # Sigma is 1/8.
        weight, sums = torch.outer(*bells).to(inputs.device), None
        for top, left in product(*map(_starts, padded.shape[-2:], self.roi_size, strict=True)):
            window = (..., slice(top, top + tall), slice(left, left + wide))
            logits = network(padded[window]).float()
            if sums is None:
                sums = logits.new_zeros(len(logits), logits.shape[1] + 1, *padded.shape[-2:])
            sums[window] += weight * torch.cat([logits, torch.ones_like(logits[:, :1])], 1)
        assert sums is not None
        return (sums[:, :-1] / sums[:, -1:])[..., down // 2 :, across // 2 :][..., :height, :width]


def _starts(length: int, window: int) -> list[int]:
    """From end to end, at most half a window apart."""
    gaps = math.ceil(2 * (length - window) / window)
    return [round(it * (length - window) / max(gaps, 1)) for it in range(gaps + 1)]
