"""The stored formats, and how an older one's models and tensors read today."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from medtta.errors import MedttaError

FORMAT = 3
OLD_SHIPPED_MODEL = "481472aeaf7fd957391582d4628185ee79765db511929679909fd7ed1049e7f2"


class KnownModel(Protocol):
    """A loaded model, or one of which only the hash is at hand."""

    @property
    def hash(self) -> str: ...


def check_format(found: Any, path: Path) -> None:
    if found not in range(1, FORMAT + 1):
        raise MedttaError(f"{path} has format version {found}, and this medtta reads up to {FORMAT}; upgrade medtta")


def is_same_model(stored: str, model: KnownModel) -> bool:
    """The plugin sees no preprocessing, so its hash is only the first part of a whole one."""
    if stored.startswith(model.hash) or model.hash.startswith(stored):
        return True
    return stored in (getattr(model, "earlier_hash", None), _format_1_hash(model))


def is_replaced_by(stored: str | None, model: KnownModel) -> bool:
    """Whether it was made with the weights that format 1 shipped, and today's have taken their place."""
    return stored == OLD_SHIPPED_MODEL and getattr(model, "is_shipped", False)


def is_loaded(model: KnownModel) -> bool:
    return hasattr(model, "bundle")


def upgrade_tensors(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Only format 1's `auto` differs. It keeps its trained weights, and today's method learns from any picture anew."""
    if "learned" not in tensors:
        return dict(tensors)
    return {name: tensor for name, tensor in tensors.items() if name.startswith("student.") or name == "pictures"}


def _format_1_hash(model: Any) -> str:
    """It left out the arguments of the preprocessing's steps."""
    if not is_loaded(model):
        return ""
    from medtta.models.identity import tensors_hash  # It imports PyTorch, which the commands without a model never do.

    steps = model.preprocessing
    start = repr((steps.kinds, steps.shrink.min_side, steps.turn.transpose, steps.turn.flips))
    return tensors_hash(model.bundle.network.state_dict(), start.encode())
