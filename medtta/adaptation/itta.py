"""ITTA at test time (Chen et al., CVPR 2023): adaptive blocks, trained on the learned consistency loss."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from medtta.adaptation.base import Adapter, State, learning
from medtta.networks.itta import AdaptiveBlock, LearnedLoss, after, consistency_loss, encoder_blocks, two_styles
from medtta.settings import ITTASettings


class ITTAAdapter(Adapter):
    """The network, its statistics and f_w stay frozen. A network with no `LearnedLoss` gets the variant without f_w."""

    settings_type = ITTASettings
    online = True

    def prepare(self) -> None:
        found = (module for module in self.network.modules() if isinstance(module, LearnedLoss))
        self.learned = next(found, None) if self.settings.learned_loss else None
        self.encoder: list[nn.Module] = []
        self.blocks: list[AdaptiveBlock] = []
        self._early_state: State = {}

    def build_blocks(self, images: Tensor) -> None:
        """The encoder is found by watching a picture pass through it, so this waits for the first one."""
        if self.blocks:
            return
        with learning():
            found = encoder_blocks(self.network, images[:1].clone())
            self.encoder = [module for module, _ in found]
            self.blocks = [AdaptiveBlock(channels).to(images.device) for _, channels in found]
            parameters = dict(nn.ModuleList(self.blocks).named_parameters("blocks"))
            self.register_parameters(parameters)
        self.load_state(self._early_state)

    def forward(self, images: Tensor) -> Tensor:
        self.build_blocks(images)
        with after(self.encoder, self.blocks):
            return super().forward(images)

    def update(self, images: Tensor) -> None:
        self.build_blocks(images)
        if not self.blocks:
            return
        self.pictures += len(images)
        with after(self.encoder, self.blocks):
            z, restyled = two_styles(self.network, self.encoder, images, self.generator())[1]
        if gradients := self.gradients(consistency_loss(z, restyled, self.learned)):
            self.step(gradients)

    @torch.no_grad()
    def step(self, gradients: list[Tensor]) -> None:
        """SGD with a step of fixed length, whatever the model's scale, and a pull back to the identity.

        Blocks that erase all features have no loss, so unchecked they would drift there.
        """
        length = nn.utils.get_total_norm(gradients)
        rate = self.settings.learning_rate if self.learned else self.settings.plain_learning_rate
        for (name, value), gradient in zip(self._trained.items(), gradients, strict=True):
            value.sub_(rate * gradient / length).lerp_(self._start[name], self.settings.pull)
        self.steps += 1

    def state(self) -> State:
        return super().state() if self.blocks else dict(self._early_state)

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        self._early_state = {} if self.blocks else dict(state)
        super().load_state(state)

    def summary(self) -> tuple[bool, str]:
        variant = "with the model's learned loss f_w" if self.learned else "in the variant without f_w"
        if not self.steps:
            return False, "Not adapted: ITTA found no frontal chest to learn from, or no encoder to adapt."
        return True, f"{int(self.steps)} steps on ITTA's adaptive blocks, {variant}."
