"""The quick check before a run. Wrong settings look like a change of scanner, and adapting would hide them.

Drawn chests raise the suspicion, since no scanner has changed them. The user's films, if any, must confirm it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial

from torch import Tensor, nn

from medtta.anatomy.names import is_background, kind_of, side_of
from medtta.anatomy.reference import Reference
from medtta.checking.films import Film, drawn_films
from medtta.checking.trial import Organ, Trial
from medtta.devices import threads_per_operation
from medtta.errors import MedttaError
from medtta.imaging.ranges import unit_range
from medtta.models.loading import Model
from medtta.models.nnunet import is_nnunet_bundle
from medtta.settings import ModelSettings

FINE, GOOD = 0.92, 0.85
"""In Dice on drawn chests. Over the first, nothing else is tried; another setting must pass the second."""
AXES_GAIN, VALUES_GAIN, CONFIRMING = 0.08, 0.15, 0.05
FAR = 4
"""BatchNorm's distances. A change of scanner gives under 2, and z-scores in place of 0 to 1 give about 10."""
UNLIKE = 0.2
USUAL_RANGES = ((0, 255), (0, 1), (0, 4095), (0, 65535))

Try = Callable[[Sequence[Film]], Trial]


def quick_check(
    model: Model, settings: ModelSettings, reference: Reference, films: Callable[[], Sequence[Film]] = list
) -> None:
    fault = ""
    if settings.check and not model.is_shipped:
        # A picture that the model fails on gets its own row in the run.
        with suppress(RuntimeError, ValueError), threads_per_operation(model.threads):
            fault = wrong_setting(model, settings, reference, films)
    if fault:
        raise MedttaError(
            f"{fault}. `medtta check` finds a model's settings. To run with these anyway, set model.check to false"
        )


def wrong_setting(
    model: Model, settings: ModelSettings, reference: Reference, films: Callable[[], Sequence[Film]]
) -> str:
    """What is plainly wrong, and how to put it right. Nothing if the settings may be right."""
    as_given = partial(Trial.of, model.network, model.preprocessing, sigmoid=model.classes.sigmoid)
    drawn, real = drawn_films(reference), cache(films)
    own, own_on_real = as_given(drawn), cache(lambda: as_given(real()))
    has_lungs = model.classes.has_lungs

    def is_better(other: Trial, given: Trial, gain: float, least: float) -> bool:
        # Doubt alone would mislead: a wrong guess may be a sure one.
        is_nearer_home = given.distance > FAR * max(other.distance, 1)
        if not has_lungs:
            return is_nearer_home
        gains = other.lung_dice > given.lung_dice + gain and other.misfit(True) < given.misfit(True)
        return gains and (is_nearer_home or other.lung_dice > least)

    if own.lung_dice < FINE:
        found = dict[str, float]()
        for fault, gain, other in _other_ways(model, settings, as_given):
            with suppress(RuntimeError, ValueError):  # A network of a fixed, oblong size can't be transposed.
                is_suspect = is_better(trial := other(drawn), own, gain, GOOD)
                if is_suspect and (not real() or is_better(other(real()), own_on_real(), CONFIRMING, 0)):
                    found[fault] = trial.misfit(has_lungs)
        if found:  # The likelier faults come first.
            return next(fault for fault, misfit in found.items() if misfit < min(found.values()) + CONFIRMING)
    if settings.lung_channels or len(names := [*(settings.classes or model.bundle.channel_names)]) != len(own.marked):
        return ""
    if (right := right_names(names, own)) != names and (not real() or right_names(names, own_on_real()) != names):
        return f"the model's class names are in the wrong order; set model.classes to [{', '.join(right)}]"
    return ""


def _other_ways(
    model: Model, settings: ModelSettings, as_given: Callable[..., Trial]
) -> Iterator[tuple[str, float, Try]]:
    """Each possible fault, the gain in Dice that shows it, and how to try the model without it."""
    is_described = bool(settings.normalisation)

    def transposed(network: nn.Module, images: Tensor) -> Tensor:
        return network(images.transpose(2, 3)).transpose(2, 3)

    if is_described or is_nnunet_bundle(model.bundle):
        fix = f"set model.columns_first to {str(not settings.columns_first).lower()}"
    else:
        first = "rows" if model.preprocessing.turn.transpose else "columns"
        fix = f"have its preprocessing put {first} first, as with reverse_indexing in MONAI's LoadImage"
    yield (
        f"the model was trained with rows and columns the other way round; {fix}",
        AXES_GAIN,
        partial(as_given, run=transposed),
    )

    for black, white in (it for it in USUAL_RANGES if it != settings.value_range and not is_described):
        steps = model.preprocessing.with_value_range((black, white))
        fault = f"the model expects another value range; set model.value_range to [{black}, {white}]"
        yield fault, VALUES_GAIN, partial(Trial.of, model.network, steps, sigmoid=model.classes.sigmoid)

    for name, scale in _SCALINGS.items():
        fix = f"set model.normalisation to {name}" + " beside a model.size" * (not is_described)
        run = partial(lambda scale, network, images: network(scale(images)), scale)
        yield f"the model was trained on other grey values; {fix}", VALUES_GAIN, partial(as_given, run=run)


def _z_scores(images: Tensor) -> Tensor:
    return (images - images.mean((2, 3), keepdim=True)) / images.std((2, 3), keepdim=True).clamp_min(1e-6)


_SCALINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "min_max": unit_range,
    "z_score": _z_scores,
    "none": lambda images: 255 * unit_range(images),
}


def right_names(names: Sequence[str], trial: Trial) -> list[str]:
    """The same names, moved where a channel plainly marks what another is named for."""
    organs, moved = [*map(_organ_named, names)], dict[int, int]()
    for channel, organ in enumerate(trial.marked):
        if organ and organ in organs and trial.likeness[organ][holder := organs.index(organ)] < UNLIKE:
            moved[channel] = holder
    if all(trial.marked[it] == "background" for it in moved):  # A model that marks everything only fails.
        return [*names]
    rest = iter(it for it in range(len(names)) if it not in moved.values())
    return [names[moved[it] if it in moved else next(rest)] for it in range(len(names))]


def _organ_named(name: str) -> Organ | None:
    if kind_of(name) == "lung":
        return "right lung" if side_of(name) == "right" else "left lung" if side_of(name) else "lung"
    return "background" if is_background(name) else "heart" if kind_of(name) == "heart" else None
