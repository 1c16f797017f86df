"""Finding a network's weights in a checkpoint, as a trainer saved it. No code in the file runs."""

import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals

from medtta.errors import MedttaError, one_line

Weights = dict[str, Tensor]

_USUAL_PLACES = (
    *("state_dict", "model_state_dict", "model", "network", "net", "network_weights", "weights"),
    *("module", "_orig_mod"),
)
_TRAINERS_OWN = re.compile(r"[^.]*(loss|criterion|metric|(?<![a-z])ema(?![a-z]))")
"""What a module that trains itself holds beside its layers."""
_DEEPEST = 4


def load_weights(
    network: nn.Module, path: Path | Weights, places: Sequence[str] = (), chosen: str | None = None
) -> str:
    """Loads strictly. Returns a note if the file holds several different sets of weights.

    Args:
        path: a checkpoint, or the weights themselves.
        places: keys that the weights may lie under, to prefer to the usual ones.
        chosen: the set to take.
    """
    if isinstance(path, dict):
        network.load_state_dict(path, strict=True)
        return ""
    expected = network.state_dict()
    sets = dict(_sets_like(expected, read_checkpoint(path)))
    if not sets:
        raise MedttaError(
            f"{path} holds more than tensors, or none that fit the network; save the network's state_dict alone"
        )
    ranked = sorted(sets, key=lambda name: (_misfit(sets[name], expected), _unusual(name, places)))
    fitting = [name for name in ranked if not _misfit(sets[name], expected)] or ranked[:1]
    if chosen is not None and chosen not in sets:
        raise MedttaError(f"model.weights is {chosen!r}, but {path.name} holds {', '.join(map(repr, fitting))}")
    taken = sets[name := fitting[0] if chosen is None else chosen]
    try:
        network.load_state_dict(taken, strict=True)
    except RuntimeError as error:
        raise MedttaError(f"the weights in {path} don't fit the network: {one_line(error)}") from None
    others = [it for it in fitting if not all(torch.equal(sets[it].get(key, own), own) for key, own in taken.items())]
    if chosen is not None or not others:
        return ""
    return (
        f"{path.name} holds several sets of weights, and {name!r} was taken. "
        f"For another, set model.weights to {' or '.join(map(repr, others))}."
    )


class _Unread:
    """Stands in for NumPy's types, whose state is a tuple."""

    def __init__(self, *_: Any) -> None: ...

    def __setstate__(self, _: Any) -> None: ...


class _Dictionary:
    """Stands in for any other class or function. PyTorch fills only real dictionaries, so this makes one."""

    def __new__(cls, *_: Any) -> Any:
        return OrderedDict()


def read_checkpoint(path: Path) -> Any:
    """PyTorch's reader of tensors alone, with a stand-in that does nothing for whatever else the file names."""
    if path.suffix == ".safetensors":
        return safetensors.torch.load_file(path)
    try:
        named = get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
        with safe_globals([(_Unread if it.startswith("numpy") else _Dictionary, it) for it in named]):
            return torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise MedttaError(
            f"{path} is damaged, or holds more than tensors and plain data; save the network's state_dict alone"
        ) from None


def _sets_like(expected: Weights, saved: Any, place: tuple[str, ...] = ()) -> Iterator[tuple[str, Weights]]:
    """Each group of tensors that has any of the expected names, by its keys and its prefix: `state_dict.model`."""
    if not isinstance(saved, Mapping) or len(place) > _DEEPEST:
        return
    tensors = {str(key): value for key, value in saved.items() if isinstance(value, Tensor)}
    prefixes = dict.fromkeys(["", *(prefix for key in tensors for prefix in _prefixes(key, expected))])
    layers = {key.partition(".")[0] for key in expected}
    for prefix in prefixes if tensors or not expected else ():
        found = {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}
        own = {key: it for key, it in found.items() if key.partition(".")[0] in layers or not _TRAINERS_OWN.match(key)}
        yield ".".join([*place, prefix]).strip("."), own
    for key, value in saved.items():
        yield from _sets_like(expected, value, (*place, str(key)))


def _prefixes(key: str, expected: Weights) -> list[str]:
    return [key[: dot.end()] for dot in re.finditer(r"\.", key) if key[dot.end() :] in expected]


def _misfit(found: Weights, expected: Weights) -> int:
    """How many tensors are missing, extra or of another shape. Old files lack BatchNorm's counter."""
    shapes = (
        {(key, value.shape) for key, value in weights.items() if not key.endswith("num_batches_tracked")}
        for weights in (found, expected)
    )
    return len(set.symmetric_difference(*shapes))


def _unusual(name: str, preferred: Sequence[str]) -> list[int]:
    usual = ["", *preferred, *_USUAL_PLACES]
    return [usual.index(part) if part in usual else len(usual) for part in name.split(".")]
