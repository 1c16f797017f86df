"""Where, and at what precision, networks run."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from medtta.errors import MedttaError


def choose_device(name: str | None) -> torch.device:
    """CUDA where there is one, unless `name` says otherwise."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if not re.fullmatch("cpu|cuda(:(0|[1-9][0-9]?))?", name):
        raise MedttaError(f"unknown device {name!r}; choose cpu, cuda, or one GPU such as cuda:1")
    device = torch.device(name)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise MedttaError("device cuda was asked for, but PyTorch finds no GPU; use --device cpu")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise MedttaError(f"there is no device {name}: the last GPU is cuda:{torch.cuda.device_count() - 1}")
    return device


@contextmanager
def threads_per_operation(count: int) -> Iterator[None]:
    """For this thread, and for those that start meanwhile. So each thread of a pool must set its own.

    Sums depend on how many threads share them, so a count never follows from the number of cores. It is 1 nearly
    everywhere, since whole radiographs share cores better than small convolutions do.
    """
    if (before := torch.get_num_threads()) == count:  # Setting it would empty oneDNN's cache of convolutions.
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def mixed_precision(device: torch.device, enabled: bool = True) -> torch.autocast:
    """bfloat16 where the hardware has it. Emulated, it is slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu.get_capabilities().get("avx512_bf16", False)
    # Inside a caller's autocast, cached casts would outlive the optimiser's steps.
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled and native, cache_enabled=False)


def runs_mixed(network: Callable[[torch.Tensor], object], images: torch.Tensor) -> bool:
    """A network that adds tensors of its own to its features may fail in bfloat16."""
    try:
        with mixed_precision(images.device):
            network(images[:1])
    except RuntimeError, TypeError:
        with mixed_precision(images.device, enabled=False):
            network(images[:1])  # A picture that it can't take at all must not decide for the others.
        return False
    return True


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)
