"""Which of a network's output channels are lung."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from medtta.errors import MedttaError
from medtta.imaging.dice import dice
from medtta.io.labels.values import names_lung
from medtta.io.names import OTHER_ORGAN, words
from medtta.models.outputs import OutputClasses, sums_to_one
from medtta.models.upright import Upright
from medtta.settings import ModelSettings

Trial = Callable[[], tuple[Tensor, Tensor]]
"""Gives a batch of inputs, and their (N, H, W) lungs."""


class UnclearChannels(MedttaError):
    def __init__(self, classes: OutputClasses) -> None:
        super().__init__(
            f"can't tell which of the network's channels {list(classes.lungs)} are lung; name them in the bundle's "
            "channel_def or in model.classes, or set model.lung_channels"
        )
        self.all_foreground = classes


def output_classes(
    network: Upright, settings: ModelSettings, trial: Trial, has_sigmoid: bool = False, names: Sequence[str] = ()
) -> OutputClasses:
    """From the settings; or else the channels' names; or else from what each channel marks in a `trial`."""
    output, count = network.first_output, network.first_output.shape[1]
    sigmoid = not sums_to_one(output) if network.gives_probabilities else has_sigmoid
    sigmoid = count == 1 or (settings.activation == "sigmoid" if settings.activation else sigmoid)
    names = names if len(names) == count else ()
    if not settings.activation and settings.classes and all(map(_names_an_organ, names)):
        sigmoid = True  # A softmax would need a background.
    if lungs := settings.lung_channels or tuple(channel for channel, name in enumerate(names) if names_lung(name)):
        if max(lungs) >= count or (not sigmoid and len(set(lungs)) == count):
            raise MedttaError(f"lung channels {list(lungs)} don't fit a network with {count} output channels")
        return OutputClasses(sigmoid, lungs)

    # A sigmoid may or may not have a channel for the background, which is the one that covers the corner.
    has_background = not sigmoid or (count > 1 and bool(network.first_logits[0, 0, 2, 2] > 0))
    others = {channel for channel, name in enumerate(names) if _names_an_organ(name)}
    foreground = OutputClasses(sigmoid, tuple(it for it in range(has_background, count) if it not in others))
    if not foreground.lungs:
        raise MedttaError(f"this model segments {', '.join(names[has_background:])}, and medtta is for lungs only")
    return foreground if len(foreground.lungs) == 1 else _by_trial(network, foreground, trial)


def _names_an_organ(name: str) -> bool:
    return names_lung(name) or any(map(OTHER_ORGAN.fullmatch, words(name)))


@torch.no_grad()
def _by_trial(network: Upright, foreground: OutputClasses, trial: Trial) -> OutputClasses:
    inputs, lungs = trial()
    logits = torch.cat([network(one) for one in inputs.split(1)]).cpu()
    marked = logits > 0 if foreground.sigmoid else logits == logits.amax(1, keepdim=True)
    inside = {it: float((marked[:, it] & lungs).sum() / marked[:, it].sum().clamp_min(1)) for it in foreground.lungs}
    chosen = [channel for channel, share in inside.items() if share > 0.6]
    if chosen and dice(marked[:, chosen].any(1), lungs).max() > 0.7:
        return OutputClasses(foreground.sigmoid, tuple(chosen))
    if len(foreground.lungs) == 2 and _are_mirror_images(*marked[:, list(foreground.lungs)].unbind(1)):
        return foreground
    raise UnclearChannels(foreground)


def _are_mirror_images(first: Tensor, second: Tensor) -> bool:
    return bool(first.any() and dice(first, second.flip(-1)).max() > 0.5 > dice(first, second).max())
