"""Finding the preprocessing under which a network is most at home, and what its outputs are."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

from torch import nn

from medtta.checking.films import Film
from medtta.checking.trial import Trial
from medtta.errors import MedttaError
from medtta.models.bundle import Bundle, build_preprocessing
from medtta.models.files import described_preprocessing
from medtta.models.loading import try_on_phantom
from medtta.models.outputs import sums_to_one
from medtta.models.preprocessing import Preprocessing
from medtta.progress import Tally
from medtta.settings import ModelSettings

USUAL = {"size": 256, "normalisation": "min_max"}
SIZES = (64, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512, 640, 768, 1024)
IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
NOISE, CLEAR = 0.005, 0.05
"""By how much another size must lower the misfit; and a rarer choice, which might only make up for a scanner."""
HAS_LUNGS = 0.7
"""In Dice."""
DRAWN = 0.2
"""The weight of drawn chests, beside the user's films."""


class Tried(NamedTuple):
    real: Trial
    drawn: Trial
    channels: int


class Search:
    """Each step changes one or two settings, and keeps the change if it lowers the misfit."""

    def __init__(self, bundle: Bundle, films: Sequence[Film], drawn: Sequence[Film]) -> None:
        self.bundle, self.films, self.drawn = bundle, films, drawn
        self._tried: dict[str, Tried | MedttaError] = {}
        self._tally = Tally("Trying the model: setting")

    def best(self, start: ModelSettings) -> ModelSettings:
        best = self._running(start)
        for _ in range(2):  # At a size that is far out, the other settings may not show.
            best, before = self._sized(self._scaled(best)), best
            if best.size == before.size:
                break
        return self._better(best, [{"equalisation": it} for it in (None, "histogram", "clahe")], CLEAR)

    def tried(self, settings: ModelSettings) -> Tried | MedttaError:
        if (key := repr(settings.model_dump())) not in self._tried:
            self._tally.advance()
            try:
                bundle = replace(self.bundle, preprocessing=build_preprocessing(described_preprocessing(settings)))
                steps, network, _ = try_on_phantom(bundle, settings)
                sigmoid = settings.activation == "sigmoid" if settings.activation else self.bundle.sigmoid or None
                sigmoid = not sums_to_one(network.first_output) if network.gives_probabilities else sigmoid
                self._tried[key] = self.trying(network, steps, sigmoid)
            except MedttaError as error:
                self._tried[key] = error
        return self._tried[key]

    def trying(self, network: nn.Module, steps: Preprocessing, sigmoid: bool | None) -> Tried:
        real, drawn = (Trial.of(network, steps, it, sigmoid) for it in (self.films, self.drawn))
        return Tried(real, drawn, steps.channels)

    @property
    def has_lungs(self) -> bool:
        ran = [it for it in self._tried.values() if isinstance(it, Tried)]
        return any(max(it.real.lung_dice, it.drawn.lung_dice) > HAS_LUNGS for it in ran)

    def gains(self, other: Tried | MedttaError, over: Tried | MedttaError) -> tuple[float, float]:
        """By how much `other` lowers the misfit: on the user's films, and on drawn chests."""
        if isinstance(other, MedttaError) or isinstance(over, MedttaError):
            return -math.inf, -math.inf
        misfit = partial(Trial.misfit, has_lungs=self.has_lungs)
        return misfit(over.real) - misfit(other.real), misfit(over.drawn) - misfit(other.drawn)

    def _running(self, start: ModelSettings) -> ModelSettings:
        """At a size that the network takes, and with as many channels."""
        for size in (start.size, *sorted(SIZES, key=lambda it: abs(it - 300))):
            if isinstance(tried := self.tried(settings := _with(start, {"size": size})), Tried):
                return _with(settings, {"channels": settings.channels * tried.channels})
        raise MedttaError(str(self.tried(start)))

    def _scaled(self, best: ModelSettings) -> ModelSettings:
        usual = product(("min_max", "z_score", "none"), (False, True))
        best = self._better(best, [{"normalisation": it, "columns_first": turned} for it, turned in usual], NOISE)
        halves = {"mean": [0.5] * best.channels, "std": [0.5] * best.channels}
        rarer: list[Any] = ["unit", halves, {name: it[: best.channels] for name, it in IMAGENET.items()}]
        return self._better(best, [{"normalisation": it} for it in rarer], CLEAR)

    def _sized(self, best: ModelSettings) -> ModelSettings:
        """Upwards and downwards, for as long as one of the next two sizes is better."""
        side = max(best.size or (0,))
        for sizes in ([it for it in SIZES if it > side], [it for it in SIZES[::-1] if it < side]):
            while sizes and (better := self._better(best, [{"size": it} for it in sizes[:2]], NOISE)) != best:
                best, sizes = better, sizes[sizes.index(max(better.size or (0,))) + 1 :]
        return best

    def _better(self, best: ModelSettings, changes: Iterable[dict[str, Any]], margin: float) -> ModelSettings:
        """What wins by a `CLEAR` margin must be better on drawn chests too, and so must other axes."""
        others = [_with(best, it) for it in changes]
        tried = [*map(self.tried, others)]  # All of them first, since any may show that the model has lungs.
        gains = [self.gains(it, self.tried(best)) for it in tried]
        is_free = [margin < CLEAR and it.columns_first == best.columns_first for it in others]
        worth = [
            real + DRAWN * (drawn - real) if free or drawn > NOISE else -1
            for free, (real, drawn) in zip(is_free, gains, strict=True)
        ]
        top = max((it for it in worth if it > margin), default=None)
        return best if top is None else others[worth.index(top)]


def _with(settings: ModelSettings, change: dict[str, Any]) -> ModelSettings:
    return ModelSettings.load(settings.model_dump(exclude_unset=True) | change)


def class_names(trial: Trial) -> list[str]:
    """Those that the reference can tell. The others get a name that says that they are no lung."""
    count, found = len(trial.marked), [it if it != "background" else None for it in trial.marked]
    unnamed = [channel for channel in trial.foreground if not found[channel]]
    if (
        unnamed and trial.lung_dice > HAS_LUNGS and not any("lung" in str(it) for it in found)
    ):  # Other classes hide much of them.
        found[max(unnamed, key=lambda it: float(trial.likeness["lung"][it]))] = "lung"
    return [found[it] or (f"structure {it}" if it in trial.foreground else "background") for it in range(count)]
