"""Fine-tuning all of a network's weights on pictures and their pseudo-labels."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from medtta.adaptation.optimizers import OptimizerState, adam_step
from medtta.adaptation.pseudo_labels import pseudo_label_loss
from medtta.devices import mixed_precision
from medtta.imaging.augmentation import Augment
from medtta.models.outputs import OutputClasses, main_output

LEARNING_RATE = 8e-4
BETA2 = 0.99
WARM_UP_STEPS = 8
WARP = 0.25

Example = tuple[Tensor, Tensor]  # A (1, C, H, W) input, and its classes' probabilities


def fine_tune(
    network: nn.Module,
    examples: Sequence[Example],
    classes: OutputClasses,
    steps: int,
    rate: float,
    generator: torch.Generator,
    mixed: bool,
    batch_size: int = 1,
    taken: int = 0,
    progress: Callable[[int, int], object] = lambda *_: None,
) -> None:
    """The learning rate is at most `rate` of its peak, and falls to zero over the second half.

    Adam starts afresh, since its moments would treble a scanner's state. The steps `taken` before count as warm-up.
    """
    state: OptimizerState = {}
    augment, weights = Augment(generator.initial_seed()), [it for it in network.parameters() if it.requires_grad]
    epochs = range(steps * batch_size // len(examples) + 1)
    order = torch.cat([torch.randperm(len(examples), generator=generator) for _ in epochs])
    for step, chosen in enumerate(order[: steps * batch_size].view(steps, batch_size).tolist()):
        schedule = min((taken + step + 1) / WARM_UP_STEPS, 1, 2 - (2 * step + 1) / steps)
        batch = (_augmented(examples[index], classes, augment) for index in chosen)
        inputs, labels = map(torch.cat, zip(*batch, strict=True))
        with mixed_precision(inputs.device, mixed):
            logits = main_output(network(inputs), inputs.shape[-2:])
        pseudo_label_loss(logits, labels, classes).backward()
        if nn.utils.clip_grad_norm_(weights, 1.0, foreach=True).isfinite():
            adam_step(weights, state, LEARNING_RATE * rate * schedule, beta2=BETA2)
        for weight in weights:
            weight.grad = None
        progress(1, steps)


def _augmented(example: Example, classes: OutputClasses, augment: Augment) -> tuple[Tensor, Tensor]:
    """Only the geometry changes: this scanner's appearance is the thing to learn."""
    images, labels = example
    black = images.amin((2, 3), keepdim=True)
    images, labels = augment.geometry(images - black, labels, images.shape[-2:], WARP, mirror=0)
    if not classes.is_sigmoid(labels):  # What comes in from outside is background.
        labels[:, 0] += 1 - labels.sum(1)
    return images + black, labels
