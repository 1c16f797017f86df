"""The default method: `input`, and a copy of the network that learns the reference's lungs. See docs/methods.md."""

import math
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from medtta.adaptation.base import CHANGE, SAMPLE, Anatomy
from medtta.adaptation.fine_tuning import fine_tune
from medtta.adaptation.input import InputAdapter
from medtta.adaptation.monitor import pace
from medtta.adaptation.norms import IMAGE, make_adaptable, set_blend
from medtta.adaptation.picture import Picture
from medtta.adaptation.pseudo_labels import pseudo_labels
from medtta.adaptation.trial import drawn_like
from medtta.adaptation.weighing import RIGHT
from medtta.anatomy.reference import frame_of
from medtta.imaging.framing import Frame
from medtta.imaging.geometry import OUTSIDE_LOGIT
from medtta.imaging.ranges import with_usual_tone
from medtta.models.frozen import copy_to_train
from medtta.models.outputs import main_output
from medtta.settings import AutoSettings

POOR = 0.88
"""Under this agreement, a picture is tried again under an ordinary tone curve."""
CLOSER = 0.92
"""The size of a second frame, over the first's."""
CLEARLY_RIGHT = RIGHT + 0.005
"""A model that is brought for other classes is spared the student if its lungs agree this well on fitted pictures."""
HEART_SAY = 0.6
"""Away from the model's home, the reference has this much say on the heart. At home it has none."""
PHANTOMS = 4
MOST_TUNED = 10**6
"""A layer with more weights stays as it is. Such layers lie deep in a large network, and take most of each step."""
LARGE = 448
"""From this side on, a student may work at half the size. Its pseudo-labels have no finer detail than that shows."""


