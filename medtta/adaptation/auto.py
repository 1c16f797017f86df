"""The default method. docs/methods.md gives the reasoning and the figures behind each step."""

import copy
from collections.abc import Iterable, Mapping
from enum import IntEnum

import torch
from torch import Tensor, nn

from medtta.adaptation.base import SAMPLE, Adapter, distinct, learning
from medtta.adaptation.norms import IMAGE, SCANNER, SOURCE, Blend, BlendedNorm, make_adaptable, set_blend
from medtta.adaptation.self_training import robustness, self_train
from medtta.anatomy.post_processing import are_pairs, pair_factor, plausibility, post_process
from medtta.devices import mixed_precision
from medtta.imaging.dice import dice
from medtta.imaging.field_of_view import FieldOfView
from medtta.imaging.prior import outside_body
from medtta.imaging.test_time_augmentation import MIRRORED, SHIFTED, WHOLE, Framing
from medtta.models.outputs import main_output, plain
from medtta.settings import AutoSettings

BLENDS = (SOURCE, SCANNER, Blend(scanner=0.35, image=0.35), IMAGE)  # Saved states hold an index: only append.
AT_HOME = 0.98
"""Two views of a picture agree this well, in Dice, where a model is at home."""
ROBUST = 0.86
"""A model that keeps this Dice under strong perturbation has nothing to gain from self-training."""
CLEAR_GAIN = 0.005
FAITHFUL = 0.92
"""A student that matches its held-out labels less well than this, unperturbed, has drifted."""
FEWEST_TO_TRAIN = 6
LABEL_THRESHOLD = 0.33
LEAN = 0.35
"""Added to the lung logit: away from home, models miss lung more often than they invent it."""


class Decision(IntEnum):
    NO_PICTURES, AT_HOME, TOO_FEW, ROBUST, NO_BETTER, SELF_TRAINED = range(6)


_REASONS = {
    Decision.AT_HOME: "the model's masks already hold steady on this scanner",
    Decision.TOO_FEW: "there were too few plausible masks, or no steps, to self-train",
    Decision.ROBUST: "the model already withstands strong perturbation, so self-training had nothing to teach",
    Decision.NO_BETTER: "self-training was no better on held-out radiographs, and was undone",
    Decision.SELF_TRAINED: "self-training beat the source weights on held-out radiographs",
}


