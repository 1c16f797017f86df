"""Loading a model of any kind, with its preprocessing."""

import copy
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor, nn

from medtta.errors import MedttaError, one_line
from medtta.imaging.phantoms import chest
from medtta.models.bundle import Bundle, read_bundle
from medtta.models.identity import format_1_hash
from medtta.models.outputs import OutputClasses, as_logits, sums_to_one
from medtta.models.preprocessing import PROBE_SHAPE, Preprocessing, Step
from medtta.models.upright import Upright
from medtta.settings import ModelSettings

SHIPPED = {"default": Path(__file__).parents[1] / "weights" / "default"}

ModelSource = str | Path | nn.Module | None


@dataclass(frozen=True)
class Model:
    name: str
    network: Upright
    preprocessing: Preprocessing
    classes: OutputClasses
    hash: str
    example: Tensor
    """A phantom, preprocessed."""


def load_model(
    model: ModelSource = None,
    *,
    preprocessing: Step | None = None,
    trust_model: bool = False,
    settings: ModelSettings | None = None,
) -> Model:
    """Load the shipped model, a MONAI bundle's folder, or a copy of any 2D module with its `preprocessing`."""
    settings = settings or ModelSettings()
    name, bundle = _as_bundle(model, preprocessing, trust_model)
    network = bundle.network.cpu()
    if bundle.learned_loss is not None:
        network.learned_loss = bundle.learned_loss

    steps, upright, example = _try_on_phantom(bundle, settings)
    classes = output_classes(upright, settings, bundle.sigmoid, bundle.channel_names)
    old_hash = format_1_hash(network, steps.kinds, steps.min_side, steps.turn.transpose, steps.turn.flips)
    return Model(name, upright, steps, classes, old_hash, example)


def output_classes(
    network: Upright, settings: ModelSettings, has_sigmoid: bool = False, names: Sequence[str] = ()
) -> OutputClasses:
    """What the network's channels mean, from the settings, or else from its bundle and its first output."""
    output = network.first_output
    sigmoid = not sums_to_one(output) if network.gives_probabilities else has_sigmoid
    sigmoid = output.shape[1] == 1 or (settings.activation == "sigmoid" if settings.activation else sigmoid)
    logits = as_logits(output) if network.gives_probabilities else output
    return OutputClasses(sigmoid, _lung_channels(names, settings, logits, sigmoid))


def _as_bundle(model: ModelSource, preprocessing: Step | None, trusted: bool) -> tuple[str, Bundle]:
    if isinstance(model, nn.Module):
        if preprocessing is None:
            raise MedttaError("a module needs its `preprocessing`: the transforms that it was validated with")
        return type(model).__name__, Bundle(copy.deepcopy(model), preprocessing)
    if preprocessing is not None:
        raise MedttaError("`preprocessing` goes with a module; a bundle brings its own")
    folder = SHIPPED.get(str(model or "default")) or Path(str(model))
    if not folder.is_dir():
        raise MedttaError(f"the model {model} is neither a bundle's folder nor one of: {', '.join(SHIPPED)}")
    return folder.resolve().name, read_bundle(folder.resolve(), trusted)


def _try_on_phantom(bundle: Bundle, settings: ModelSettings) -> tuple[Preprocessing, Upright, Tensor]:
    """Fail now rather than on every file. A model trained on RGB files needs the grey channel three times."""
    failures = []
    for channels in (1, 3):
        try:
            steps = Preprocessing(bundle.preprocessing, channels, settings.value_range)
            example = steps(255 * chest(0, PROBE_SHAPE)[0])[0][None]
            return steps, Upright(bundle.network, steps.turn, example, bundle.windows), example
        except MedttaError:
            raise
        except Exception as error:  # Whatever the user's network and transforms raise.
            failures.append(error)
    raise MedttaError(f"the model doesn't run on a test picture: {one_line(failures[0])}") from failures[0]


def _lung_channels(names: Sequence[str], settings: ModelSettings, logits: Tensor, sigmoid: bool) -> tuple[int, ...]:
    count = logits.shape[1]
    names = names if len(names) == count else ()
    named = [channel for channel, name in enumerate(names) if re.search("(?<!non.)(?<!not.)lung", name.lower())]
    # A sigmoid may or may not have a channel for the background, which is the one that covers the corner.
    has_background = not sigmoid or (count > 1 and bool(logits[0, 0, 2, 2] > 0))
    lungs = tuple(settings.lung_channels or named or range(has_background, count))
    if max(lungs) >= count or (not sigmoid and len(set(lungs)) == count):
        raise MedttaError(f"lung channels {list(lungs)} don't fit a network with {count} output channels")
    return lungs
