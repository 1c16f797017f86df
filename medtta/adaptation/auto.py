"""The default method: the user's network, fine-tuned on the reference's pseudo-labels. See docs/methods.md."""

import copy
import math
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from medtta.adaptation.base import SAMPLE, Adapter, Anatomy, distinct, learning
from medtta.adaptation.fine_tuning import fine_tune
from medtta.adaptation.monitor import LUNG_LIKE, Monitor
from medtta.adaptation.norms import IMAGE, make_adaptable, set_blend
from medtta.adaptation.pseudo_labels import behind_heart_evidence, pseudo_labels
from medtta.anatomy.post_processing import post_process
from medtta.anatomy.reference import VISIBLE, WHOLE, Reference, frame_of, load_reference
from medtta.imaging.dice import dice
from medtta.imaging.framing import Frame
from medtta.imaging.geometry import OUTSIDE_LOGIT
from medtta.imaging.phantoms import chest
from medtta.imaging.ranges import unit_range, with_usual_tone
from medtta.models.outputs import main_output, plain
from medtta.settings import AutoSettings

RIGHT = 0.962
"""A model whose masks agree this well with the reference's, in Dice, is as right as the reference can tell."""
TEMPERATURE = 0.01
"""A prediction that agrees this much less with the reference weighs e times less."""
POOR = 0.88
"""Under this agreement, a picture is tried again under an ordinary tone curve."""
CLOSER = 0.92
"""The size of a second frame, over the first's."""
CHECKED = 8
"""How many of a sample's pictures check a fit that is finished."""
PHANTOMS = 4

Picture = tuple[Tensor, Tensor]  # A network's input and the reference's logits, each a batch of one


