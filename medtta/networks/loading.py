"""Loading a model of any kind, with its preprocessing."""

import copy
import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor, nn

from medtta.errors import MedttaError, one_line
from medtta.networks.bundle import Bundle, read_bundle
from medtta.networks.outputs import Head, as_logits, sums_to_one
from medtta.networks.preprocessing import PROBE_SHAPE, Preprocessing, Step
from medtta.networks.upright import Upright
from medtta.settings import ModelSettings
from medtta.synthetic.phantoms import chest

SHIPPED = {"default": Path(__file__).parents[1] / "weights" / "default"}

ModelSource = str | Path | nn.Module | None


@dataclass(frozen=True)
class Model:
    name: str
    network: Upright
    preprocessing: Preprocessing
    head: Head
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
    output = upright.first_output
    sigmoid = not sums_to_one(output) if upright.gives_probabilities else bundle.sigmoid
    sigmoid = output.shape[1] == 1 or (settings.activation == "sigmoid" if settings.activation else sigmoid)
    logits = as_logits(output) if upright.gives_probabilities else output
    head = Head(sigmoid, _lung_channels(bundle, settings, logits, sigmoid))
    return Model(name, upright, steps, head, _hash(network, steps), example)


def _hash(network: nn.Module, steps: Preprocessing) -> str:
    """Of the weights, and of the kinds of step that feed them."""
    digest = hashlib.sha256(repr((steps.kinds, steps.min_side, steps.turn.transpose, steps.turn.flips)).encode())
    for name, tensor in sorted(network.state_dict().items()):
        digest.update(name.encode() + tensor.detach().cpu().double().numpy().tobytes())
    return digest.hexdigest()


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


def _lung_channels(bundle: Bundle, settings: ModelSettings, logits: Tensor, sigmoid: bool) -> tuple[int, ...]:
    count = logits.shape[1]
    names = bundle.channel_names if len(bundle.channel_names) == count else ()
    named = [channel for channel, name in enumerate(names) if re.search("(?<!non.)(?<!not.)lung", name.lower())]
    # A sigmoid may or may not have a channel for the background, which is the one that covers the corner.
    has_background = not sigmoid or (count > 1 and bool(logits[0, 0, 2, 2] > 0))
    lungs = tuple(settings.lung_channels or named or range(has_background, count))
    if max(lungs) >= count or (not sigmoid and len(set(lungs)) == count):
        raise MedttaError(f"lung channels {list(lungs)} don't fit a network with {count} output channels")
    return lungs
