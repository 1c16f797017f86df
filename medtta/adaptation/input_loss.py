"""How far a model is from home on some pictures, without labels."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from medtta.anatomy.organs import heart_of, whole_mask
from medtta.anatomy.reference import HEART
from medtta.imaging.dice import dice
from medtta.models.outputs import OutputClasses

DISTANCE, DOUBT, PRESENCE = 0.15, 1.0, 0.007
"""Each term's weight, beside the disagreement's 1."""
SIGN_OF_CHANGE = 0.5
"""The distance's weight in `misfit`. It is a better sign than a goal, since it also measures how ill the chests are."""
FAINT = 0.01
"""A finding on less than this share of a picture counts as absent."""


def loss(classes: OutputClasses, logits: Tensor, anatomy: Tensor, convention: int, distances: list[Tensor]) -> Tensor:
    """What the input transform is fitted on. Doubt counts for anatomy alone: lowering it would invent findings."""
    chances = classes.probabilities(logits)
    steady = [it.channel for it in classes.structures if it.kind == "anatomy"]
    is_held = any(it.is_known for it in classes.structures)  # The reference holds the fit in place.
    findings = [it.channel for it in classes.structures if it.kind == "finding" or (it.kind == "unknown" and is_held)]
    return (
        _disagreement(*_organs(classes, logits, anatomy, convention))
        + DISTANCE * sum(distances) / max(len(distances), 1)
        + DOUBT * doubt(chances[:, steady])
        + PRESENCE * presence(chances[:, findings])
    )


def misfit(classes: OutputClasses, logits: Tensor, anatomy: Tensor, convention: int, distances: list[Tensor]) -> Tensor:
    """What decides whether to use the transform. Disagreement alone can't: a fit lowers that even at home."""
    own, wanted = _organs(classes, logits, anatomy, convention)
    steady = classes.probabilities(logits)[:, [it.channel for it in classes.structures if it.kind == "anatomy"]]
    distance = SIGN_OF_CHANGE * sum(distances) / max(len(distances), 1)
    return _disagreement(own, wanted) + distance + doubt(torch.cat([own, steady], 1))


def doubts(chances: Tensor) -> Tensor:
    """For each class of (N, classes, H, W) probabilities, how much lies where the model is unsure; 1 if none."""
    speck = 1e-3 * chances.shape[2] * chances.shape[3]
    return 1 - (chances**2).sum((0, 2, 3)) / (chances.sum((0, 2, 3)) + speck)


def doubt(chances: Tensor) -> Tensor:
    return doubts(chances).sum() / max(chances.shape[1], 1)


def _organs(classes: OutputClasses, logits: Tensor, anatomy: Tensor, convention: int) -> tuple[Tensor, Tensor]:
    """The model's probabilities and the reference's masks, of the classes that both know."""
    own = {convention: whole_mask(classes, logits, anatomy)} if classes.has_lungs else {}
    own |= {HEART: classes.logit_of(logits, [heart.channel])} if (heart := heart_of(classes)) else {}
    return torch.cat([logits[:, :0], *own.values()], 1).sigmoid(), (anatomy[:, list(own)] > 0).float()


def _disagreement(own: Tensor, wanted: Tensor) -> Tensor:
    return 1 - dice(own, wanted, smoothing=1).mean() if own.numel() else own.new_zeros(())


def presence(chances: Tensor) -> Tensor:
    """How many findings a picture shows, counted softly: it presses on a faint one, and hardly on a plain one.

    A site may have less disease than the model's home, and the other terms would then make up the difference.
    """
    extents = chances.mean((2, 3))
    return (extents / (extents + FAINT)).sum() / len(extents)


@contextmanager
def distances_from_source(network: nn.Module, enabled: bool = True) -> Iterator[list[Tensor]]:
    """While open, each BatchNorm adds how far its input lies from the statistics that it was trained with."""
    distances: list[Tensor] = []

    def compare(norm: nn.BatchNorm2d, inputs: tuple[Tensor]) -> None:
        assert norm.running_mean is not None and norm.running_var is not None
        step = max(inputs[0].shape[-1] // 32, 1) | 1  # Odd, since a transposed convolution's output has a period of 2
        features = inputs[0][..., ::step, ::step].float()
        mean, spread = features.mean((0, 2, 3)), (norm.running_var + norm.eps).sqrt()
        own_spread = ((features - mean[:, None, None]).square().mean((0, 2, 3)) + norm.eps).sqrt()
        distances.append((((mean - norm.running_mean) / spread) ** 2 + (own_spread / spread - 1) ** 2).mean())

    norms = [it for it in network.modules() if isinstance(it, nn.BatchNorm2d) and it.track_running_stats]
    hooks = [norm.register_forward_pre_hook(compare) for norm in norms if enabled]
    try:
        yield distances
    finally:
        for hook in hooks:
            hook.remove()
