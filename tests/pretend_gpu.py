"""A second device on a machine without one. Its tensors hold real values, and follow CUDA's rules."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

GPU = torch.device("cpu:1")
MAY_MIX = {"copy_", "_has_compatible_shallow_copy_type", "__set__", "__deepcopy__", "expand_as", "view_as"}


def is_on_gpu(tensor):
    return getattr(tensor.untyped_storage(), "is_on_gpu", False)


def _leaves(value):
    """PyTorch's `tree_leaves` would take half of these tests' time."""
    if isinstance(value, (list, tuple, dict)):
        return [it for part in (value.values() if isinstance(value, dict) else value) for it in _leaves(part)]
    return [value]


def _placed(result, on_gpu):
    for it in _leaves(result):
        if isinstance(it, Tensor):
            it.untyped_storage().is_on_gpu = on_gpu
    return result


class PretendGpu(TorchFunctionMode):
    """The mark lies on a tensor's storage, so views and parameters share it."""

    convolutions = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.__name__
        leaves = _leaves((args, kwargs))
        tensors = [it for it in leaves if isinstance(it, Tensor)]
        there = [is_on_gpu(it) for it in tensors]
        device = next(
            (
                torch.device(it)
                for it in leaves
                if isinstance(it, torch.device) or (it.__class__ is str and it == "cpu")
            ),
            None,
        )
        if func == Tensor.device.__get__:
            return GPU if there[0] else func(*args)
        if name in ("to", "cpu", "as_tensor") and tensors:
            wanted = False if name == "cpu" else device == GPU if device else there[-1]
            result = func(*args, **kwargs)
            return _placed(result if wanted == there[0] else result.clone(), wanted)
        if name == "grad":  # Each gradient lies where its tensor does.
            found = func(*args, **kwargs)
            return tuple(_placed(it, is_on_gpu(of)) for it, of in zip(found, args[1], strict=True))
        if any(there):
            assert name not in ("numpy", "__array__"), "a tensor on the GPU can't become an array"
            self.convolutions += name == "conv2d"
            if name in ("__getitem__", "__setitem__"):  # An index may be on the CPU.
                assert there[0] or (name == "__setitem__" and not any(there[:-1])), "an index on the GPU, into the CPU"
            elif name not in MAY_MIX:
                assert all(on or not it.ndim for it, on in zip(tensors, there, strict=True)), f"two devices in {name}"
        on_gpu = device == GPU if device else any(there)
        if any(isinstance(it, torch.Generator) for it in leaves):
            assert not on_gpu, f"a CPU's generator in {name}"
        result = func(*args, **kwargs)
        return _placed(result, True) if on_gpu and not (args and result is args[0]) else result
