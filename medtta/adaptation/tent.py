"""TENT (Wang et al., ICLR 2021): minimise entropy over the normalisation layers' scale and shift."""

import torch
from torch import Tensor

from medtta.adaptation.adabn import AdaBNAdapter
from medtta.adaptation.entropy import EntropyLoss
from medtta.adaptation.optimizers import adam_step
from medtta.devices import mixed_precision
from medtta.settings import EntropySettings


class EntropyAdapter(AdaBNAdapter):
    """Pixel-wise TENT: the target's statistics, and one step a batch. configs/tent.yaml lists the safeguards."""

    settings_type = EntropySettings
    online = True
    learns_mixed = True

    def prepare(self) -> None:
        super().prepare()
        named = ((name, layer) for name, layer in self.network.named_modules() if layer in self.norms)
        parameters = {f"{name}.{part}": getattr(layer, part) for name, layer in named for part in ("weight", "bias")}
        self.register_parameters(parameters)

    def missing_layers(self) -> str:
        return "" if self.norms else "Nothing to adapt: this model shows no normalisation layers."

    def update(self, images: Tensor) -> None:
        if self.missing_layers():
            return
        with mixed_precision(images.device, self.is_mixed(images)), self.averaging(images):
            logits = self.forward(images)
        loss = EntropyLoss(images, self.classes, self.settings)(logits)
        if loss is not None and self.gradients(loss):
            self.step()

    def step(self) -> None:
        self.descend()
        self.steps += 1
        if self.settings.restore:
            self.restore_some()

    def descend(self) -> None:
        adam_step(self.unfrozen.values(), self.optimizer_state, self.settings.learning_rate)

    @torch.no_grad()
    def restore_some(self) -> None:
        """Stochastic restore, from CoTTA (Wang et al., CVPR 2022)."""
        generator = self.generator()
        for name, parameter in self._trained.items():
            back = torch.rand(parameter.shape, generator=generator) < self.settings.restore
            parameter.copy_(torch.where(back.to(parameter.device), self._start[name], parameter))

    def summary(self) -> tuple[bool, str]:
        if self.missing_layers():
            return False, self.missing_layers()
        statistics = f", with {self.blend}" if self.batch_norms else ""
        account = f"{int(self.steps)} steps of entropy minimisation on {int(self.pictures)} radiographs{statistics}."
        return bool(self.steps or self.batch_norms), account
