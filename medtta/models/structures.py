"""A model's classes, such as right lung, heart and pneumothorax."""

from collections.abc import Sequence
from dataclasses import dataclass

from medtta.anatomy.names import Kind, kind_of
from medtta.errors import MedttaError
from medtta.io.names import words


@dataclass(frozen=True)
class Structure:
    """In a label map, the structures of a model are numbered from 1 in the order of their channels."""

    channel: int
    name: str
    kind: Kind
    may_overlap: bool = False
    """It has a sigmoid of its own."""

    @property
    def is_lung(self) -> bool:
        return self.kind == "lung"

    @property
    def is_known(self) -> bool:
        """The reference segments it too. Any other class may lie over those that are known."""
        return self.kind in ("lung", "heart")


LUNGS = Structure(0, "lung", "lung")
"""The class of a model that has no other."""


def named(wanted: Sequence[str], structures: Sequence[Structure], setting: str) -> list[Structure]:
    """The structures that a setting names, in any case or spelling. `lungs` also stands for each lung."""
    chosen = []
    for name in wanted:
        found = [it for it in structures if _spelt(it.name) == _spelt(name)]
        if not found and len(words(name)) == 1 and kind_of(name) == "lung":
            found = [it for it in structures if it.is_lung]
        if not found:
            known = ", ".join(it.name for it in structures)
            raise MedttaError(f"{setting} names {name!r}, which is none of the model's classes: {known}")
        chosen += found
    return [it for it in structures if it in chosen]


def _spelt(name: str) -> list[str]:
    return sorted(word.removesuffix("s") for word in words(name))