class AutoAdapter(InputAdapter):
    """The *student* is a copy of the network that sees each picture framed around its lungs, and normalises it by its
    own statistics. It has a say only on the lungs. All other classes come from the frozen network.
    """

    settings_type = AutoSettings

    def prepare(self) -> None:
        super().prepare()
        self.student = copy_to_train(self.network)
        set_blend(make_adaptable(self.student), IMAGE)
        weights = {key: it for key, it in self.student.named_parameters("student") if ".learned_loss." not in key}
        self.weights = {key: it for key, it in weights.items() if it.numel() <= MOST_TUNED}
        self._untuned = {key: it for key, it in weights.items() if key not in self.weights}
        self.register_parameters(self.weights)
        self.progress = self.track("progress", torch.zeros(()))
        """Through the fine-tuning schedule, from 0 to 1."""
        self.is_halved = self.track("is_halved", torch.tensor(False))

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        """Earlier releases tuned the largest layers too. To track those always would slow every save and load."""
        with torch.inference_mode(False):
            for name in self._untuned.keys() & {it.removeprefix(CHANGE) for it in state}:
                self.weights[name] = self._untuned.pop(name)
                self.track(name, self.weights[name])
        super().load_state(state)

    @property
    def input_steps(self) -> int:
        return self.settings.input_steps

    @property
    def fits_input(self) -> bool:
        """For lungs alone, a student does better."""
        return bool(self.classes.others or not self.weights)

    @property
    def has_tuned_weights(self) -> bool:
        return bool(self.progress)

    @property
    def lacks_fit(self) -> bool:
        return super().lacks_fit or not self.monitor.count

    @property
    def is_finished(self) -> bool:
        if not self.fits_input:
            return bool(self.progress >= 1)
        return super().is_finished and not 0 < self.progress < 1

    def _start_again(self) -> None:
        super()._start_again()
        self.progress.zero_()

    def _fit_further(self, pictures: list[Picture]) -> bool:
        is_first = not self.monitor.count
        if self.fits_input:
            agreement = self._fit_input(pictures) if self.stage.progress < 1 else 0
            needs_no_student = not self.classes.has_lungs or (self.classes.overlying and agreement >= CLEARLY_RIGHT)
            if needs_no_student or self.progress >= 1 or not (self.weights and self.settings.steps):
                return True
        own_logits = deque(self._observed(pictures))
        # A model that the scanner defeats outright may still be one of lungs. Other classes could not be taught.
        if is_first and not self.monitor.finds_lungs and self.classes.as_softmax(own_logits[0]).shape[:2] == (1, 2):
            self.monitor.look_for_lungs(self._agreements_on_phantoms(like=pictures[0].image))
        if not (self.settings.steps and self._teaches_lungs):
            return self.fits_input
        self._fit_student(pictures, own_logits)
        return True

    @property
    def _teaches_lungs(self) -> bool:
        return self.monitor.finds_lungs and bool(self.monitor.source < RIGHT)

    def _fit_student(self, pictures: list[Picture], own_logits: deque[Tensor]) -> None:
        size, examples = pictures[0].image.shape[-2:], []
        if not self.progress and len(pictures) >= SAMPLE // 2:  # With fewer steps, it wouldn't learn the new scale.
            self.is_halved.fill_(min(size) >= LARGE and self._student_takes(F.avg_pool2d(pictures[0].image, 2)))
        for picture in pictures:  # Each takes its logits' place in memory.
            labels, frame = self._labels(own_logits.popleft(), picture.anatomy), frame_of(picture.anatomy)
            examples.append(
                (self._for_student(frame.cut(picture.image, size)), self._for_student(frame.cut(labels, size)))
            )

        steps = math.ceil(self.settings.steps * len(pictures) / SAMPLE)
        rate = 1 - float(self.progress)  # Later samples must not undo the earlier ones.
        mixed = self.is_mixed(pictures[0].image)
        lungs_alone = replace(self.classes, structures=())  # It has no say on the rest.
        fine_tune(
            self.student,
            examples,
            lungs_alone,
            steps,
            rate,
            self.generator(),
            mixed,
            taken=int(self.steps),
            progress=self.on_step,
        )
        self.steps += steps
        self.progress.add_(pace(len(pictures))).clamp_(max=1)
        self.round_changes(self.weights)

    @torch.no_grad()
    def _student_takes(self, images: Tensor) -> bool:
        """A transformer may take only its own size, and sliding windows would pad a smaller picture."""
        if getattr(self.student, "windows", None):
            return False
        try:
            self.student(images)
        except RuntimeError, ValueError, AssertionError:
            return False
        return True

    def _for_student(self, images: Tensor) -> Tensor:
        return F.avg_pool2d(images, 2) if self.is_halved else images

    @torch.no_grad()
    def _observed(self, pictures: list[Picture]) -> list[Tensor]:
        """Tell the monitor how the model does. Returns its logits of each picture."""
        own_logits = []

        def opinions() -> Iterator[tuple[Tensor, Tensor]]:
            for picture in pictures:
                source = self.forward(picture.image)
                frozen, others = self._frozen_opinions(
                    picture, source, self.stage.views(picture, [0]) if self.fits_input else None
                )
                yield (candidates := self._with_students(frozen, picture)), picture.anatomy
                own_logits.append(self.weighing.combined(candidates, others, picture.anatomy))

        self.weighing.observe(opinions())
        return own_logits

    @torch.no_grad()
    def _agreements_on_phantoms(self, like: Tensor) -> Tensor:
        agreements = []
        for seed in range(PHANTOMS):
            image, lungs = drawn_like(like, seed)
            anatomy = (lungs.float() - 0.5).expand(1, 2, -1, -1)
            candidates = self._with_students(self.forward(image), Picture(image, anatomy))
            agreements.append(self.weighing.lung_agreements(candidates, anatomy).max())
        return torch.stack(agreements).cpu()

    def pseudo_labels(self, image: Tensor, anatomy: Anatomy = ()) -> Tensor:
        return self._labels(self.predict(image, anatomy), anatomy[0][None])

    def _labels(self, own_logits: Tensor, anatomy: Tensor) -> Tensor:
        if not self._teaches_lungs:
            return self.classes.probabilities(own_logits)
        return pseudo_labels(own_logits, anatomy[:, [self.monitor.convention]], self.classes)

    @torch.no_grad()
    def combined(self, picture: Picture, source: Tensor, views: Tensor | None = None) -> Tensor:
        candidates, others = self._frozen_opinions(picture, source, views)
        candidates = candidates if self.weights else self._with_further_views(candidates, picture)
        if self.monitor.finds_lungs and not self.weighing.is_right(source, picture.anatomy):
            is_spared = self.classes.overlying and not self.progress
            if not is_spared or self.weighing.lung_agreements(candidates, picture.anatomy).max() < POOR:
                candidates = self._with_students(candidates, picture)
        return self.weighing.combined(candidates, others, picture.anatomy, HEART_SAY * self.stage.is_shifted)

    def _with_students(self, frozen: Tensor, picture: Picture) -> Tensor:
        """The frozen network's logits of one picture, followed by the student's.

        Where all fall short, a fitted student gets a closer look. Any other model may manage with another tone curve.
        """
        image, source, frame = picture.image, frozen[:1], frame_of(picture.anatomy)
        outside = self.classes.with_mask_logit(source, torch.full_like(source[:, :1], OUTSIDE_LOGIT))

        def students(shown: Tensor, frame: Frame) -> Tensor:
            logits = self.student(self._for_student(frame.cut(shown)))
            return frame.paste(main_output(logits, image.shape[-2:]), outside=outside)

        candidates = torch.cat([frozen, students(image, frame)])
        best = self.weighing.lung_agreements(candidates, picture.anatomy).max()
        if self.progress >= 1:
            return candidates if best >= RIGHT else torch.cat([candidates, students(image, frame.scaled(CLOSER))])
        if best >= POOR:
            return candidates
        toned = with_usual_tone(image)
        return torch.cat([candidates, self.forward(toned), students(toned, frame)])

    def summary(self) -> tuple[bool, str]:
        count, monitor = self._count, self.monitor
        if self.progress:
            convention = ", keeping the area behind the heart" * monitor.includes_behind_heart
            others = " Its other classes come from the unchanged model" * bool(self.classes.overlying)
            others += (", on pictures adjusted to suit it." if self.stage.share else ".") * bool(others)
            return True, f"Fine-tuned the model on {count} of this scanner{convention}.{others}{self._progress_note}"
        if self.stage.is_shifted or not self.pictures or not self.classes.has_lungs:
            return super().summary()
        if not monitor.finds_lungs:
            return False, (
                f"Not adapted: the model found nothing like two lungs in {count}. Its masks are unchanged. "
                "If it segments something else, name that in model.classes."
            )
        if monitor.source >= RIGHT:
            return False, f"Kept the model: its masks are already right on this scanner (checked on {count})."
        if self.fits_input:
            return super().summary()
        return True, "Cropped each radiograph around its lungs, without fine-tuning."
