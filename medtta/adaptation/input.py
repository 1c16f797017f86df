"""`input`: the picture is adapted to the network, whose weights never change. See docs/methods.md."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from medtta.adaptation.base import SAMPLE, Adapter, Anatomy, distinct, learning
from medtta.adaptation.input_stage import InputStage
from medtta.adaptation.monitor import Monitor
from medtta.adaptation.picture import Picture
from medtta.adaptation.trial import classes_by_trial
from medtta.adaptation.weighing import RIGHT, Weighing
from medtta.anatomy.reference import Reference, load_reference
from medtta.imaging.turns import Turn
from medtta.models.frozen import private_copy
from medtta.models.outputs import plain_tensor
from medtta.models.upright import Upright
from medtta.settings import InputSettings, ModelSettings
from medtta.settings.section import Section

CHECKED = 8
"""How many of a sample's pictures check a fit that is finished."""
NEARLY_RIGHT = 0.95


class InputAdapter(Adapter):
    """Fits 15 numbers that frame each picture around its chest, and give it the sharpness and tone of the model's home.

    Example:
        >>> adapter = InputAdapter(load_model("my_bundle").network)
        >>> adapter.fit(images)
        >>> logits = adapter.predict(images)
    """

    settings_type: ClassVar[type[Section]] = InputSettings
    uses_reference = True
    learns_mixed = True

    def __init__(
        self, network: nn.Module, *settings: Any, reference: Reference | None = None, mixed: bool = True, **options: Any
    ) -> None:
        self.reference = reference or load_reference()
        super().__init__(network, *settings, mixed=mixed, **options)

    def prepare(self) -> None:
        self.monitor, self.stage = Monitor(self.track), InputStage(self)

    @property
    def input_steps(self) -> int:
        return self.settings.steps

    @property
    def fits_input(self) -> bool:
        return True

    @property
    def wants_more(self) -> bool:
        """Always, since new pictures also show whether the scanner has changed."""
        return True

    @property
    def has_tuned_weights(self) -> bool:
        return False

    @property
    def lacks_fit(self) -> bool:
        return self.fits_input and not self.stage.progress

    @property
    def weighing(self) -> Weighing:
        return Weighing(self.stage.classes, self.monitor)

    @property
    def is_finished(self) -> bool:
        """From then on, new pictures only check the fit."""
        return bool(self.stage.progress >= 1)

    def learn(self, images: Tensor, anatomy: Anatomy = ()) -> None:
        self.fit(images, anatomy)

    def fit(self, sample: Iterable[Tensor], anatomy: Anatomy = ()) -> None:
        """A whole sample takes the whole schedule, and a smaller one goes on with its share."""
        with learning():
            pictures = self._pictures(sample, anatomy)
            if first := list(islice(pictures, CHECKED)):
                self._learn_classes(first[0])
                if not (self.is_finished and self.fit_holds(self._fitnesses(first))):
                    self._fit([*first, *pictures])

    def survey(self, sample: Iterable[Tensor], anatomy: Anatomy = ()) -> None:
        """All that it learns where it only gives a second opinion on another method's masks."""
        with learning():
            self.stage.survey([*self._pictures(sample, anatomy)], self.monitor.convention)

    @torch.no_grad()
    def predict(self, images: Tensor, anatomy: Anatomy = (), unadapted: Tensor | None = None) -> Tensor:
        images = plain_tensor(images)
        found = anatomy if len(anatomy) else map(self.examine, images)
        pictures = [Picture(image[None], it[None]) for image, it in zip(images, found, strict=True)]
        self._learn_classes(pictures[0])
        sources = super().predict(images, (), unadapted).split(1)
        return torch.cat([self.combined(picture, it) for picture, it in zip(pictures, sources, strict=True)])

    @torch.no_grad()
    def combined(self, picture: Picture, source: Tensor, views: Tensor | None = None) -> Tensor:
        """One picture's logits, from the source model's and from its `views`, where the caller has them."""
        candidates, others = self._frozen_opinions(picture, source, views)
        return self.weighing.combined(self._with_further_views(candidates, picture), others, picture.anatomy)

    @torch.no_grad()
    def frozen_logits(self, picture: Picture, source: Tensor, views: Tensor | None = None) -> Tensor:
        """As `combined`, but the frozen network's alone."""
        return self._frozen_opinions(picture, source, views)[1]

    @torch.no_grad()
    def fitness(
        self, picture: Picture, source: Tensor, views: Tensor | None = None, combined: Tensor | None = None
    ) -> Tensor:
        """How good a picture's mask looks, from the logits that the caller has. Mended lungs must not hide the rest."""
        if self.classes.others and self.fits_input:
            logits = self.frozen_logits(picture, source, views)
        else:
            logits = self.combined(picture, source, views) if combined is None else combined
        return self.weighing.fitness(logits, picture.anatomy).cpu()

    def fit_holds(self, fitnesses: Iterable[Tensor]) -> bool:
        """Check a finished fit on new pictures. Once it has failed, it stays so until it is fitted again."""
        if not self.monitor.has_drifted:
            self.monitor.check(torch.stack(list(fitnesses)))
        return not self.monitor.has_drifted

    def examine(self, image: Tensor) -> Tensor:
        logits = self.reference.examine(image[:1].cpu()).logits
        return F.interpolate(logits[None], image.shape[-2:], mode="bilinear")[0].to(image.device)

    def summary(self) -> tuple[bool, str]:
        if not self.pictures:
            return False, "Not adapted: no frontal chest to learn from."
        if not self.stage.can_measure_shift:
            return (
                False,
                "Not adapted: a model that marks only findings can be adapted only if it has BatchNorm layers.",
            )
        if not (self.stage.is_shifted or (self._weighs_lungs and self.monitor.source < RIGHT)):
            return (
                False,
                f"Kept the pictures as they are: they already suit the model (checked on {self._count}).",
            )
        return (
            True,
            f"Learned a crop, sharpness and tone that suit the model, from {self._count}.{self._progress_note}",
        )

    @property
    def _weighs_lungs(self) -> bool:
        """The reference vouches for the lungs picture by picture, so on those the views have a say even at home."""
        return bool(self.stage.progress) and self.monitor.finds_lungs

    @property
    def _count(self) -> str:
        return f"{int(self.pictures)} radiograph{'s' * (self.pictures != 1)}"

    @property
    def _progress_note(self) -> str:
        again = " The scanner's pictures changed, so medtta adapted again." * bool(self.monitor.refits)
        return again + " It goes on learning from new ones." * (not self.is_finished)

    def _pictures(self, sample: Iterable[Tensor], anatomy: Anatomy) -> Iterator[Picture]:
        sample = list(map(plain_tensor, sample))
        for place in [place for place in distinct(sample) if sample[place].isfinite().all()][:SAMPLE]:
            found = anatomy[place] if len(anatomy) else self.examine(sample[place])
            yield Picture(sample[place].detach().clone()[None], found.clone()[None])

    def _learn_classes(self, picture: Picture) -> None:
        if not self.knows_classes:
            network = Upright(private_copy(self.network), Turn(), picture.image)
            self.classes = classes_by_trial(network, ModelSettings(), picture.image, picture.anatomy)
            self.knows_classes = True

    def _fit(self, pictures: list[Picture]) -> None:
        if self.is_finished:
            self._start_again()
        self.pictures += len(pictures)
        if self._fit_further(pictures):
            self.monitor.note_fitted(torch.stack(list(self._fitnesses(pictures[:CHECKED]))))

    def _start_again(self) -> None:
        self.monitor.start_again()
        self.stage.start_again()

    def _fit_further(self, pictures: list[Picture]) -> bool:
        """Returns whether anything was fitted."""
        self._fit_input(pictures)
        return True

    @torch.no_grad()
    def _fitnesses(self, pictures: Sequence[Picture]) -> Iterator[Tensor]:
        for picture in pictures:
            yield self.fitness(picture, self.forward(picture.image))

    def _frozen_opinions(self, picture: Picture, source: Tensor, views: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The candidates for the classes that the reference knows, and the logits to take for all the others."""
        if not (self.stage.share or (self._weighs_lungs and not self.weighing.is_right(source, picture.anatomy))):
            return source, source
        views = self.stage.views(picture) if views is None else views
        adapted = self.classes.weighted_mean(views, 1 / len(views))
        return torch.cat([source, adapted]), self.stage.mixed(source, adapted)

    def _with_further_views(self, candidates: Tensor, picture: Picture) -> Tensor:
        """For lungs that still fall short. No numbers suit every chest, and the reference can tell which do."""
        if not self._weighs_lungs or self.weighing.lung_agreements(candidates, picture.anatomy).max() >= NEARLY_RIGHT:
            return candidates
        return torch.cat([candidates, self.stage.further_views(picture)])

    def _fit_input(self, pictures: list[Picture]) -> float:
        """Returns how well the lungs then agree with the reference's."""
        if self.stage.wants_survey:  # It also shows how the model draws its lungs, which the loss must know.
            self.weighing.observe(self.stage.survey(pictures, self.monitor.convention))
        self.stage.fit(pictures, self.input_steps, self.monitor.convention)
        return self.weighing.observe(self.stage.compare(pictures, self.monitor.convention))