class AutoAdapter(Adapter):
    """Fits a bounded sample of a scanner, then applies a frozen state.

    The *anchor* is the source's weights with the blend of statistics that suits the scanner. The *student* is a copy
    self-trained on the anchor's best masks. A mask is the tidied mean of their views.
    """

    settings_type = AutoSettings

    def prepare(self) -> None:
        self.norms = make_adaptable(self.network)
        self.blends = BLENDS if any(isinstance(layer, BlendedNorm) for layer in self.norms) else BLENDS[:1]
        self.student = copy.deepcopy(self.network)
        set_blend(list(self.student.modules()), IMAGE)
        self.weights = [self.track(name, value) for name, value in self.student.named_parameters("student")]
        for name, buffer in self.network.named_buffers():
            if name.endswith(".scanner"):
                self.track(name, buffer)
        self.learned = self.track("learned", torch.zeros(SAMPLE, dtype=torch.long))
        self.steadiness = self.track("steadiness", torch.zeros(()))
        self.scores = self.track("scores", torch.zeros(len(self.blends)))
        self.blend = self.track("blend", torch.zeros((), dtype=torch.long))
        self.decision = self.track("decision", torch.zeros((), dtype=torch.long))

    # Fitting

    @property
    def wants_more(self) -> bool:
        return bool(self.pictures < SAMPLE)

    def update(self, images: Tensor) -> None:
        """In a stream, fit again each time the sample doubles."""
        self.waiting += list(images) if self.wants_more else []
        if len(self.waiting) >= max(min(int(self.pictures), SAMPLE - int(self.pictures)), 1):
            waiting, self.waiting = self.waiting, []
            self.fit(waiting)

    def fit(self, sample: Iterable[Tensor]) -> None:
        known = self.learned.tolist()
        new = [(key, image) for key, image in distinct(sample).items() if key not in known and image.isfinite().all()]
        if not (new := new[: SAMPLE - int(self.pictures)]):
            return
        with learning():
            size = new[0][1].shape[-2:]
            images = torch.stack([FieldOfView.of(image).enlarge(image.detach().clone(), size) for _, image in new])
            self.learned[int(self.pictures) : int(self.pictures) + len(new)] = torch.tensor([key for key, _ in new])
            self.pictures += len(new)
            decision = self._fit(images)
        self.decision.fill_(Decision.SELF_TRAINED if self.steps else decision)

    def _fit(self, images: Tensor) -> Decision:
        share = len(images) / int(self.pictures)
        candidates = self._both_views(images, SOURCE, learn_statistics=True)
        steady = dice(candidates[0] > 0.5, candidates[1] > 0.5)[:, 0] * pair_factor(candidates[0] > 0.5)
        self.steadiness.lerp_(steady.mean().cpu(), share)
        if self.steadiness >= AT_HOME:
            return Decision.AT_HOME

        candidates += [view for blend in self.blends[1:] for view in self._both_views(images, blend)]
        air = outside_body(images)
        scores = torch.stack([plausibility(candidate, air) for candidate in candidates])
        self.scores.lerp_(scores.reshape(len(self.blends), -1).mean(1).cpu(), share)
        self.blend.fill_(int(self.scores.argmax()) if self.scores.max() > self.scores[0] + CLEAR_GAIN else 0)
        set_blend(self.norms, self.blends[self.blend])
        if len(images) < FEWEST_TO_TRAIN or not (self.settings.steps and self.weights):
            return Decision.TOO_FEW

        surest, masks = _vote(candidates, scores, air)
        candidates.clear()  # Training needs the memory.
        return self._self_train(images[surest], masks) if len(surest) >= FEWEST_TO_TRAIN else Decision.TOO_FEW

    @torch.no_grad()
    def _both_views(self, images: Tensor, blend: Blend, learn_statistics: bool = False) -> list[Tensor]:
        """Lung probabilities of the whole pictures, and of the pictures inside a margin."""
        with mixed_precision(images.device):
            if learn_statistics and len(self.blends) > 1:
                for count, image in enumerate(images.split(1), int(self.pictures) - len(images) + 1):
                    set_blend(self.norms, IMAGE, momentum=1 / count)
                    self.forward(image)
            set_blend(self.norms, blend)
            views = [
                [self._lung_logit(self.network, image, view) for image in images.split(1)] for view in (WHOLE, SHIFTED)
            ]
        set_blend(self.norms, self.blends[self.blend])
        return [torch.cat(view).sigmoid_() for view in views]

    def _self_train(self, images: Tensor, masks: Tensor) -> Decision:
        held_out = torch.arange(len(images)) % 6 == 2
        trial = images[held_out], masks[held_out], self.seed

        def anchor(batch: Tensor) -> Tensor:
            return self._lung_logit(self.network, batch)

        def student(batch: Tensor) -> Tensor:
            return self._lung_logit(self.student, batch)

        if (before := robustness(anchor, *trial)) >= ROBUST:
            return Decision.ROBUST
        steps = max(round(self.settings.steps * min(len(images) / 16, 1)), 1)
        kept = [weight.clone() for weight in self.weights]
        self_train(student, self.weights, images[~held_out], masks[~held_out], steps, self.seed + int(self.pictures))
        clean = [dice(post_process(predict(trial[0]) > 0), trial[1]).median().item() for predict in (anchor, student)]
        if robustness(student, *trial) > before + CLEAR_GAIN and clean[1] >= min(clean[0], FAITHFUL):
            self.steps += steps
            return Decision.SELF_TRAINED
        for weight, value in zip(self.weights, kept, strict=True):
            weight.copy_(value)
        return Decision.NO_BETTER

    def _lung_logit(self, network: nn.Module, images: Tensor, view: Framing = WHOLE) -> Tensor:
        return view.through(lambda seen: self.classes.lung_logit(main_output(network(seen), seen.shape[-2:])), images)

    # Applying

    @torch.no_grad()
    def predict(self, images: Tensor) -> Tensor:
        images, size = plain(images), images.shape[-2:]
        parts = [FieldOfView.of(image) for image in images]
        images = torch.stack([part.enlarge(image, size) for part, image in zip(parts, images, strict=True)])
        logits = main_output((self.student if self.steps else self.network)(images), size)
        views = self.classes.lung_logit(logits), self._lung_logit(self.network, images, SHIFTED)
        lungs = [self._merge(*one) for one in zip(*(batch.split(1) for batch in (images, *views)), strict=True)]
        logits, wanted = (
            torch.stack([part.restore(one) for part, one in zip(parts, batch, strict=True)])
            for batch in (logits, torch.cat(lungs))
        )
        return self.classes.with_lung_logit(logits, wanted)

    def _merge(self, image: Tensor, first: Tensor, second: Tensor) -> Tensor:
        """One picture's lung logit from its two views."""
        inside = ~outside_body(image)
        in_doubt = bool(dice((first > 0) & inside, (second > 0) & inside) < AT_HOME)
        views = [first, second]
        if in_doubt and self.steps:  # Worth a third view, and a firmer hand. The student keeps half of the vote.
            views += [first, self._lung_logit(self.network, image, MIRRORED)]
        elif in_doubt:  # Untrained, the student is the source with the image's own statistics.
            views += [self._lung_logit(self.student, image, MIRRORED)]
        logit = (torch.stack(views).sigmoid().mean(0) * inside).logit(1e-6) + LEAN * (1 + in_doubt)
        mask = post_process(logit > 0, close_dents=in_doubt)
        return torch.where(mask == (logit > 0), logit, mask.float() - 0.5)  # What tidying changed is uncertain.

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        super().load_state(state)
        set_blend(self.norms, self.blends[self.blend])

    def summary(self) -> tuple[bool, str]:
        if not self.pictures:
            return False, "Not adapted: no frontal chest to learn from."
        changes = [f"self-trained for {int(self.steps)} steps"] if self.steps else []
        changes += [f"uses {self.blends[self.blend]}"] if self.blend else []
        done = f"{', and '.join(changes) or 'kept the source model'}".capitalize()
        reason = _REASONS[Decision(int(self.decision))]
        return bool(changes), f"{done}: {reason} (sample of {int(self.pictures)})."


def _vote(candidates: list[Tensor], scores: Tensor, air: Tensor) -> tuple[Tensor, Tensor]:
    """Which pictures to learn from, and their labels. Each comes mostly from the candidates most plausible on it."""
    weights = (scores / 0.03).softmax(0)[..., None, None, None]
    each = [(weights[:, index] * torch.stack([it[index] for it in candidates])).sum(0) for index in range(len(air))]
    vote = torch.stack(each) * ~air
    masks = post_process(vote > LABEL_THRESHOLD, close_dents=True)
    surest = dice(vote, masks)[:, 0].argsort(descending=True, stable=True)[: len(air) * 7 // 8]
    surest = surest[are_pairs(masks[surest])]
    return surest, masks[surest]
