"""Loading a model of any kind, with its preprocessing."""

import copy
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from medtta.errors import MedttaError, one_line
from medtta.imaging.dice import dice
from medtta.imaging.geometry import onto_input
from medtta.imaging.phantoms import chest
from medtta.models.bundle import Bundle, describe_channels, read_bundle
from medtta.models.channels import Trial, output_classes
from medtta.models.files import described_preprocessing, read_model_file
from medtta.models.frozen import private_copy
from medtta.models.identity import hashed_classes, model_hash
from medtta.models.nnunet import read_nnunet, results_folder_in
from medtta.models.outputs import OutputClasses
from medtta.models.preprocessing import PROBE_SHAPE, PROBE_SPACING, Preprocessing, Step
from medtta.models.programs import limits_of
from medtta.models.structures import Structure
from medtta.models.upright import Upright
from medtta.networks.reference import READOUTS
from medtta.settings import ModelSettings

WEIGHTS = Path(__file__).parents[1] / "weights"
SHIPPED = {"default": "lungs", "anatomy": "anatomy"}
"""Each shipped model is a readout of the same weights."""

ModelSource = str | Path | nn.Module | None
LARGE_MODEL, LARGE_MODEL_THREADS = 5 * 10**11, 4
"""In weights times pixels, such as 8 million at 256 px. Only such a model's convolutions gain from several threads."""


@dataclass(frozen=True)
class Model:
    name: str
    network: Upright
    preprocessing: Preprocessing
    classes: OutputClasses
    example: Tensor
    """A phantom, preprocessed."""
    hash: str
    is_shipped: bool
    source: str | None
    """What loads it again; None for a module."""
    bundle: Bundle
    earlier_hash: str = ""
    """As format 2 had it, which left out an ONNX model's external weights."""

    @property
    def structures(self) -> tuple[Structure, ...]:
        return self.classes.structures

    @cached_property
    def threads(self) -> int:
        """For work that can't be shared out by radiograph, such as a fit or a stream."""
        weights = sum(it.numel() for it in self.network.parameters())
        return LARGE_MODEL_THREADS if weights * self.example[0, 0].numel() > LARGE_MODEL else 1


def load_model(
    model: ModelSource = None,
    *,
    preprocessing: Step | None = None,
    trust_model: bool = False,
    settings: ModelSettings | None = None,
) -> Model:
    """Load a shipped model, a bundle's folder, a file that `settings` describe, or a module and its `preprocessing`."""
    settings = settings or ModelSettings()
    source, bundle = as_bundle(model, preprocessing, settings, trust_model)
    network = bundle.network.cpu()
    if bundle.learned_loss is not None:
        network.learned_loss = bundle.learned_loss

    steps, upright, example = try_on_phantom(bundle, settings)
    classes = output_classes(upright, settings, partial(_phantoms, steps), bundle.sigmoid, bundle.channel_names)
    if steps.affine == "unknown" and "Orientation" in steps.kinds:
        # Whether MONAI gives such a loader an affine depends on the files that the model was trained on.
        other = try_on_phantom(bundle, settings, affine="identity")
        if _phantom_dice(other[0], other[1], classes) > _phantom_dice(steps, upright, classes) + 0.05:
            steps, upright, example = other

    upright.classes = classes
    parts = [bundle.definition, steps.steps, steps.value_range, steps.turn, example.shape, bundle.windows]
    parts.append(hashed_classes(classes, settings.lung_channels))
    if settings.output is not None:
        parts.append(upright.output)
    if not (bundle.definition or network.state_dict()):  # A frozen ScriptModule shows no weights.
        parts.append(upright.first_output.std().round(decimals=4))
    name = Path(source).name if source else type(model).__name__
    earlier = model_hash(network, parts)
    whole = model_hash(network, [*parts, bundle.external]) if bundle.external else earlier
    return Model(name, upright, steps, classes, example, whole, source in SHIPPED, source, bundle, earlier)


def channel_names(model: Model) -> list[str]:
    """Of each output, as `model.classes` would give them."""
    named = {it.channel: it.name for it in model.structures} or dict.fromkeys(model.classes.lungs, "lung")
    return [named.get(it, "background") for it in range(model.network.first_output.shape[1])]


def model_notes(model: Model) -> list[str]:
    """What a run should say of its model."""
    notes = model.bundle.note, _output_note(model.network), limits_of(model.network.network)
    return [*filter(None, notes)]


