"""Any network behind one interface: upright pictures in, upright logits out."""

from typing import Any

import torch
from torch import Tensor, nn

from medtta.errors import MedttaError
from medtta.imaging.turns import Turn
from medtta.models.outputs import (
    OutputClasses,
    are_class_numbers,
    are_probabilities,
    as_logits,
    likeliest_outputs,
    main_output,
    output_maps,
)


class Upright(nn.Module):
    """Shows the network each picture the way round that it was trained on, and turns its answer back.

    Args:
        network: a copy that is ours to change.
        example: an upright batch, on which the network's habits are found out.
        windows: the bundle's sliding-window inferer, if it has one.
        output: which of several outputs is the segmentation.
        class_count: how many classes the user has named, with the background.
    """

    def __init__(
        self,
        network: nn.Module,
        turn: Turn,
        example: Tensor,
        windows: Any = None,
        output: int | str | None = None,
        class_count: int = 0,
    ) -> None:
        super().__init__()
        self.network, self.turn, self.windows = network.eval(), turn, windows
        self.requires_grad_(False)
        self.output, self.class_count = None if output is None else str(output), class_count
        self.other_outputs: list[str] = []
        """Those that might as well have been the segmentation, where the user didn't choose."""
        self.gives_probabilities = self.gives_numbers = self._has_run = False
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
        output = self.windows(images, self._segmentation) if self.windows else self._segmentation(images)
        logits = self.turn.undo(main_output(output, images.shape[-2:])).contiguous()
        return as_logits(logits) if self.gives_probabilities else logits

    def _segmentation(self, images: Tensor) -> Tensor:
        maps = output_maps(self.network(images))
        if not self._has_run:
            self._choose(maps)
        output = main_output(maps, name=self.output)
        return self._one_hot(output) if self.gives_numbers else output

    def _choose(self, maps: dict[str, Tensor]) -> None:
        if self.output is None:
            self.output, *others = likeliest_outputs(maps, self.class_count)
            self.other_outputs = [it for it in others if maps[it].shape[2:] == maps[self.output].shape[2:]]
        elif self.output not in maps:
            given = f"its outputs are {', '.join(map(repr, maps))}" if len(maps) > 1 else "it has only one"
            raise MedttaError(f"model.output is {self.output!r}, which the network doesn't give: {given}")
        output = maps[self.output]
        is_telling = not output.is_floating_point() or bool(output.any())
        self.gives_numbers, self._has_run = is_telling and are_class_numbers(output.float()), True

    def _one_hot(self, numbers: Tensor) -> Tensor:
        if numbers.max() >= max(self.class_count, 2):
            raise ValueError(
                f"it gives class numbers, such as {numbers.max():g}; name each in model.classes, from the background on"
            )
        if self.class_count < 2:
            return numbers
        return (numbers == torch.arange(self.class_count, device=numbers.device)[:, None, None]).float()

    def _laid_out(self, layout: torch.memory_format) -> Upright:
        self.layout = layout
        for module in self.modules():
            if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
                module.to(memory_format=layout)
        return self
