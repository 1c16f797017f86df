"""Loading a checkpoint: strictly, and as tensors only, so that no code in it runs."""

import pickle
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from medtta.errors import MedttaError, one_line

_WRAPPERS = ("state_dict", "model_state_dict", "model", "network", "net", "network_weights", "weights")
_PREFIXES = ("module.", "_orig_mod.", "model.", "network.", "net.")


def load_weights(network: nn.Module, path: Path, wrappers: Sequence[str] = ()) -> None:
    """`wrappers` are keys that the weights may lie under, to try before the usual ones."""
    try:
        is_safetensors = path.suffix == ".safetensors"
        saved = safetensors.torch.load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise MedttaError(
            f"{path} is damaged, or holds more than tensors; save the network's state_dict alone"
        ) from None
    expected, candidates = network.state_dict().keys(), _unwrapped(saved, (*wrappers, *_WRAPPERS))
    weights = max(candidates, key=lambda candidate: len(expected & candidate.keys()), default={})
    try:
        network.load_state_dict(weights, strict=True)
    except RuntimeError as error:
        raise MedttaError(f"the weights in {path} don't fit the network: {one_line(error)}") from None


def _unwrapped(saved: Any, wrappers: Sequence[str]) -> Iterator[Mapping[str, Tensor]]:
    if isinstance(saved, Mapping) and saved:
        yield saved
        for key in wrappers:
            yield from _unwrapped(saved.get(key), wrappers)
        for prefix in _PREFIXES:
            if all(str(key).startswith(prefix) for key in saved):
                yield from _unwrapped({key.removeprefix(prefix): value for key, value in saved.items()}, wrappers)
