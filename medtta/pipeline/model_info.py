"""What a run notes of its model. While nothing has changed that is remembered, so PyTorch isn't even imported."""

from contextlib import closing
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from medtta import __version__
from medtta.io.text import digest
from medtta.models.structures import LUNGS, Structure, named
from medtta.settings import Settings
from medtta.store.conversion.formats import KnownModel
from medtta.store.index import Index
from medtta.store.layout import INDEX

if TYPE_CHECKING:
    from medtta.anatomy.reference import Reference
    from medtta.models.loading import Model


_PARTS = ("models/*", "configs/*", "*.json", "fold_*/*.pth", "*__2d/fold_*/*.pth", "*.pth")
"""Of a bundle or an nnU-Net."""


@dataclass(frozen=True)
class ModelInfo:
    hash: str
    name: str
    source: str | None
    judge: str
    """Names whatever gives confidences, so that a calibration can tell when that has changed."""
    notes: list[str]
    structures: list[Structure]
    stamp: str = ""
    """As `stamp_of`."""
    loaded: Model | None = None

    @classmethod
    def of(cls, model: Model, reference: Reference, stamp: str = "") -> ModelInfo:
        from medtta.models.loading import model_notes

        about = model.hash, model.name, model.source, reference.name
        return cls(*about, model_notes(model), list(model.structures), stamp, model)

    @classmethod
    def remembered(cls, run: Path, stamp: str) -> ModelInfo | None:
        if not stamp:
            return None
        with closing(Index(run, run / INDEX)) as index:
            known, values = index.fact("_maker", ("", None))
        if known != stamp:
            return None
        return cls(**values | {"structures": [Structure(*it) for it in values["structures"]]}, stamp=stamp)

    @property
    def model(self) -> KnownModel:
        return self.loaded or self

    def needed(self, settings: Settings) -> list[str]:
        return [it.name for it in named(settings.classes, self.structures or [LUNGS], "classes")]

    def facts(self) -> dict[str, Any]:
        numbered = dict(enumerate(self.structures, 1))
        own = {name: getattr(self, name) for name in ("hash", "name", "source", "judge", "notes")}
        return {
            "model": self.name,
            "model_source": self.source,
            "classes": {str(number): it.name for number, it in numbered.items()},
            "class_kinds": {str(number): it.kind for number, it in numbered.items()},
            "_overlapping": [it.name for it in self.structures if it.may_overlap],
            "lung_classes": [number for number, it in numbered.items() if it.is_lung],
            "_maker": (self.stamp, own | {"structures": list(map(astuple, self.structures))}),
        }


def stamp_of(model: object, settings: Settings) -> str:
    """Changes with the files of the model and the reference, and with how they are read. Empty for a module."""
    if not isinstance(model, str | Path | None):
        return ""
    paths = [Path(it).absolute() for it in (model, settings.reference) if it]
    files = [
        file for path in paths for file in (path, *(it for part in _PARTS for it in path.glob(part))) if file.exists()
    ]
    times = [(str(it), it.stat().st_ctime_ns, it.stat().st_mtime_ns) for it in sorted(files)]
    return digest(repr((__version__, str(model), times, settings.model)))
