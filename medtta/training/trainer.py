"""The training loop, on tensors, with a checkpoint after every epoch."""

import copy
import io
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

import torch
from torch import Tensor, nn

from medtta.devices import mixed_precision
from medtta.imaging.augmentation import Augment
from medtta.imaging.prior import threshold_prior
from medtta.imaging.ranges import unit_range
from medtta.io.atomic import write_atomically
from medtta.models.outputs import main_output
from medtta.networks.itta import LearnedLoss, after, consistency_loss, mix_style, with_features
from medtta.networks.tracing import encoder_blocks
from medtta.progress import counted
from medtta.training.data import Example, mirror_order, stacked
from medtta.training.losses import class_logits, labelled_dice, misalignment, task_loss
from medtta.training.recipe import Recipe

WARM_UP = 0.03
LEARNED_LOSS_RATE = 1e-3
VALIDATION_SEED = 2**40
STRONG, MILD = 0.8, 0.25
"""How far the geometry changes."""
GEOMETRY_ONLY = 0.25
"""The share of strongly augmented pictures that keep their appearance, so that real edges are learned too."""
CROPPED = 0.04

Batch = tuple[Tensor, Tensor]  # The network's input, and labels


@dataclass(frozen=True)
class Epoch:
    number: int
    loss: float
    dice: float
    perturbed_dice: float


