"""Normalisation layers, made adaptable."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from medtta.models.frozen import per_image_norm

Norm = (
    nn.BatchNorm1d
    | nn.BatchNorm2d
    | nn.SyncBatchNorm
    | nn.InstanceNorm1d
    | nn.InstanceNorm2d
    | nn.GroupNorm
    | nn.LayerNorm
)


@dataclass(frozen=True)
class Blend:
    """The shares of the scanner's and the image's statistics. The source's make up the rest."""

    scanner: float = 0.0
    image: float = 0.0

    def __str__(self) -> str:
        shares = {
            "the source's": 1 - self.scanner - self.image,
            "the scanner's": self.scanner,
            "each image's": self.image,
        }
        used = [name if share > 0.999 else f"{share:.0%} {name}" for name, share in shares.items() if share > 1e-3]
        return f"{' + '.join(used)} statistics"


SOURCE, SCANNER, IMAGE = Blend(), Blend(scanner=1), Blend(image=1)


class BlendedNorm(nn.Module):
    """BatchNorm with a blend of statistics. An image's result never depends on the rest of its batch."""

    source: Tensor
    scanner: Tensor

    def __init__(self, norm: nn.BatchNorm2d | nn.SyncBatchNorm) -> None:
        super().__init__()
        assert norm.running_mean is not None and norm.running_var is not None
        self.weight, self.bias, self.eps = norm.weight, norm.bias, norm.eps
        moments = torch.stack([norm.running_mean, norm.running_var])
        self.register_buffer("source", moments, persistent=False)
        self.register_buffer("scanner", moments.clone())
        self.blend = SOURCE
        self.momentum = 0.0
        """While above zero, each batch moves the scanner's statistics this far towards its own."""

    def forward(self, x: Tensor) -> Tensor:
        own = _moments(x) if self.momentum else None
        if own is not None:
            self.scanner.copy_(_mixed(self.scanner, own, self.momentum))
        share = self.blend.image if x[0, 0].numel() > 1 else 0  # One pixel has no spread.
        if share == 1:
            return per_image_norm(x, self.weight, self.bias, self.eps)
        stored = self.source
        if self.blend.scanner:
            stored = _mixed(stored, self.scanner, self.blend.scanner / (1 - self.blend.image))
        if not share:
            return F.batch_norm(x, stored[0], stored[1], self.weight, self.bias, eps=self.eps)

        def normalised(image: Tensor) -> Tensor:
            moments = _mixed(stored, _moments(image) if own is None or len(x) > 1 else own, share)
            return _PartlyOwnNorm.apply(image, self.weight, self.bias, moments, share, self.eps)

        return torch.cat([normalised(image) for image in x.split(1)]) if len(x) > 1 else normalised(x)


class _PartlyOwnNorm(torch.autograd.Function):
    """Normalises one image by a blend of stored statistics and its own, on BatchNorm's fast kernels.

    Its gradient is the same blend of BatchNorm's gradients in training and in evaluation.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, blend: Tensor, share: float, eps: float) -> Tensor:
        mean, variance = blend
        ctx.save_for_backward(x, weight, mean, (variance + eps).rsqrt())
        ctx.share, ctx.eps = share, eps
        return F.batch_norm(x, mean, variance, weight, bias, eps=eps)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, inverse_deviation = ctx.saved_tensors
        if_own, of_weight, of_bias = torch.ops.aten.native_batch_norm_backward(
            gradient, x, weight, None, None, mean, inverse_deviation, True, ctx.eps, [True] * 3
        )
        stored_gain = ((1 - ctx.share) * weight * inverse_deviation).to(gradient)[:, None, None]
        return if_own.mul_(ctx.share).addcmul_(gradient, stored_gain), of_weight, of_bias, None, None, None


def _moments(x: Tensor) -> Tensor:
    """Each channel's mean and variance."""
    return torch.stack(torch.batch_norm_update_stats(x.detach().float(), None, None, 0.0))


def _mixed(first: Tensor, second: Tensor, share: float) -> Tensor:
    """Mean and variance of two populations pooled, each given as (mean, variance)."""
    pooled, gap = torch.lerp(first, second, share), first[0] - second[0]
    pooled[1].addcmul_(gap, gap, value=share * (1 - share))
    return pooled


def make_adaptable(network: nn.Module) -> list[nn.Module]:
    """Give each normalisation layer a scale and shift, and each BatchNorm a blend. The output stays as it was.

    Returns:
        The layers, in the order of their definition.
    """
    like = next(network.parameters(), torch.zeros(()))
    layers: dict[nn.Module, nn.Module] = {}
    for name, module in list(network.named_modules(remove_duplicate=False)):
        if isinstance(module, Norm) and module not in layers:
            _add_scale_and_shift(module, like)
            is_plain = type(module) in (nn.BatchNorm2d, nn.SyncBatchNorm) and module.track_running_stats
            layers[module] = BlendedNorm(module) if is_plain else module  # type: ignore[arg-type]
        if layers.get(module, module) is not module:
            network.set_submodule(name, layers[module])
    return list(layers.values())


def _add_scale_and_shift(norm: Norm, like: Tensor) -> None:
    if isinstance(norm, nn.LayerNorm):
        shape = norm.normalized_shape
    else:
        shape = (norm.num_channels if isinstance(norm, nn.GroupNorm) else norm.num_features,)
    for name, start in (("weight", 1.0), ("bias", 0.0)):
        if getattr(norm, name) is None:
            setattr(norm, name, nn.Parameter(like.new_full(shape, start), requires_grad=False))


def set_blend(layers: Sequence[nn.Module], blend: Blend, momentum: float = 0.0) -> None:
    for layer in layers:
        if isinstance(layer, BlendedNorm):
            layer.blend, layer.momentum = blend, momentum
