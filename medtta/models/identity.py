"""The hash by which run folders and states know their model."""

import hashlib
import inspect
import re
from collections.abc import Iterable
from enum import Enum
from typing import Any

import numpy as np
from monai.transforms import Transform
from torch import Tensor, nn

from medtta.io.names import OTHER_ORGAN
from medtta.models.outputs import OutputClasses

_NO_EFFECT = ("keys", "allow_missing_keys", "lazy", "device", "sw_device", "progress", "sw_batch_size")
_NOT_LUNG_ITSELF = re.compile("non.?lung|not.?lung|lesion|nodule|mass|tumou?r|opacit|infect|vessel|airway|outside")


def weights_hash(network: nn.Module) -> str:
    return tensors_hash(_weights(network))[:32]


def have_same_weights(first: nn.Module, second: nn.Module) -> bool:
    ours, theirs = _weights(first), _weights(second)
    return ours.keys() == theirs.keys() and all(it.cpu().equal(theirs[name].cpu()) for name, it in ours.items())


def _weights(network: nn.Module) -> dict[str, Tensor]:
    """ITTA's f_w is left out: it changes no output, and a network that is built by hand lacks it."""
    return {name: tensor for name, tensor in network.state_dict().items() if not name.startswith("learned_loss.")}


def model_hash(network: nn.Module, parts: Iterable[Any]) -> str:
    """The weights' hash, followed by one of whatever else decides a mask."""
    return weights_hash(network) + hashlib.sha256(repr(_plain(list(parts))).encode()).hexdigest()[:32]


def hashed_classes(classes: OutputClasses, chosen: tuple[int, ...]) -> OutputClasses:
    """What a hash holds of the classes. It must stay the same when medtta gets better at reading their names."""
    mentioned = [it.channel for it in classes.structures if _mentions_lung(it.name)]
    alone = [it.channel for it in classes.structures if not OTHER_ORGAN.search(it.name.casefold())]
    return OutputClasses(classes.sigmoid, chosen or tuple(sorted({*classes.lungs, *mentioned})) or tuple(alone))


def _mentions_lung(name: str) -> bool:
    return bool(re.search("lung|pulmo", name.casefold()) and not _NOT_LUNG_ITSELF.search(name.casefold()))


def tensors_hash(weights: dict[str, Tensor], start: bytes = b"") -> str:
    digest = hashlib.sha256(start)
    for name, tensor in sorted(weights.items()):
        digest.update(name.encode())
        digest.update(tensor.detach().cpu().double().flatten().contiguous().numpy().data)
    return digest.hexdigest()


def _plain(value: Any, depth: int = 0) -> Any:
    """`value` as plain data, the same in every process."""
    if value is None or isinstance(value, bool | int | float | str | Enum):
        return value.value if isinstance(value, Enum) else value
    if depth > 8:
        return None
    if isinstance(value, np.ndarray | np.generic | Tensor):
        return value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(part, depth + 1) for part in value]
    if isinstance(value, dict):
        return sorted((str(key), _plain(part, depth + 1)) for key, part in value.items())
    if inspect.isfunction(value) and not str(value.__module__).startswith(("monai.", "medtta.")):
        captured = [cell.cell_contents for cell in value.__closure__ or ()]
        return _plain([value.__code__.co_names, value.__code__.co_consts, value.__defaults__, captured], depth + 1)
    if inspect.isclass(value) or inspect.isroutine(value):
        return value.__name__
    return type(value).__name__, _plain(_arguments(value), depth + 1)


def _arguments(step: Any) -> dict[str, Any]:
    """What an object was built with. Defaults are left out, so that a library's new option changes no hash."""
    if hasattr(step, "keywords"):  # functools.partial
        return {"func": step.func, "args": step.args, **step.keywords}
    parameters = inspect.signature(type(step).__init__).parameters
    found = {}
    for name, value in getattr(step, "__dict__", {}).items():
        is_argument = name in parameters and name not in _NO_EFFECT
        if isinstance(value, Transform) or (is_argument and not _is_default(value, parameters[name].default)):
            found[name] = value
    return found


def _is_default(value: Any, default: Any) -> bool:
    """Dictionary transforms repeat an argument for each key."""
    each = value if isinstance(value, tuple) and value and not isinstance(default, tuple) else [value]
    return default is not inspect.Parameter.empty and all(_plain(part) == _plain(default) for part in each)