class Trainer:
    """Plain epochs, then ITTA's. Each epoch has its own seed, so a resumed training equals an unbroken one."""

    def __init__(self, network: nn.Module, recipe: Recipe, device: torch.device) -> None:
        self.recipe, self.device, self.size = recipe, device, (recipe.size, recipe.size)
        self.class_weights = torch.tensor(list(recipe.classes.values()), device=device)
        self.network = network.to(device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
        found = encoder_blocks(network, self._as_input(torch.zeros(1, 1, *self.size, device=device)))
        self.blocks = [block for block, _ in found]
        self.learned = LearnedLoss(found[-1][1]).to(device)
        self.modules = nn.ModuleDict({"network": network, "learned": self.learned})
        self.optimizer = torch.optim.AdamW(self._parameter_groups(), weight_decay=recipe.weight_decay, fused=True)
        self.learned_optimizer = torch.optim.Adam(self.learned.parameters(), LEARNED_LOSS_RATE)
        self.history: list[Epoch] = []
        self.best = copy.deepcopy(self.modules.state_dict())

    def run(self, training: Sequence[Example], validation: Sequence[Example], checkpoint: Path) -> Iterator[Epoch]:
        """Yield each epoch as it ends. Afterwards the network holds the chosen epoch's weights."""
        if checkpoint.exists():
            self._resume(checkpoint)
        for number in range(len(self.history), self.recipe.epochs + self.recipe.itta_epochs):
            loss = self._train(number, training)
            dice = self._validate(validation, perturbed=False), self._validate(validation, perturbed=True)
            self.history.append(Epoch(number + 1, loss, *dice))
            if self.chosen() is self.history[-1]:
                self.best = copy.deepcopy(self.modules.state_dict())
            self._save(checkpoint)
            yield self.history[-1]
        self.modules.load_state_dict(self.best)

    def chosen(self) -> Epoch:
        """The best epoch on validation; one of ITTA's where there are any, since f_w must fit the weights."""
        candidates = self.history[self.recipe.epochs :] or self.history
        return max(candidates, key=lambda epoch: epoch.dice + epoch.perturbed_dice)

    def _parameter_groups(self) -> list[dict]:
        """The new weights, then any pretrained ones."""
        new, pretrained = list[Tensor](), list[Tensor]()
        for name, weight in self.network.named_parameters():
            if weight.requires_grad:
                (
                    pretrained if (self.recipe.pretrained or self.recipe.start) and name.startswith("encoder.") else new
                ).append(weight)
        return [{"params": group} for group in (new, pretrained) if group]

    def _train(self, number: int, examples: Sequence[Example]) -> float:
        augment = Augment(self.recipe.seed * 100_003 + number)
        torch.manual_seed(augment.generator.initial_seed())  # For dropout
        is_plain = number < self.recipe.epochs
        batches = self._draw_batches(torch.tensor([it.repeats for it in examples]), augment.generator)
        if not is_plain:
            batches = batches[: math.ceil(self.recipe.itta_share * len(batches))]
        # Restyled features stay out of the running statistics, if plain epochs have set them.
        self.network.train(is_plain or not self.recipe.epochs)
        total = 0.0
        for done, chosen in enumerate(counted(f"Epoch {number + 1}: step", batches)):
            self._set_learning_rates(number + (done + 0.5) / len(batches))
            batch = self._augmented([examples[it] for it in chosen], augment, self.recipe.strong_augmentation)
            total += self._plain_step(*batch) if is_plain else self._itta_step(*batch, augment.generator)
        return total / len(batches)

    def _draw_batches(self, repeats: Tensor, generator: torch.Generator) -> tuple[Tensor, ...]:
        times_shown = (repeats + torch.rand(len(repeats), generator=generator)).long()
        shown = torch.repeat_interleave(times_shown if times_shown.any() else times_shown + 1)
        shuffled = shown[torch.randperm(len(shown), generator=generator)]
        return shuffled.tensor_split(math.ceil(len(shuffled) / self.recipe.batch_size))

    def _plain_step(self, images: Tensor, labels: Tensor) -> float:
        with mixed_precision(images.device):
            output = self.network(images)
        return _descend(task_loss(main_output(output, self.size), labels, self.class_weights), self.optimizer)

    def _itta_step(self, images: Tensor, labels: Tensor, generator: torch.Generator) -> float:
        task, consistency = self._itta_losses(images, labels, generator)
        loss = _descend(task + consistency, self.optimizer)
        task, consistency = self._itta_losses(images, labels, generator)
        _descend(misalignment(self.network, task, consistency), self.learned_optimizer)
        return loss

    def _itta_losses(self, images: Tensor, labels: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """The task loss on both styles, and the consistency loss between them."""
        plain, z = with_features(self.network, self.blocks[-1], images)
        with after(self.blocks[:1], [lambda features: mix_style(features, generator)]):
            mixed, z_restyled = with_features(self.network, self.blocks[-1], images)
        tasks = [task_loss(main_output(output, self.size), labels, self.class_weights) for output in (plain, mixed)]
        return tasks[0] + tasks[1], consistency_loss(z, z_restyled, self.learned)

    def _set_learning_rates(self, epoch: float) -> None:
        recipe = self.recipe
        if epoch < recipe.epochs:
            peaks, progress = (recipe.learning_rate, recipe.pretrained_learning_rate), epoch / recipe.epochs
        else:
            peaks, progress = (recipe.itta_learning_rate,) * 2, (epoch - recipe.epochs) / recipe.itta_epochs
        for group, peak in zip(self.optimizer.param_groups, peaks, strict=False):
            group["lr"] = peak * min(progress / WARM_UP, (1 + math.cos(math.pi * progress)) / 2)

    @torch.no_grad()
    def _validate(self, examples: Sequence[Example], perturbed: bool) -> float:
        """Dice over the labelled pixels, averaged within each class and then by the classes' weights."""
        self.network.eval()
        augment, results = Augment(VALIDATION_SEED), []
        for batch in batched(examples, 8, strict=False):
            inputs, labels = self._augmented(batch, augment, strong=perturbed, mild=0)
            logits = class_logits(main_output(self.network(inputs), self.size), labels.shape[1])
            results.append(labelled_dice((logits > 0).float(), labels))
        dice, counted = (torch.cat(parts) for parts in zip(*results, strict=True))
        by_class = (dice * counted).sum(0) / counted.sum(0).clamp_min(1)
        weights = self.class_weights * counted.any(0)
        return float((by_class * weights).sum() / weights.sum().clamp_min(1e-6))

    def _augmented(self, examples: Sequence[Example], augment: Augment, strong: bool, mild: float = MILD) -> Batch:
        images, labels = (it.to(self.device) for it in stacked(examples))
        if not strong:
            images, labels = augment.geometry(images, labels, self.size, strength=mild, mirror=0)
            return self._as_input(unit_range(images)), labels
        mirrored, restyled = torch.rand(2, len(images), generator=augment.generator)
        mirrored, restyled = mirrored < 0.5, restyled > GEOMETRY_ONLY
        images[mirrored] = images[mirrored].flip(-1)
        labels[mirrored] = labels[mirrored][:, mirror_order(list(self.recipe.classes))].flip(-1)
        images, labels = augment.geometry(*augment.crop(images, labels, CROPPED), self.size, STRONG, mirror=0)
        if restyled.any():
            images[restyled] = augment.appearance(images[restyled], labels[restyled, :1].nan_to_num())
        return self._as_input(unit_range(images)), labels

    def _as_input(self, images: Tensor) -> Tensor:
        inputs = torch.cat([images, threshold_prior(images)], 1) if self.recipe.guide else images
        return inputs.contiguous(memory_format=torch.channels_last)

    def _save(self, checkpoint: Path) -> None:
        parts = {name: getattr(self, name).state_dict() for name in ("modules", "optimizer", "learned_optimizer")}
        content = io.BytesIO()
        torch.save(parts | {"best": self.best, "history": [vars(epoch) for epoch in self.history]}, content)
        write_atomically(checkpoint, content.getvalue(), durable=True)

    def _resume(self, checkpoint: Path) -> None:
        saved = torch.load(checkpoint, map_location=self.device, weights_only=True)
        self.best, self.history = saved.pop("best"), [Epoch(**epoch) for epoch in saved.pop("history")]
        for name, state in saved.items():
            getattr(self, name).load_state_dict(state)


def _descend(loss: Tensor, optimizer: torch.optim.Optimizer) -> float:
    parameters = [weight for group in optimizer.param_groups for weight in group["params"]]
    optimizer.zero_grad()
    loss.backward(inputs=parameters)
    nn.utils.clip_grad_norm_(parameters, 2.0)
    optimizer.step()
    return loss.item()
