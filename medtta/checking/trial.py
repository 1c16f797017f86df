"""A network's answers for some films, and what they show of its settings and its classes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from medtta.adaptation.input_loss import DISTANCE, distances_from_source, doubt
from medtta.anatomy.reference import HEART, VISIBLE, WHOLE
from medtta.checking.films import GRID, Film
from medtta.imaging.dice import dice
from medtta.imaging.geometry import onto_picture
from medtta.models.channels import INSIDE
from medtta.models.outputs import OutputClasses
from medtta.models.preprocessing import Preprocessing

Organ = Literal["background", "lung", "right lung", "left lung", "heart"]

ALIKE = 0.6
"""In Dice: a channel that is this like an organ marks it."""


@dataclass(frozen=True)
class Trial:
    logits: Tensor
    """(N, C, H, W), on `GRID`."""
    organs: Tensor
    distance: float
    """Of the features from the statistics that BatchNorm was trained with; 0 without any."""
    sigmoid: bool

    @classmethod
    @torch.no_grad()
    def of(
        cls,
        network: nn.Module,
        steps: Preprocessing,
        films: Sequence[Film],
        sigmoid: bool | None = None,
        run: Callable[[nn.Module, Tensor], Tensor] = nn.Module.__call__,
    ) -> Trial:
        """`network` is upright. Without `sigmoid`, a softmax is told by its claiming what lies outside the chest."""
        inputs, placements = zip(*(steps(it.pixels, it.spacing) for it in films), strict=True)
        with distances_from_source(network) as distances:
            outputs = [run(network, it[None].nan_to_num()) for it in inputs]
        small = [F.interpolate(it.nan_to_num(), GRID, mode="bilinear") for it in outputs]
        if sigmoid is None:
            edges = torch.cat(small)[:, :, [2, -3]]
            sigmoid = small[0].shape[1] == 1 or bool(edges.amax(1).median() < 0)
        logits = torch.cat([onto_picture(it, placement, GRID) for it, placement in zip(small, placements, strict=True)])
        distance = float(sum(distances) / max(len(distances), 1))
        return cls(logits, torch.stack([it.organs for it in films]), distance, sigmoid or logits.shape[1] == 1)

    @cached_property
    def chances(self) -> Tensor:
        return OutputClasses(self.sigmoid).probabilities(self.logits)

    @cached_property
    def masks(self) -> Tensor:
        return self.chances > 0.5

    @cached_property
    def likeness(self) -> dict[Organ, Tensor]:
        """Of each channel to each organ, in Dice."""
        lungs, columns = self.organs[:, [VISIBLE, WHOLE]], torch.arange(GRID[1])
        middles = (lungs[:, 1].sum(1) * columns).sum(1) / lungs[:, 1].sum((1, 2)).clamp_min(1)
        on_right = (columns < middles[:, None])[:, None, None]
        wanted: dict[Organ, Tensor] = {"background": ~self.organs.any(1, keepdim=True), "lung": lungs}
        wanted |= {"right lung": lungs & on_right, "left lung": lungs & ~on_right, "heart": self.organs[:, [HEART]]}
        return {name: torch.stack([_dice(it, ways) for it in self.masks.unbind(1)]) for name, ways in wanted.items()}

    @cached_property
    def marked(self) -> list[Organ | None]:
        """What each channel marks, as far as the reference can tell."""
        best = [
            max(self.likeness, key=lambda it: float(self.likeness[it][channel]))
            for channel in range(self.logits.shape[1])
        ]
        leads = [
            self.likeness[it][channel] >= self.likeness[it].max().clamp_min(ALIKE) for channel, it in enumerate(best)
        ]
        return [it if is_its else None for it, is_its in zip(best, leads, strict=True)]

    @cached_property
    def foreground(self) -> list[int]:
        background = int(self.likeness["background"].argmax())
        has_one = not self.sigmoid or ("background" in self.marked and self.logits.shape[1] > 1)
        return [it for it in range(self.logits.shape[1]) if not (has_one and it == background)]

    @cached_property
    def lung_dice(self) -> float:
        """Of all that lies in the lungs together, since an opacity or a clavicle may hide them."""
        lungs = self.organs[:, WHOLE]
        inside = [it for it in self.foreground if (self.masks[:, it] & lungs).sum() > INSIDE * self.masks[:, it].sum()]
        inside = [it for it in inside if self.marked[it] != "heart"]
        return float(_dice(self.masks[:, inside].any(1), self.organs[:, [VISIBLE, WHOLE]]))

    @property
    def doubt(self) -> float:
        return float(doubt(self.chances[:, self.foreground]))

    def misfit(self, has_lungs: bool) -> float:
        """How far the model is from home."""
        return (1 - self.lung_dice) * has_lungs + DISTANCE * self.distance + self.doubt


def _dice(masks: Tensor, conventions: Tensor) -> Tensor:
    """The mean over (N, H, W) masks, by the best of (N, K, H, W) ways to draw them."""
    return torch.stack([dice(masks, it).mean() * masks.any() for it in conventions.unbind(1)]).max()