class AutoAdapter(Adapter):
    """The *student* is a copy of the network that sees each picture framed around its lungs, and normalises it by its
    own statistics. A mask is the student's and the source model's, weighted by how well each agrees with the reference.
    """

    settings_type = AutoSettings
    uses_reference = True
    learns_mixed = True

    def __init__(
        self, network: nn.Module, *settings: Any, reference: Reference | None = None, mixed: bool = True, **options: Any
    ) -> None:
        self.reference = reference or load_reference()
        self.is_reference = self.reference.is_network(network)
        super().__init__(network, *settings, mixed=mixed, **options)

    def prepare(self) -> None:
        self.student = nn.Identity() if self.is_reference else copy.deepcopy(self.network)
        set_blend(make_adaptable(self.student), IMAGE)
        weights = {name: it for name, it in self.student.named_parameters("student") if ".learned_loss." not in name}
        self.register_parameters(weights)
        self.progress = self.track("progress", torch.zeros(()))
        """Through the fine-tuning schedule, from 0 to 1."""
        self.monitor = Monitor(self.track)

    @property
    def wants_more(self) -> bool:
        """Always, since new pictures also show whether the scanner has changed."""
        return True

    def learn(self, images: Tensor, anatomy: Anatomy = ()) -> None:
        self.fit(images, anatomy)

    def fit(self, sample: Iterable[Tensor], anatomy: Anatomy = ()) -> None:
        """A whole sample takes the whole schedule, and a smaller one goes on with its share."""
        sample = list(map(plain, sample))
        chosen = [place for place in distinct(sample) if sample[place].isfinite().all()][:SAMPLE]
        if self.is_reference or not chosen:
            self.pictures += len(chosen)
            return
        with learning():
            found = [anatomy[place] if len(anatomy) else self.examine(sample[place]) for place in chosen]
            pictures = [(sample[place].detach()[None], it[None]) for place, it in zip(chosen, found, strict=True)]
            if self.progress >= 1:
                self.monitor.check(self._agreements(pictures[:CHECKED]))
                if not self.monitor.has_drifted:
                    return
                self.monitor.start_again()
                self.progress.zero_()
            self._fit(pictures)

    def _fit(self, pictures: list[Picture]) -> None:
        self.pictures += len(pictures)
        own_logits = deque(self._observe(pictures))
        if not (self.monitor.finds_lungs and self.monitor.source < RIGHT and self._trained and self.settings.steps):
            return
        size, examples = pictures[0][0].shape[-2:], []
        for image, anatomy in pictures:  # Each takes its logits' place in memory.
            labels = pseudo_labels(own_logits.popleft(), self._lungs(anatomy), self.classes)
            frame = frame_of(anatomy)
            examples.append((frame.cut(image, size), frame.cut(labels, size)))

        steps = math.ceil(self.settings.steps * len(pictures) / SAMPLE)
        rate = 1 - float(self.progress)  # Later samples must not undo the earlier ones.
        mixed = self.is_mixed(pictures[0][0])
        fine_tune(self.student, self.optimizer_state, examples, self.classes, steps, rate, self.generator(), mixed)
        self.steps += steps
        self.progress.add_(_pace(len(pictures))).clamp_(max=1)
        self.monitor.note_fitted(self._agreements(pictures[:CHECKED]))
        if self.progress >= 1:
            self.optimizer_state.clear()

    @torch.no_grad()
    def _observe(self, pictures: list[Picture]) -> list[Tensor]:
        """Tell the monitor how the model does. Returns its logits of each picture."""
        source_agreements, best_agreements, own_logits, is_first = [], [], [], not self.monitor.count
        for image, anatomy in pictures:
            candidates = self._candidates(image, anatomy)
            self.monitor.behind_heart += behind_heart_evidence(self.classes.lung_logit(candidates) > 0, anatomy).cpu()
            agreements = self._agreement(candidates, anatomy)
            source_agreements.append(float(agreements[0]))
            best_agreements.append(float(agreements.max()))
            own_logits.append(self._combined(candidates, agreements))
        self.monitor.observe(torch.tensor(source_agreements), torch.tensor(best_agreements))
        # A model that the scanner defeats outright may still be one of lungs. Other classes could not be taught.
        has_one_class = self.classes.as_softmax(own_logits[0]).shape[:2] == (1, 2)
        if is_first and has_one_class and not self.monitor.finds_lungs:
            self.monitor.look_for_lungs(self._agreements_on_phantoms(like=pictures[0][0]))
        return own_logits

    def _agreements_on_phantoms(self, like: Tensor) -> Tensor:
        agreements = []
        for seed in range(PHANTOMS):
            drawn, lungs = (like.new_tensor(it) for it in chest(seed, (like.shape[2], like.shape[3])))
            image = torch.lerp(like.amin((2, 3), keepdim=True), like.amax((2, 3), keepdim=True), unit_range(drawn))
            anatomy = (lungs - 0.5).expand(1, 2, -1, -1)
            agreements.append(self._agreement(self._candidates(image, anatomy), anatomy).max())
        return torch.stack(agreements).cpu()

    @torch.no_grad()
    def predict(self, images: Tensor, anatomy: Anatomy = (), unadapted: Tensor | None = None) -> Tensor:
        images = plain(images)
        found = [it[None] for it in (anatomy if len(anatomy) else map(self.examine, images))]
        pictures = zip(images.split(1), found, super().predict(images, (), unadapted).split(1), strict=True)
        return torch.cat([self._predict_one(*picture) for picture in pictures])

    def pseudo_labels(self, image: Tensor, anatomy: Anatomy = ()) -> Tensor:
        if not self.monitor.finds_lungs or self.monitor.source >= RIGHT:
            return super().pseudo_labels(image, anatomy)
        return pseudo_labels(self.predict(image, anatomy), self._lungs(anatomy[0][None]), self.classes)

    def _predict_one(self, image: Tensor, anatomy: Tensor, logits: Tensor) -> Tensor:
        if self.is_reference:  # Its two views are this model's own test-time augmentation.
            return self.classes.with_lung_logit(logits, post_process(anatomy[0, [VISIBLE]])[None])
        if not self.monitor.finds_lungs:
            return logits
        if self.monitor.source >= RIGHT and self._agreement(logits, anatomy) >= RIGHT:
            return self.classes.with_lung_logit(logits, post_process(self.classes.lung_logit(logits)[0])[None])
        candidates = self._candidates(image, anatomy, logits)
        return self._combined(candidates, self._agreement(candidates, anatomy))

    def _combined(self, candidates: Tensor, agreements: Tensor) -> Tensor:
        """The reference vouches only for lungs. On other classes, all candidates that work at all have an equal say."""
        of_lungs, of_others = ((it / TEMPERATURE).softmax(0) for it in (agreements, agreements.clamp(max=LUNG_LIKE)))
        lungs = (of_lungs[:, None, None, None] * self.classes.lung_logit(candidates).sigmoid()).sum(0).logit(1e-7)
        others = self.classes.weighted_mean(candidates, of_others[:, None, None, None])
        return self.classes.with_lung_logit(others, post_process(lungs)[None])

    def _candidates(self, image: Tensor, anatomy: Tensor, source: Tensor | None = None) -> Tensor:
        """The source model's logits and the student's, of one picture.

        Where both fall short, a fitted student gets a closer look. Any other model may manage with another tone curve.
        """
        source, frame = self.forward(image) if source is None else source, frame_of(anatomy)
        no_lung = self.classes.with_lung_logit(source, torch.full_like(source[:, :1], OUTSIDE_LOGIT))

        def students(picture: Tensor, frame: Frame) -> Tensor:
            return frame.paste(main_output(self.student(frame.cut(picture)), image.shape[-2:]), outside=no_lung)

        candidates = torch.cat([source, students(image, frame)])
        best = self._agreement(candidates, anatomy).max()
        if self.progress >= 1 and self.steps:
            return candidates if best >= RIGHT else torch.cat([candidates, students(image, frame.scaled(CLOSER))])
        if best >= POOR:
            return candidates
        toned = with_usual_tone(image)
        return torch.cat([candidates, self.forward(toned), students(toned, frame)])

    def _lungs(self, anatomy: Tensor) -> Tensor:
        """The reference's lung logit, in the model's convention."""
        return anatomy[:, [WHOLE if self.monitor.includes_behind_heart else VISIBLE]]

    def _agreement(self, logits: Tensor, anatomy: Tensor) -> Tensor:
        """The Dice of each of several predictions of one picture with the reference's lungs."""
        return dice(self.classes.lung_logit(logits) > 0, self._lungs(anatomy) > 0)[:, 0]

    def _agreements(self, pictures: Sequence[Picture]) -> Tensor:
        """Of the masks that `predict` now gives."""
        return torch.cat([self._agreement(self.predict(image, anatomy), anatomy) for image, anatomy in pictures]).cpu()

    def examine(self, image: Tensor) -> Tensor:
        logits = self.reference.examine(image[:1].cpu()).logits
        return F.interpolate(logits[None], image.shape[-2:], mode="bilinear")[0].to(image.device)

    def summary(self) -> tuple[bool, str]:
        count, monitor = f"{int(self.pictures)} radiograph{'s' * (self.pictures != 1)}", self.monitor
        if not self.pictures:
            return False, "Not adapted: no frontal chest to learn from."
        if self.is_reference:
            return True, "Framed each radiograph around its lungs, and averaged two views. The weights are kept."
        if not monitor.finds_lungs:
            return False, f"Not adapted: the model found nothing like two lungs in {count}. Its masks are unchanged."
        if monitor.source >= RIGHT:
            return False, f"Kept the model: its masks are already right on this scanner (checked on {count})."
        if not self.steps:
            return True, "Framed each radiograph around its lungs, without fine-tuning."
        convention = ", keeping the area behind the heart" * monitor.includes_behind_heart
        further = " It goes on learning from new ones." * bool(self.progress < 1)
        again = " The scanner's pictures changed, so it was fitted again." * bool(monitor.refits)
        return True, f"Fine-tuned the model on {count} of this scanner{convention}.{again}{further}"


def _pace(count: int) -> float:
    """The share of the schedule that a sample takes. No picture is kept, so small samples need more of them in all."""
    return count / SAMPLE * max(count / SAMPLE, 1 / 3)
