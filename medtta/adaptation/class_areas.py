"""How a model draws each class on a scanner's first chests, which tells what its name may not."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from medtta.models.channels import MOST_CLASSES
from medtta.models.outputs import OutputClasses

FEWEST = 6
STEADY = 0.5
"""Anatomy's area varies by less than this share of its mean from chest to chest. A finding's varies more, or is nil."""
SURE, VAGUE = 0.85, 0.5
"""The mean probability within a class. A scanner may make a model invent a finding on every film, but not surely.
Under the second, a steady area is only the haze that an absent class leaves."""
BEYOND = 0.25
"""The share of a class that must lie outside the frame for the input transform to be of no use to it."""
AS_IT_IS, LEVELLED, OUTSIDE = range(3)


class ClassAreas:
    """`track` makes a tensor part of the adapter's state."""

    def __init__(self, track: Callable[[str, Tensor], Tensor]) -> None:
        self.count = track("census.count", torch.zeros(()))
        self.sums = track("census.sums", torch.zeros(3, 3, MOST_CLASSES))
        """Of each structure's area, its square and its squared probabilities, in each of the three ways of looking."""

    def add(self, chances: Tensor, inside: Tensor, chest_area: Tensor) -> None:
        """(2, structures, H, W) probabilities of a picture as it is and levelled, and the mask of its frame."""
        chances = torch.cat([chances, chances[[AS_IT_IS]] * ~inside])
        areas, sure_areas = ((it.mean((2, 3)) / chest_area).cpu() for it in (chances, chances**2))
        self.count += 1
        self.sums[..., : chances.shape[1]] += torch.stack([areas, areas**2, sure_areas])

    def beyond_the_frame(self, classes: OutputClasses) -> list[str]:
        """Anatomy such as the stomach or an arm. A failing model strews only a little there."""
        areas = self.sums[0]
        found = zip(
            classes.structures, self._is_steady[AS_IT_IS] & (areas[OUTSIDE] > BEYOND * areas[AS_IT_IS]), strict=False
        )
        return [it.name for it, is_beyond in found if is_beyond and not it.is_known]

    def with_inferred_kinds(self, classes: OutputClasses) -> OutputClasses:
        """With each class of unknown kind as anatomy or as a finding. One that is steady but not sure stays unknown."""
        if self.count < FEWEST or all(it.kind != "unknown" for it in classes.structures):
            return classes
        sureness = (self._is_steady * self.sums[2] / self.sums[0].clamp_min(1e-9))[[AS_IT_IS, LEVELLED]].amax(0)
        beyond, structures = self.beyond_the_frame(classes), list(classes.structures)
        for place, it in enumerate(classes.structures):
            if it.kind == "unknown" and (sureness[place] > SURE or it.name in beyond):
                structures[place] = replace(it, kind="anatomy")
            elif it.kind == "unknown" and sureness[place] < VAGUE:
                structures[place] = replace(it, kind="finding")
        return replace(classes, structures=tuple(structures))

    @property
    def _is_steady(self) -> Tensor:
        mean, square, _ = self.sums / self.count.clamp_min(1)
        return (square - mean**2 < (STEADY * mean) ** 2) & (self.count >= FEWEST)
