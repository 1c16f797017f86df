"""What each of a network's output channels is: from the settings, from its name, or from what it marks."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from medtta.anatomy.names import Kind, is_background, kind_of, says_nothing
from medtta.errors import MedttaError
from medtta.imaging.dice import dice
from medtta.models.outputs import OutputClasses, sums_to_one
from medtta.models.structures import Structure, named
from medtta.models.upright import Upright
from medtta.settings import ModelSettings

MOST_CLASSES = 255
"""A label map has a byte a pixel."""
INSIDE = 0.6
"""A lung class has at least this share of its pixels in the lungs."""
LIKE, WHOLE = 0.7, 0.8
"""In Dice: what passes for an organ, and what needs no more channels to make it up. One lung alone is under both."""


class Trial(NamedTuple):
    """A batch of inputs, with (N, H, W) masks."""

    inputs: Tensor
    lungs: Tensor
    hearts: Tensor | None = None
    least: float = LIKE


class UnclearChannels(MedttaError):
    def __init__(self, classes: OutputClasses) -> None:
        super().__init__(
            f"can't tell which of the network's channels {list(classes.lungs)} are lung; name them in the bundle's "
            "channel_def or in model.classes, or set model.lung_channels"
        )
        self.all_foreground = classes


def output_classes(
    network: Upright,
    settings: ModelSettings,
    trial: Callable[[], Trial],
    has_sigmoid: bool = False,
    names: Sequence[str] = (),
) -> OutputClasses:
    """`has_sigmoid` and `names` are what its bundle says."""
    output, count = network.first_output, network.first_output.shape[1]
    if count > MOST_CLASSES:
        raise MedttaError(f"the network has {count} output channels, which is past the limit of {MOST_CLASSES}")
    if settings.classes and len(settings.classes) != count:
        raise MedttaError(
            f"model.classes must name each of the network's {count} output channels, not {len(settings.classes)}"
        )
    names = settings.classes or (names if len(names) == count else [""] * count)
    sigmoid = not sums_to_one(output) if network.gives_probabilities else has_sigmoid
    sigmoid = count == 1 or (settings.activation == "sigmoid" if settings.activation else sigmoid)
    if not settings.activation and settings.classes and "unknown" not in map(kind_of, names):
        sigmoid = True  # A softmax would need a background.

    lungs = settings.lung_channels or tuple(it for it, name in enumerate(names) if kind_of(name) == "lung")
    if lungs and (max(lungs) >= count or (not sigmoid and len(set(lungs)) == count)):
        raise MedttaError(f"lung channels {list(lungs)} don't fit a network with {count} output channels")
    background = _background(network, names, lungs, sigmoid)
    kinds = {it: _unless_lung(kind_of(name)) for it, name in enumerate(names) if it != background}
    kinds |= dict.fromkeys(lungs, "lung")

    open_channels = [it for it, kind in kinds.items() if kind == "unknown"]
    nameless = [it for it in open_channels if says_nothing(names[it])]
    if not lungs and len(open_channels) == 1 and nameless:
        kinds[nameless[0]] = "lung"  # A lung model that fails must not pass for one whose finding is absent.
    elif nameless or (open_channels and not lungs):
        kinds |= _by_trial(network, sigmoid, open_channels, trial(), kinds)
        if nameless and "lung" not in kinds.values():
            raise UnclearChannels(classes_of_kinds(kinds | dict.fromkeys(nameless, "lung"), names, sigmoid, None))
    return classes_of_kinds(kinds, names, sigmoid, settings.findings)


def _unless_lung(kind: Kind) -> Kind:
    """`model.lung_channels` overrules the names."""
    return "anatomy" if kind == "lung" else kind


def _background(network: Upright, names: Sequence[str], lungs: Sequence[int], sigmoid: bool) -> int | None:
    """Sigmoids may or may not have a channel for it, which is the one that covers the corner."""
    rest = [it for it in range(len(names)) if it not in lungs]
    if called := [it for it in rest if is_background(names[it])]:
        return called[0] if len(names) > 1 else None
    if not sigmoid:
        return rest[0]
    may_be = len(names) > 1 and 0 in rest and kind_of(names[0]) == "unknown"
    return 0 if may_be and network.first_logits[0, 0, 2, 2] > 0 else None


def classes_of_kinds(
    kinds: dict[int, Kind], names: Sequence[str], sigmoid: bool, findings: Sequence[str] | None = None
) -> OutputClasses:
    structures: list[Structure] = []
    for number, (channel, kind) in enumerate(sorted(kinds.items()), 1):
        name = names[channel] or f"{'lung' if kind == 'lung' else 'class'} {number}"
        name += f" {number}" * any(it.name == name for it in structures)
        is_second_heart = kind == "heart" and any(it.kind == "heart" for it in structures)
        structures.append(Structure(channel, name, "anatomy" if is_second_heart else kind, sigmoid))
    if findings is not None:
        chosen = named(findings, structures, "model.findings")
        if known := [it.name for it in chosen if it.is_known]:
            raise MedttaError(f"model.findings names {known[0]!r}, which is on every chest radiograph")
        structures = [
            it if it.is_known else replace(it, kind="finding" if it in chosen else "anatomy") for it in structures
        ]
    lungs = tuple(it.channel for it in structures if it.is_lung)
    return OutputClasses(sigmoid, lungs, () if len(lungs) == len(structures) == 1 else tuple(structures))


@torch.no_grad()
def _by_trial(
    network: Upright, sigmoid: bool, channels: Sequence[int], trial: Trial, kinds: dict[int, Kind]
) -> dict[int, Kind]:
    """Those of `channels` that mark an organ which `kinds` lack."""
    logits = torch.cat([network(one) for one in trial.inputs.split(1)]).cpu()
    marked = logits > 0 if sigmoid else logits == logits.amax(1, keepdim=True)
    found: dict[int, Kind] = {}
    if "lung" not in kinds.values():
        found |= dict.fromkeys(_lung_channels(marked, channels, trial.lungs, trial.least), "lung")
    if trial.hearts is not None and trial.hearts.any() and "heart" not in kinds.values():
        shown = trial.hearts.any((1, 2))
        fits = {it: dice(marked[shown, it], trial.hearts[shown]).max() for it in channels if it not in found}
        found |= {it: "heart" for it, fit in fits.items() if fit > WHOLE and fit == max(fits.values())}
    return found


def _lung_channels(marked: Tensor, channels: Sequence[int], lungs: Tensor, least: float) -> list[int]:
    """The fewest that make up the lungs, since clavicles and opacities lie inside them too."""
    inside = [it for it in channels if (marked[:, it] & lungs).sum() > INSIDE * marked[:, it].sum()]
    inside.sort(key=lambda it: -float(dice(marked[:, it], lungs).max()))
    fits = [float(dice(marked[:, inside[: count + 1]].any(1), lungs).max()) for count in range(len(inside))]
    if max(fits, default=0) > least:
        return inside[: next(count for count, fit in enumerate(fits, 1) if fit >= min(max(fits), WHOLE))]
    return list(channels) if len(channels) == 2 and _are_mirror_images(*marked[:, channels].unbind(1)) else []


def _are_mirror_images(first: Tensor, second: Tensor) -> bool:
    return bool(first.any() and dice(first, second.flip(-1)).max() > 0.5 > dice(first, second).max())
