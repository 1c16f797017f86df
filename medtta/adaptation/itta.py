"""ITTA at test time (Chen et al., CVPR 2023): adaptive blocks, trained on the learned consistency loss."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from medtta.adaptation.base import Adapter, State, learning
from medtta.adaptation.norms import IMAGE, SOURCE, BlendedNorm, make_adaptable, set_blend
from medtta.imaging.entropy import entropy
from medtta.networks.itta import AdaptiveBlock, LearnedLoss, after, consistency_loss, mix_style, restyled, with_features
from medtta.networks.tracing import encoder_blocks
from medtta.settings import ITTASettings


class ITTAAdapter(Adapter):
    """The network, its statistics and f_w stay frozen. A network with no `LearnedLoss` gets the variant without f_w."""

    settings_type = ITTASettings
    online = True
    changes_network = True

    def prepare(self) -> None:
        found = (module for module in self.network.modules() if isinstance(module, LearnedLoss))
        self.learned = next(found, None) if self.settings.learned_loss else None
        self.batch_norms = [layer for layer in make_adaptable(self.network) if isinstance(layer, BlendedNorm)]
        self.encoder: list[nn.Module] = []
        self.blocks: list[AdaptiveBlock] = []
        self._early_state: State = {}

    def build_blocks(self, images: Tensor) -> None:
        """The encoder is found by watching a picture pass through it, so this waits for the first one."""
        if self.blocks:
            return
        with learning():
            found = encoder_blocks(self.network, images[:1].clone(), self._stored_width())
            self.encoder = [module for module, _ in found]
            self.blocks = [AdaptiveBlock(channels).to(images.device) for _, channels in found]
            parameters = dict(nn.ModuleList(self.blocks).named_parameters("blocks"))
            self.register_parameters(parameters)
        self.load_state(self._early_state)

    def _stored_width(self) -> int | None:
        """Of the layer that f_w or the last stored block belongs to."""
        stored = {int(name.split(".")[1]): it for name, it in self._early_state.items() if name.startswith("blocks.")}
        return self.learned.a.shape[1] if self.learned else stored[max(stored)].shape[1] if stored else None

    def forward(self, images: Tensor) -> Tensor:
        self.build_blocks(images)
        with after(self.encoder, self.blocks):
            return super().forward(images)

    def update(self, images: Tensor) -> None:
        self.build_blocks(images)
        if not self.blocks:
            return
        self.pictures += len(images)
        if gradients := self.gradients(self.loss(images)):
            self.step(gradients)

    def loss(self, images: Tensor) -> Tensor:
        if self.settings.loss == "entropy":
            return entropy(self.classes.as_softmax(self.forward(images))).mean()
        with after(self.encoder, self.blocks):
            z = with_features(self.network, self.encoder[-1], images)[1]
        # Blocks that act on both sides can lower the loss by erasing the features.
        restyle, blocks = self.second_style(images), [] if self.settings.fixed_target else self.blocks
        with after([self.encoder[0], *self.encoder[: len(blocks)]], [restyle, *blocks]):
            z_restyled = with_features(self.network, self.encoder[-1], images)[1]
        return consistency_loss(z, z_restyled, self.learned)

    def second_style(self, images: Tensor) -> Callable[[Tensor], Tensor]:
        """BatchNorm remembers the source's style: given a picture's own statistics, its output is as in training."""
        if not self.knows_source_style:
            return partial(mix_style, generator=self.generator())
        styles: list[Tensor] = []
        set_blend(self.batch_norms, IMAGE)
        try:
            with after(self.encoder[:1], [styles.append]):
                self.network(images)
        finally:
            set_blend(self.batch_norms, SOURCE)
        return lambda features: restyled(features, like=styles.pop(0))

    @property
    def knows_source_style(self) -> bool:
        first_block = self.encoder[0].modules() if self.encoder else ()
        return self.settings.style == "source" and any(isinstance(layer, BlendedNorm) for layer in first_block)

    @torch.no_grad()
    def step(self, gradients: list[Tensor]) -> None:
        """SGD. By default a step has a fixed length, whatever the model's scale, and is pulled back to the identity."""
        length = nn.utils.get_total_norm(gradients) if self.settings.fixed_length else 1
        rate = self.settings.learning_rate if self.learned else self.settings.plain_learning_rate
        for (name, value), gradient in zip(self._trained.items(), gradients, strict=True):
            value.sub_(rate * gradient / length).lerp_(self._start[name], self.settings.pull)
        self.steps += 1

    def state(self) -> State:
        return super().state() if self.blocks else dict(self._early_state)

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        if any(name in self._trained and it.shape != self._trained[name].shape for name, it in state.items()):
            self.blocks = []  # This scanner's were built on another bottleneck.
        self._early_state = {} if self.blocks else dict(state)
        super().load_state({name: it for name, it in state.items() if self.blocks or name not in self._trained})

    def summary(self) -> tuple[bool, str]:
        if not self.steps:
            return False, "Not adapted: ITTA found no frontal chest to learn from, or no encoder to adapt."
        variant = "with the model's learned loss f_w" if self.learned else "in the variant without f_w"
        variant = "on entropy" if self.settings.loss == "entropy" else variant
        return True, f"{int(self.steps)} steps on ITTA's adaptive blocks, {variant}."
