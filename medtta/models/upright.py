"""Any network behind one interface: upright pictures in, upright logits out."""

from typing import Any

import torch
from torch import Tensor, nn

from medtta.imaging.turns import Turn
from medtta.models.outputs import OutputClasses, are_probabilities, as_logits, main_output


class Upright(nn.Module):
    """Shows the network each picture the way round that it was trained on, and turns its answer back.

    Args:
        network: a copy that is ours to change.
        example: an upright batch, on which the network's habits are found out.
        windows: the bundle's sliding-window inferer, if it has one.
    """

    def __init__(self, network: nn.Module, turn: Turn, example: Tensor, windows: Any = None) -> None:
        super().__init__()
        self.network, self.turn, self.windows = network.eval(), turn, windows
        self.requires_grad_(False)
        self.gives_probabilities = False
        self.classes: OutputClasses | None = None
        """Set by `load_model`, so that adapters and the plugin know what its bundle says of its channels."""
        with torch.no_grad():
            try:
                self.first_output = self._laid_out(torch.channels_last)(example)
            except RuntimeError:  # The faster layout breaks networks that `view` their features.
                self.first_output = self._laid_out(torch.contiguous_format)(example)
        self.gives_probabilities = are_probabilities(self.first_output)

    @property
    def first_logits(self) -> Tensor:
        return as_logits(self.first_output) if self.gives_probabilities else self.first_output

    def forward(self, images: Tensor) -> Tensor:
        images = self.turn.apply(images).contiguous(memory_format=self.layout)
        output = self.windows(images, self.network) if self.windows else self.network(images)
        logits = self.turn.undo(main_output(output, images.shape[-2:])).contiguous()
        return as_logits(logits) if self.gives_probabilities else logits

    def _laid_out(self, layout: torch.memory_format) -> Upright:
        self.layout = layout
        for module in self.modules():
            if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
                module.to(memory_format=layout)
        return self