def _output_note(network: Upright) -> str:
    if not network.other_outputs:
        return ""
    return (
        f"The network has several outputs, and {network.output!r} was taken. "
        f"For another, set model.output to {' or '.join(map(repr, network.other_outputs))}."
    )


def as_bundle(
    model: ModelSource, preprocessing: Step | None, settings: ModelSettings, trusted: bool
) -> tuple[str | None, Bundle]:
    if isinstance(model, nn.Module):
        if preprocessing is None:
            raise MedttaError("a module needs its `preprocessing`: the transforms that it was validated with")
        return None, Bundle(private_copy(model), preprocessing)
    if preprocessing is not None:
        raise MedttaError("`preprocessing` goes with a module; a bundle brings its own, and a file has its settings")
    if (name := str(model or "default")) not in SHIPPED and not Path(name).exists():
        raise MedttaError(
            f"the model {model} does not exist; give a bundle's or an nnU-Net's folder, a state dict, TorchScript, "
            f"ONNX, or one of: {', '.join(SHIPPED)}"
        )
    path = Path(name).absolute()
    nnunet = None if name in SHIPPED or settings.network else results_folder_in(path)
    if name not in SHIPPED and path.is_file() and not nnunet:
        return str(path), read_model_file(path, settings, trusted)
    is_described = settings.size and settings.normalisation and name not in SHIPPED
    if settings.network or (not is_described and (settings.size or settings.normalisation or settings.equalisation)):
        raise MedttaError(
            f"{name} is a bundle, which has its own network and preprocessing; "
            "to replace the preprocessing of your own, set both model.size and model.normalisation"
        )
    steps = described_preprocessing(settings) if is_described else None
    if nnunet:
        return str(path.resolve()), read_nnunet(path, nnunet, settings, steps)
    if name not in SHIPPED:
        return str(path.resolve()), read_bundle(path.resolve(), trusted, None, settings.weights, steps)
    bundle, readout = copy.deepcopy(_shipped_bundle()), SHIPPED[name]
    bundle.network.readout = bundle.config["network_def"]["readout"] = readout  # type: ignore[assignment]
    metadata = bundle.metadata | describe_channels(READOUTS[readout])
    files = bundle.files | {"LICENSE": WEIGHTS / "LICENSE"}
    return name, replace(bundle, channel_names=READOUTS[readout], metadata=metadata, files=files)


@cache
def _shipped_bundle() -> Bundle:
    with torch.inference_mode(False):
        return read_bundle(WEIGHTS / "default", trusted=False)


def try_on_phantom(
    bundle: Bundle, settings: ModelSettings, affine: str | None = None
) -> tuple[Preprocessing, Upright, Tensor]:
    """Fail now rather than on every file. A model trained on RGB files needs the grey channel three times."""
    failures = []
    for channels in (1, 3):
        try:
            steps = Preprocessing(bundle.preprocessing, channels, settings.value_range, affine)
            example = steps(255 * chest(0, PROBE_SHAPE)[0], PROBE_SPACING)[0][None]
            said = settings.output, len(settings.classes)
            return steps, Upright(bundle.network, steps.turn, example, bundle.windows, *said), example
        except MedttaError:
            raise
        except Exception as error:  # Whatever the user's network and transforms raise.
            failures.append(error)
    raise MedttaError(f"the model doesn't run on a test picture: {one_line(failures[0])}") from failures[0]


def _phantoms(steps: Preprocessing) -> Trial:
    """One drawn chest under three tone curves, preprocessed, and its lungs."""
    picture, lungs = chest(0, PROBE_SHAPE)
    inputs, placements = zip(*(steps(255 * picture**gamma, PROBE_SPACING) for gamma in (1, 0.6, 1.6)), strict=True)
    size = inputs[0].shape[-2:]
    drawn = torch.from_numpy(lungs).float()[None, None] - 0.5
    batch = torch.cat([F.interpolate(image[None], size) for image in inputs])
    return Trial(batch, torch.cat([onto_input(drawn, placement, size)[:, 0] > 0 for placement in placements]))


@torch.no_grad()
def _phantom_dice(steps: Preprocessing, network: Upright, classes: OutputClasses) -> float:
    inputs, lungs, *_ = _phantoms(steps)
    logits = torch.cat([network(one) for one in inputs.split(1)])
    marked = classes.mask_logit(logits)[:, 0] > 0
    return float(dice(marked, lungs).max())
