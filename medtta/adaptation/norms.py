"""Normalisation layers, made adaptable."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _NormBase

from medtta.networks.speed import per_image_norm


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
        if self.momentum:
            variance, mean = torch.var_mean(x.detach().float(), (0, 2, 3), correction=0)
            self.scanner.copy_(_mixed(self.scanner, torch.stack([mean, variance]), self.momentum))
        image = self.blend.image if x[0, 0].numel() > 1 else 0  # One pixel has no spread.
        if image == 1:
            return per_image_norm(x, self.weight, self.bias, self.eps)
        stored = self.source
        if self.blend.scanner:
            stored = _mixed(stored, self.scanner, self.blend.scanner / (1 - self.blend.image))
        if not image:
            return F.batch_norm(x, stored[0], stored[1], self.weight, self.bias, eps=self.eps)
        mean = x.mean((2, 3), dtype=torch.float32)
        own = torch.stack([mean, (x.square().mean((2, 3), dtype=torch.float32) - mean.square()).clamp_min(0)])
        mean, variance = _mixed(stored[:, None], own, image)
        scale = self.weight * (variance + self.eps).rsqrt()
        return torch.addcmul((self.bias - mean * scale).to(x)[..., None, None], x, scale.to(x)[..., None, None])


def _mixed(first: Tensor, second: Tensor, share: float) -> Tensor:
    """Mean and variance of two populations pooled, each given as (mean, variance)."""
    mean, variance = torch.lerp(first, second, share)
    return torch.stack([mean, variance + share * (1 - share) * (first[0] - second[0]).square()])


def make_adaptable(network: nn.Module) -> list[nn.Module]:
    """Give each normalisation layer a scale and shift, and each BatchNorm a blend. The output stays as it was.

    Returns:
        The layers, in the order of their definition.
    """
    like = next(network.parameters(), torch.zeros(()))
    layers: dict[nn.Module, nn.Module] = {}
    for name, module in list(network.named_modules(remove_duplicate=False)):
        if isinstance(module, _NormBase | nn.GroupNorm | nn.LayerNorm) and module not in layers:
            _add_scale_and_shift(module, like)
            is_plain = type(module) in (nn.BatchNorm2d, nn.SyncBatchNorm) and module.track_running_stats
            layers[module] = BlendedNorm(module) if is_plain else module  # type: ignore[arg-type]
        if layers.get(module, module) is not module:
            network.set_submodule(name, layers[module])
    return list(layers.values())


def _add_scale_and_shift(norm: _NormBase | nn.GroupNorm | nn.LayerNorm, like: Tensor) -> None:
    if isinstance(norm, nn.LayerNorm):
        shape = norm.normalized_shape
    else:
        shape = (norm.num_channels if isinstance(norm, nn.GroupNorm) else norm.num_features,)
    for name, start in (("weight", 1.0), ("bias", 0.0)):
        if getattr(norm, name) is None:
            setattr(norm, name, nn.Parameter(like.new_full(shape, start), requires_grad=False))


def set_blend(layers: list[nn.Module], blend: Blend, momentum: float = 0.0) -> None:
    for layer in layers:
        if isinstance(layer, BlendedNorm):
            layer.blend, layer.momentum = blend, momentum
