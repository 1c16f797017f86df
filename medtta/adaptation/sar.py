"""SAR (Niu et al., ICLR 2023): sharpness-aware steps on the reliable pixels, and a reset on collapse."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from medtta.adaptation.entropy import EntropyLoss
from medtta.adaptation.optimizers import sgd_step
from medtta.adaptation.tent import EntropyAdapter
from medtta.imaging.dice import dice
from medtta.networks.tracing import in_order_of_execution
from medtta.settings import SARSettings

MOMENTUM = 0.9
SMOOTHING = 0.9


class SARAdapter(EntropyAdapter):
    """The paper resets when the loss is low, which with two classes it always is. Here collapse is a running Dice,
    against the masks of the source's weights, that falls below `collapse_dice`.
    """

    settings_type = SARSettings
    learns_mixed = False

    def prepare(self) -> None:
        super().prepare()
        self.running_dice = self.track("running_dice", torch.ones(()))
        self.resets = self.track("resets", torch.zeros((), dtype=torch.long))
        self.has_frozen_top = False

    def freeze_top_layers(self, images: Tensor) -> None:
        """The top is what runs last, so this waits for the first picture."""
        ordered = in_order_of_execution(self.norms, self.network, images[:1])
        trained = ordered[: math.ceil(len(ordered) * (1 - self.settings.frozen_top))]
        for layer in self.norms:
            layer.requires_grad_(layer in trained)
        self.has_frozen_top = True

    def descend(self) -> None:
        sgd_step(self.unfrozen.values(), self.optimizer_state, self.settings.learning_rate, MOMENTUM)

    def update(self, images: Tensor) -> None:
        if self.missing_layers():
            return
        if not self.has_frozen_top:
            self.freeze_top_layers(images)
        loss = EntropyLoss(images, self.classes, self.settings)
        with self.averaging(images):
            logits = self.forward(images)
        if (first := loss(logits)) is not None and (gradients := self.gradients(first)):
            with self.moved_to(self.uphill(gradients)):
                second = loss(self.forward(images))
                has_gradients = second is not None and self.gradients(second)
            if has_gradients:
                self.step()
        self.watch_for_collapse(images, logits.detach())

    def uphill(self, gradients: Sequence[Tensor]) -> list[Tensor]:
        """The parameters, moved by rho along the globally normalised gradient."""
        scale = self.settings.rho / (nn.utils.get_total_norm(gradients) + 1e-12)
        return [value.detach() + scale * slope for value, slope in zip(self.unfrozen.values(), gradients, strict=True)]

    @contextmanager
    def moved_to(self, values: Sequence[Tensor]) -> Iterator[None]:
        before = [parameter.data for parameter in self.unfrozen.values()]
        try:
            for parameter, value in zip(self.unfrozen.values(), values, strict=True):
                parameter.data = value
            yield
        finally:
            for parameter, value in zip(self.unfrozen.values(), before, strict=True):
                parameter.data = value

    @torch.no_grad()
    def watch_for_collapse(self, images: Tensor, logits: Tensor) -> None:
        with self.moved_to([self._start[name] for name in self.unfrozen]):
            source, adapted = self.classes.mask_logit(self.forward(images)) > 0, self.classes.mask_logit(logits) > 0
        self.running_dice.lerp_(dice(source, adapted).mean().cpu(), 1 - SMOOTHING)
        if self.running_dice < self.settings.collapse_dice:
            self.load_state({"resets": self.resets + 1})

    def summary(self) -> tuple[bool, str]:
        adapted, account = super().summary()
        resets = f" Resets after a collapse: {int(self.resets)}; the counts are since the last." if self.resets else ""
        return adapted, account.replace("of entropy", "of sharpness-aware entropy") + resets
