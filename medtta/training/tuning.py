"""Fine-tuning a plain copy of a user's model, which can then be saved as a bundle of its own network."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from medtta.adaptation.fine_tuning import fine_tune
from medtta.devices import runs_mixed
from medtta.errors import MedttaError
from medtta.models.frozen import copy_to_train
from medtta.models.loading import Model
from medtta.models.programs import limits_of
from medtta.models.upright import Upright
from medtta.progress import Progress
from medtta.settings import Settings

BATCH = 4
PRETRAINED_RATE = 0.25
"""Of the learning rate, for a network on a pretrained encoder, which would lose what it knows at the full one."""


def check_can_be_saved(model: Model) -> None:
    if limits_of(model.network.network) or not model.bundle.config:
        raise MedttaError(
            f"the model {model.name} has no network that medtta can train and save; give it as a bundle or a state dict"
        )


def tuned(
    model: Model, examples: Sequence[tuple[Tensor, Tensor]], steps: int, settings: Settings, progress: Progress
) -> Upright:
    """From batches of one input and its classes' probabilities. BatchNorm's statistics become these pictures'."""
    network = copy_to_train(model.network).requires_grad_()
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d | nn.SyncBatchNorm):
            layer.train()
    rate = PRETRAINED_RATE if any(hasattr(layer, "load_pretrained") for layer in network.modules()) else 1
    generator = torch.Generator().manual_seed(settings.seed)
    mixed = settings.may_mix and runs_mixed(model.network, examples[0][0])
    fine_tune(network, examples, model.classes, steps, rate, generator, mixed, BATCH, progress=progress)
    return network.eval().requires_grad_(False)
