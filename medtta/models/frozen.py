"""Cheaper layers that compute the same thing."""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from medtta.networks.nnunet import NnUNet

HUGE_KERNEL = 4 * 10**6
"""In weights."""


def per_image_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """Instance normalisation. On a CPU, PyTorch's own spends most of its time leaving the channels-last layout."""
    if x.is_cuda:
        return F.instance_norm(x, weight=weight, bias=bias, eps=eps)
    normalised = [F.batch_norm(image, None, None, weight, bias, training=True, eps=eps) for image in x.split(1)]
    return torch.cat(normalised) if len(x) > 1 else normalised[0]


class _InstanceNorm(nn.InstanceNorm2d):
    def forward(self, input: Tensor) -> Tensor:
        return per_image_norm(input, self.weight, self.bias, self.eps)


class _HugeConvolution(nn.Conv2d):
    """As a matrix product. oneDNN would lay the kernel out anew for each picture, which takes longer than using it."""

    def forward(self, input: Tensor) -> Tensor:
        if input.is_cuda or torch.is_autocast_enabled("cpu"):
            return super().forward(input)
        return torch.ops.aten.thnn_conv2d(input, self.weight, self.kernel_size, self.bias, self.stride, self.padding)


def _is_huge_and_plain(layer: nn.Conv2d) -> bool:
    is_plain = (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros")
    return is_plain and isinstance(layer.padding, tuple) and layer.weight.numel() > HUGE_KERNEL


@torch.no_grad()
def private_copy(network: nn.Module) -> nn.Module:
    """With gradients on, a ScriptModule's copy would stay tied to the original's weights."""
    return copy.deepcopy(network)


def copy_to_train[Network: nn.Module](network: Network) -> Network:
    """Of an ensemble, only the member that learns."""
    network = copy.deepcopy(network)
    for module in [it for it in network.modules() if isinstance(it, NnUNet)]:
        module.keep_what_learns()
    return network


def frozen_copy(network: nn.Module) -> nn.Module:
    """A copy to adapt, with dropout off and nothing trainable. The caller's network is never touched."""
    network = private_copy(network).eval()
    nn.Module.requires_grad_(network, False)  # A ScriptModule refuses its own.
    for name, module in list(network.named_modules(remove_duplicate=False)):
        if type(module) is nn.PReLU and module.num_parameters == 1:
            network.set_submodule(name, nn.LeakyReLU(module.weight.item()))  # Its backward pass is far quicker.
        elif type(module) is nn.InstanceNorm2d and not module.track_running_stats:
            module.__class__ = _InstanceNorm
        elif type(module) is nn.Conv2d and _is_huge_and_plain(module):
            module.__class__ = _HugeConvolution
    return network
