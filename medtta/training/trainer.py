"""The training loop, on tensors, with a checkpoint after every epoch."""

import copy
import io
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from medtta.augment import Augment
from medtta.io.atomic import write_atomically
from medtta.networks.itta import LearnedLoss, encoder_blocks
from medtta.networks.outputs import Head, main_output
from medtta.prior import threshold_prior, unit_range
from medtta.training.recipe import Recipe
from medtta.training.steps import descend, itta_losses, misalignment, plain_step

WARM_UP = 0.03
LEARNED_LOSS_RATE = 1e-3
VALIDATION_SEED = 2**40

Pairs = tuple[Tensor, Tensor]  # Images and lungs, each (N, 1, H, W)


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
        self.network = network.to(device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
        found = encoder_blocks(network, self._as_input(torch.zeros(1, 1, *self.size, device=device)))
        self.blocks = [block for block, _ in found]
        self.learned = LearnedLoss(found[-1][1]).to(device)
        self.modules = nn.ModuleDict({"network": network, "learned": self.learned})
        self.optimizer = torch.optim.AdamW(network.parameters(), weight_decay=recipe.weight_decay, fused=True)
        self.learned_optimizer = torch.optim.Adam(self.learned.parameters(), LEARNED_LOSS_RATE)
        self.history: list[Epoch] = []
        self.best = copy.deepcopy(self.modules.state_dict())

    def run(self, training: Pairs, validation: Pairs, checkpoint: Path) -> Iterator[Epoch]:
        """Yield each epoch as it ends. Afterwards the network holds the chosen epoch's weights."""
        if checkpoint.exists():
            self._resume(checkpoint)
        for number in range(len(self.history), self.recipe.epochs + self.recipe.itta_epochs):
            loss = self._train(number, *training)
            dice = self._validate(*validation, perturbed=False), self._validate(*validation, perturbed=True)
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

    def _train(self, number: int, images: Tensor, lungs: Tensor) -> float:
        augment = Augment(self.recipe.seed * 100_003 + number)
        torch.manual_seed(augment.generator.initial_seed())  # For dropout
        batches = torch.randperm(len(images), generator=augment.generator).split(self.recipe.batch_size)
        self.network.train(number < self.recipe.epochs)  # Restyled features must not enter the running statistics.
        total = 0.0
        for done, chosen in enumerate(batches):
            self.optimizer.param_groups[0]["lr"] = self._learning_rate(number + (done + 0.5) / len(batches))
            batch = self._batch(images[chosen], lungs[chosen], augment, self.recipe.strong_augmentation)
            if number < self.recipe.epochs:
                total += plain_step(self.network, self.optimizer, *batch)
            else:
                total += self._itta_step(*batch, augment.generator)
        return total / len(batches)

    def _itta_step(self, images: Tensor, lungs: Tensor, generator: torch.Generator) -> float:
        task, consistency = itta_losses(self.network, self.blocks, self.learned, images, lungs, generator)
        loss = descend(task + consistency, self.optimizer)
        task, consistency = itta_losses(self.network, self.blocks, self.learned, images, lungs, generator)
        descend(misalignment(self.network, task, consistency), self.learned_optimizer)
        return loss

    def _learning_rate(self, epoch: float) -> float:
        recipe = self.recipe
        if epoch < recipe.epochs:
            peak, progress = recipe.learning_rate, epoch / recipe.epochs
        else:
            peak, progress = recipe.itta_learning_rate, (epoch - recipe.epochs) / recipe.itta_epochs
        return peak * min(progress / WARM_UP, (1 + math.cos(math.pi * progress)) / 2)

    @torch.no_grad()
    def _validate(self, images: Tensor, lungs: Tensor, perturbed: bool) -> float:
        self.network.eval()
        augment, scores = Augment(VALIDATION_SEED), []
        for pair in zip(images.split(8), lungs.split(8), strict=True):
            inputs, truth = self._batch(*pair, augment, strong=perturbed, mild=0)
            mask = Head().lung_logit(main_output(self.network(inputs), self.size)) > 0
            scores.append(2 * (mask * truth).sum((1, 2, 3)) / (mask + truth).sum((1, 2, 3)).clamp_min(1))
        return torch.cat(scores).mean().item()

    def _batch(self, images: Tensor, lungs: Tensor, augment: Augment, strong: bool, mild: float = 0.25) -> Pairs:
        images, lungs = images.to(self.device), lungs.to(self.device).float()
        if strong:
            images, lungs = augment.geometry(images, lungs, self.size)
            return self._as_input(augment.appearance(images, lungs)), lungs
        images, lungs = augment.geometry(images, lungs, self.size, strength=mild, mirror=0)
        return self._as_input(unit_range(images)), lungs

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
