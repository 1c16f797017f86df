"""Where, and at what precision, networks run."""

from collections.abc import Callable

import torch
from torch import Tensor

from medtta.errors import MedttaError
from medtta.networks.outputs import Head


def choose_device(name: str | None) -> torch.device:
    """CUDA where there is one, unless `name` says otherwise."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if name != "cpu" and name.partition(":")[0] != "cuda":
        raise MedttaError(f"unknown device {name!r}; choose cpu or cuda")
    if name != "cpu" and not torch.cuda.is_available():
        raise MedttaError("device cuda was asked for, but PyTorch finds no GPU; use --device cpu")
    return torch.device(name)


def mixed_precision(device: torch.device, enabled: bool = True) -> torch.autocast:
    """bfloat16 where the hardware has it. Emulated, it is slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled and native)


def precision_is_safe(predict: Callable[[Tensor], Tensor], head: Head, example: Tensor) -> bool:
    """Whether this model's mask in mixed precision is its mask in full precision."""
    with mixed_precision(example.device):
        mixed = head.lung_logit(predict(example)) > 0
    full = head.lung_logit(predict(example)) > 0
    return bool((mixed != full).sum() <= 0.002 * full.sum())
