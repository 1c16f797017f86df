"""The input transform in front of a frozen network: its numbers, their fitting, and how far to go by them."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from medtta.adaptation import input_loss
from medtta.adaptation.base import SAMPLE, Adapter
from medtta.adaptation.class_areas import FEWEST, ClassAreas
from medtta.adaptation.input_fit import BATCH, fit_numbers, passes_gradients
from medtta.adaptation.monitor import pace
from medtta.adaptation.picture import Picture
from medtta.anatomy.organs import empty_like
from medtta.devices import mixed_precision
from medtta.imaging.dice import dice
from medtta.imaging.input_transform import NUMBERS, Chest, back_on_picture, transformed
from medtta.models.channels import MOST_CLASSES
from medtta.models.outputs import OutputClasses

JITTER = (0.15, -0.1, 0.1, 0.2, -0.15, 0.15, -0.1, 0.0, 0.1, 0.0, -0.1, 0.0, 0.0, 0.0, 0.0)
"""The two views lie this far to either side of the fitted numbers: 5% in width, and as little in all else."""
FURTHER = (
    (0.4, 0.4),  # The frame's size
    (0.0, 0.0, 0.0, 0.6, 0.6, 0.6, 0.6),  # All detail
    (0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.6, 0.6, 0.3, -0.3, -0.6, -0.6),  # Lighter or darker
)
LOSS_SIDE = 128
COMPARED = 16
"""How many pictures show where to start, and how many show what the fit is worth."""
AT_HOME, AWAY = 1.2, 1.45
"""How many times as far from home the model must be without the transform: for it to have any say, and all of it."""
ALIKE = 0.75
"""In Dice. Anatomy that is this alike with the transform and without has hardly suffered, and the mean is best."""
NEAR_HOME = 0.15
"""A misfit. The stock models have 0.05 to 0.1 at home."""
FAR_WORSE = 3
"""From a start so many times as bad as no transform, the fit may not find its way back."""

Opinions = list[tuple[Tensor, Tensor]]  # For each picture: its logits as it is and transformed, and its anatomy


class InputStage:
    """Part of the state of `adapter`, whose network it runs."""

    def __init__(self, adapter: Adapter) -> None:
        self.adapter, self.class_areas, track = adapter, ClassAreas(adapter.track), adapter.track
        self.numbers = torch.zeros(NUMBERS)
        adapter.register_parameters({"input.numbers": self.numbers})
        self.progress = track("input.progress", torch.zeros(()))
        """Through the fitting, from 0 to 1."""
        self.pictures = track("input.pictures", torch.zeros((), dtype=torch.long))
        """Its own count, so that a state which lacked this stage gets the very fit that a new one would."""
        self.surveyed, self.compared = (track(f"input.{name}", torch.zeros(())) for name in ("surveyed", "compared"))
        self.start, self.misfits = (track(f"input.{name}", torch.zeros(2)) for name in ("start", "misfits"))
        """How far from home the model is on pictures as they are, and transformed: before fitting, and after."""
        self.doubts = track("input.doubts", torch.zeros(2, MOST_CLASSES))
        """Likewise, its doubt of each structure."""
        self.likeness = track("input.likeness", torch.zeros(MOST_CLASSES))
        """The Dice of each structure's two masks."""

    @property
    def classes(self) -> OutputClasses:
        """With findings told from anatomy, as far as this scanner's pictures show."""
        return self.class_areas.with_inferred_kinds(self.adapter.classes)

    @property
    def wants_survey(self) -> bool:
        return bool(self.surveyed < COMPARED)

    @property
    def normalises_each(self) -> bool:
        """Whether to frame and level each picture. Not for a model that likes that less, or far from home far less."""
        as_it_is, levelled = self.start
        return bool(levelled <= (FAR_WORSE if as_it_is > NEAR_HOME * self.surveyed else AT_HOME) * as_it_is)

    @property
    def can_measure_shift(self) -> bool:
        """A model of findings alone, without BatchNorm, shows none."""
        return bool(self.start.any())

    @property
    def share(self) -> float:
        """The say that the views have beside the source model. At home they have none."""
        ratio = float(self.misfits[0] / self.misfits[1].clamp_min(1e-6))
        return min(max((ratio - AT_HOME) / (AWAY - AT_HOME), 0), 1)

    @property
    def is_shifted(self) -> bool:
        """Also where the change of scanner shows only in the model's doubt of its finer anatomy."""
        doubts = zip(self.classes.structures, self.doubts.T, strict=False)
        return bool(self.share) or any(it.kind == "anatomy" and was > AT_HOME * now for it, (was, now) in doubts)

    @property
    def beyond_the_frame(self) -> list[str]:
        return self.class_areas.beyond_the_frame(self.adapter.classes) if self.normalises_each else []

    @torch.no_grad()
    def views(self, picture: Picture, sides: Sequence[int] = (1, -1)) -> Tensor:
        """The frozen network's logits of a picture under two transforms that differ slightly."""
        numbers = self.numbers + torch.tensor(sides)[:, None] * torch.tensor(JITTER)
        return self._seen_through(
            numbers, [picture] * len(sides), picture.image.shape[-2:], self.normalises_each, measures=False
        )[0]

    @torch.no_grad()
    def further_views(self, picture: Picture) -> Tensor:
        """Under transforms that differ widely: each in one of `FURTHER`'s ways, to either side."""
        steps = torch.tensor([[*it, *[0] * (NUMBERS - len(it))] for it in FURTHER])
        views = [self.numbers + sign * step for step in steps for sign in (1, -1)]
        size = picture.image.shape[-2:]
        return torch.cat(
            [self._seen_through(it, [picture], size, self.normalises_each, measures=False)[0] for it in views]
        )

    def mixed(self, source: Tensor, adapted: Tensor) -> Tensor:
        """By `share`. But anatomy that needs little help gets half of that, and what it would harm gets none."""
        if not (share := self.share):
            return source
        classes, beyond, both = self.classes, self.beyond_the_frame, torch.cat([source, adapted])

        def by(share: float) -> Tensor:
            return classes.weighted_mean(both, source.new_tensor([1 - share, share])[:, None, None, None])

        guarded = (
            ("anatomy", "unknown") if self.class_areas.count < FEWEST else ("anatomy",)
        )  # An absent class is doubted.
        logits = _with_full_findings(classes, by(share), share)
        for it, (before, after), likeness in zip(classes.structures, self.doubts.T, self.likeness, strict=False):
            if it.name in beyond or (it.kind in guarded and (before < after or likeness > ALIKE)):
                own_share = 0 if it.name in beyond or before < after else share / 2
                logits = classes.with_channels_of(logits, by(own_share), [it.channel])
        return logits

    @torch.no_grad()
    def survey(self, pictures: Sequence[Picture], convention: int) -> Opinions:
        """Before fitting: where to start, and how the model draws each class."""
        pictures, levelled, opinions = pictures[: COMPARED - int(self.surveyed)], self.normalises_each, Opinions()
        classes = self.adapter.classes
        for batch, both, inside, misfits in self._both_ways(pictures, torch.zeros(NUMBERS), True, convention):
            self.surveyed += len(batch)
            self.start += len(batch) * misfits
            for picture, logits, frame in zip(batch, both, inside, strict=True) if classes.overlying else ():
                chances = classes.probabilities(logits)[:, [it.channel for it in classes.structures]]
                self.class_areas.add(chances, frame, picture.chest[0, 2:4].prod())
            opinions += zip(both, (it.anatomy for it in batch), strict=True)
        if self.normalises_each != levelled:
            self.numbers.zero_()
        return opinions

    def fit(self, pictures: Sequence[Picture], steps: int, convention: int) -> None:
        """`steps` are for a whole sample."""
        adapter, classes, size = self.adapter, self.classes, pictures[0].image.shape[-2:]
        pictures, small = [it.resized(size) for it in pictures], tuple(min(side, LOSS_SIDE) for side in size)
        anatomy = torch.cat([F.interpolate(it.anatomy, small, mode="bilinear") for it in pictures])

        def loss(numbers: Tensor, batch: list[int]) -> Tensor:
            """On the picture, and not on its frame, where zooming in would lower it."""
            logits, _, distances = self._seen_through(
                numbers, [pictures[it] for it in batch], small, self.normalises_each
            )
            return input_loss.loss(classes, logits, anatomy[batch], convention, distances)

        steps, rate = math.ceil(steps * len(pictures) / SAMPLE) * self.can_measure_shift, 1 - float(self.progress)
        is_exact = passes_gradients(adapter.forward, pictures[0].image)
        generator = adapter.generator(self.pictures.add_(len(pictures)))
        fit_numbers(
            self.numbers,
            adapter.optimizer_state,
            loss,
            len(pictures),
            steps,
            rate,
            generator,
            is_exact,
            adapter.on_step,
        )
        adapter.steps += steps
        self.progress.add_(pace(len(pictures))).clamp_(max=1)

    @torch.no_grad()
    def compare(self, pictures: Sequence[Picture], convention: int) -> Opinions:
        """After fitting: how much the transform helps the model, and each of its classes."""
        classes, opinions = self.classes, Opinions()
        channels = [it.channel for it in classes.structures]
        for batch, both, _, misfits in self._both_ways(
            pictures[:COMPARED], self.numbers, self.normalises_each, convention
        ):
            self.compared += len(batch)
            weight = len(batch) / min(float(self.compared), SAMPLE)
            doubts = torch.stack([input_loss.doubts(classes.probabilities(it)[:, channels]) for it in both.unbind(1)])
            own, seen = (classes.probabilities(it)[:, channels] > 0.5 for it in both.unbind(1))
            self.likeness[: len(channels)].lerp_(dice(own, seen).mean(0).cpu(), weight)
            self.misfits.lerp_(misfits, weight)
            self.doubts[:, : len(channels)].lerp_(doubts.nan_to_num().cpu(), weight)
            opinions += zip(both, (it.anatomy for it in batch), strict=True)
        return opinions

    def start_again(self) -> None:
        """The class areas are kept: a class's kind doesn't change with the scanner."""
        for counted in (self.progress, self.surveyed, self.start, self.compared):
            counted.zero_()

    def _both_ways(
        self, pictures: Sequence[Picture], numbers: Tensor, normalises_each: bool, convention: int
    ) -> Iterator[tuple[list[Picture], Tensor, Tensor, Tensor]]:
        """Each batch, its (N, 2, C, H, W) logits as it is and transformed, its frames' masks, and the two misfits."""
        for first in range(0, len(pictures), BATCH):
            size = pictures[first].image.shape[-2:]
            batch = [it.resized(size) for it in pictures[first : first + BATCH]]
            anatomy = torch.cat([it.anatomy for it in batch])
            misfit = partial(input_loss.misfit, self.classes, anatomy=anatomy, convention=convention)
            with input_loss.distances_from_source(self.adapter.network) as before:
                source = self.adapter.forward(torch.cat([it.image for it in batch]))
            seen, inside, after = self._seen_through(numbers, batch, size, normalises_each)
            misfits = torch.stack([misfit(source, distances=before), misfit(seen, distances=after)])
            yield batch, torch.stack([source, seen], 1), inside, misfits.nan_to_num().cpu()

    def _seen_through(
        self,
        numbers: Tensor,
        pictures: Sequence[Picture],
        size: tuple[int, ...],
        normalises_each: bool,
        measures: bool = True,
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Logits on the pictures' grid of `size`, a mask of what each frame took in, and BatchNorm's distances."""
        images = torch.cat([it.image for it in pictures])
        chests = torch.cat([it.chest if normalises_each else images.new_tensor([Chest()]) for it in pictures])
        with mixed_precision(images.device, enabled=False):
            inputs, affines = transformed(
                images, chests, numbers.to(images.device).expand(len(images), -1), normalises_each
            )
        precision = mixed_precision(images.device, self.adapter.is_mixed(images))
        with precision, input_loss.distances_from_source(self.adapter.network, measures) as distances:
            logits = self.adapter.forward(inputs)
        with mixed_precision(images.device, enabled=False):
            logits, inside = back_on_picture(logits, affines, size)
        if not normalises_each:  # A frame just inside the picture must not cut off what reaches its edge.
            return logits, inside, distances
        return torch.where(inside, logits, empty_like(self.adapter.classes, logits)), inside, distances


def _with_full_findings(classes: OutputClasses, logits: Tensor, share: float) -> Tensor:
    """A finding that is plainly there is outlined at a probability of a third, and not a half.

    The best cut for Dice is half the Dice that can be reached (Lipton et al., 2014), and findings reach about 2/3.
    """
    channels = [it.channel for it in classes.structures if it.kind == "finding"]
    is_there = (classes.probabilities(logits)[:, channels] > 0.5).float().mean((2, 3), keepdim=True) > input_loss.FAINT
    logits[:, channels] += is_there * share * math.log(2)
    return logits
