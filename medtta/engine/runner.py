"""For one scanner: load its state, learn, apply and judge. Every way into medtta goes through this."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from medtta.abstention.trust import Rule
from medtta.adaptation.base import Adapter, Outcome, State
from medtta.adaptation.input import InputAdapter
from medtta.adaptation.methods import make_adapter
from medtta.adaptation.own_views import OwnViews
from medtta.adaptation.picture import Picture
from medtta.anatomy.assessment import instabilities
from medtta.anatomy.reference import VISIBLE, Reference
from medtta.devices import is_out_of_memory, mixed_precision
from medtta.engine.case import Case
from medtta.engine.judge import Judge, Judged, layers_of
from medtta.errors import MedttaError, Unreadable, one_line
from medtta.models.outputs import OutputClasses
from medtta.models.upright import Upright
from medtta.reasons import because
from medtta.settings import Settings

FINGERPRINTS_KEPT = 256
"""How many of the latest pictures a stored state remembers, so as not to learn from them again."""
OPINION_PREFIX = "witness."


@dataclass
class Snapshot:
    """All that a runner holds of one scanner. No pixels."""

    tensors: State = field(default_factory=dict)
    seen: dict[int, None] = field(default_factory=dict)
    """The fingerprints of the pictures that were learned from, oldest first."""

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Snapshot:
        tensors = {name: torch.as_tensor(value) for name, value in stored.items()}
        return cls(tensors, dict.fromkeys(tensors.pop("seen", torch.zeros(0)).tolist()))

    def stored(self) -> State:
        return self.tensors | ({"seen": torch.tensor(list(self.seen)[-FINGERPRINTS_KEPT:])} if self.seen else {})


@dataclass(frozen=True)
class Prediction:
    """Of one case: logits on the grid of its input, each a batch."""

    logits: Tensor
    unadapted: Tensor
    views: Tensor | None
    """The layers that the frozen network gives through the input transform, if a class needs that second opinion."""
    fitness: Callable[[], Tensor] | None = None
    """What checks a finished fit of `auto` or `input`."""


@dataclass(frozen=True)
class Segmentation:
    after: Judged
    before: Judged
    """The unadapted model's."""

    def note(self, case: Case) -> str:
        """What a user should know, though it doesn't speak against the mask."""
        examination = self.after.assessed.examination
        return "; ".join(filter(None, [case.note, "" if examination.refusal else examination.completeness.trimmed]))


@dataclass(frozen=True)
class _BothViews(Sequence[Tensor]):
    """Each case's anatomy, once it is asked for. A second view takes a pass, and checking a fit needs only a few."""

    cases: Sequence[Case]

    def __len__(self) -> int:
        return len(self.cases)

    def __getitem__(self, place: Any) -> Any:
        return _BothViews(self.cases[place]) if isinstance(place, slice) else self.cases[place].anatomy(both_views=True)


class Runner:
    """Serves one scanner at a time; `load` turns it to another.

    Args:
        mixed: segment in bfloat16, where the hardware has it.
        check_views: learn only from upright frontal chests.

    Example:
        >>> runner.load(snapshot)
        >>> runner.fit(sample)  # Or, as pictures arrive, runner.learn([case]) before each
        >>> segmentations = runner.segment(cases, threshold=0.91)
        >>> snapshot = runner.snapshot()
    """

    def __init__(
        self,
        network: Upright,
        classes: OutputClasses,
        settings: Settings,
        reference: Reference,
        *,
        mixed: bool = False,
        check_views: bool = True,
    ) -> None:
        self.classes, self.mixed, self.check_views = classes, mixed, check_views
        self.needed, self._channels = classes.needed(settings.classes), network.first_output.shape[1]
        self._is_reference = reference.is_network(network)
        self.adapter = make_adapter(network, classes, settings, reference, self._is_reference)
        self._source = Adapter(network, classes=classes) if self.adapter.changes_network else self.adapter
        self._second_opinion = self.adapter if isinstance(self.adapter, InputAdapter) else None
        """Gives the second opinion on classes that the reference doesn't know. Beside another method it is unfitted."""
        if classes.overlying and not self._second_opinion:
            self._second_opinion = InputAdapter(network, classes=classes, reference=reference, mixed=settings.may_mix)
        self._separate_opinion = None if self._second_opinion is self.adapter else self._second_opinion
        self.seen: dict[int, None] = {}
        self._takes_shape: dict[torch.Size, bool] = {}
        self._checked: dict[Case, Prediction] = {}
        """Made to check the fit, and good for the masks too until the state changes."""

    def load(self, snapshot: Snapshot) -> None:
        tensors = dict(snapshot.tensors)
        of_opinion = {
            name.removeprefix(OPINION_PREFIX): tensors.pop(name)
            for name in list(tensors)
            if name.startswith(OPINION_PREFIX)
        }
        self.adapter.load_state(tensors)
        if self._separate_opinion:
            self._separate_opinion.load_state(of_opinion)
        self.seen, self._checked = snapshot.seen, {}

    def snapshot(self) -> Snapshot:
        of_opinion = self._separate_opinion.state() if self._separate_opinion else {}
        return Snapshot(
            self.adapter.state() | {OPINION_PREFIX + name: it for name, it in of_opinion.items()}, self.seen
        )

    @property
    def inferred_classes(self) -> OutputClasses:
        """With findings told from anatomy, as far as this scanner's pictures show."""
        return self._second_opinion.stage.classes if self._second_opinion else self.classes

    def outcome(self) -> Outcome:
        outcome = self.adapter.outcome()
        told = zip(self.classes.structures, self.inferred_classes.structures, strict=True)
        findings = [new.name for old, new in told if old.kind == "unknown" and new.kind == "finding"]
        taken = f" Treated as findings, which a film may lack: {', '.join(findings)}. If wrong, set model.findings."
        return replace(outcome, account=outcome.account + taken * bool(findings))

    @property
    def wants_sample(self) -> bool:
        return not self.adapter.online and (self.adapter.wants_more or self._wants_survey)

    def may_learn_from(self, case: Case) -> bool:
        return not (self.check_views and case.examination.refusal) and self._network_takes(case.image)

    def fit(self, sample: Iterable[Case]) -> None:
        """Learn from a sample as a whole, whatever its order."""
        if cases := self._new(sorted(sample, key=lambda case: case.fingerprint)):
            with self._learning_from(cases):
                if self.adapter.online or self.adapter.wants_more:
                    self.adapter.fit([case.image for case in cases], self._anatomy(cases))

    def learn(self, cases: Sequence[Case]) -> list[Case]:
        """Learn from a batch of one size as it arrives. Returns those that were new and fit to learn from."""
        if new := self._new(cases):
            with self._learning_from(new):
                if (self.adapter.online or self.adapter.wants_more) and not self._fit_holds(cases, new):
                    self.adapter.learn(torch.stack([case.image for case in new]), self._anatomy(new))
        return new

    def was_fitted_on(self, case: Case) -> bool:
        """An online method learns from every picture, later ones too, so there none is set apart."""
        was_fitted = bool(self.adapter.pictures) and not (self.adapter.online or isinstance(self.adapter, OwnViews))
        return was_fitted and case.fingerprint in self.seen

    def never_learn_from(self, fingerprints: Iterable[int]) -> None:
        """Never learn from these pictures. A stored state still remembers first those that were learned from."""
        seen = dict(self.seen)
        self.seen.clear()
        self.seen |= dict.fromkeys(it for it in fingerprints if it not in seen) | seen

    def predict(self, cases: Sequence[Case]) -> list[Prediction]:
        """For a batch of one size, with the state frozen. `unadapted` is left out where it would cost a pass."""
        return self._predict(cases, with_source=False)

    def judge(self, threshold: float) -> Judge:
        """The reference's own masks are no second opinion on its first view, so they take both."""
        return Judge(self.inferred_classes, Rule(threshold, self.needed), takes_all_views=self._is_reference)

    def instabilities(self, own: Tensor, views: Tensor | None) -> dict[str, float]:
        """How far each class is from its views. Both are `layers_of` their logits."""
        if views is None or not self._second_opinion:
            return {}
        found = instabilities(self.inferred_classes, own[0], views)
        return {name: it for name, it in found.items() if name not in self._second_opinion.stage.beyond_the_frame}

    def pseudo_labels(self, case: Case) -> Tensor:
        return self.adapter.pseudo_labels(case.image[None], self._anatomy([case]))

    def segment(self, cases: Sequence[Case], threshold: float) -> Iterator[Segmentation | Unreadable]:
        """Each case's mask and verdict, or why the network gave none."""
        for _, group in groupby(cases, lambda case: case.image.shape):
            alike = list(group)
            try:
                predictions = self._predict(alike, with_source=True)
            except (RuntimeError, ValueError, MemoryError) as error:
                reason = because("out_of_memory" if is_out_of_memory(error) else "model_failed", why=one_line(error))
                yield from (Unreadable(reason) for _ in alike)
                continue
            for case, prediction in zip(alike, predictions, strict=True):
                yield self._judge(case, prediction, threshold)

    def _fit_holds(self, cases: Sequence[Case], new: Sequence[Case]) -> bool:
        """A finished fit is checked on the very predictions that make the masks, which saves half of all passes."""
        if not (isinstance(self.adapter, InputAdapter) and self.adapter.is_finished):
            return False
        predictions = dict(zip(cases, self._predict(cases, with_source=True), strict=True))
        fitnesses = [fitness() for it in new if (fitness := predictions[it].fitness) and it.image.isfinite().all()]
        holds = not fitnesses or self.adapter.fit_holds(fitnesses)
        self._checked = predictions if holds else {}
        return holds

    def _predict(self, cases: Sequence[Case], with_source: bool) -> list[Prediction]:
        """A batch that doesn't fit in memory is halved."""
        checked, self._checked = self._checked, {}
        if checked and all(case in checked for case in cases):
            return [checked[case] for case in cases]
        try:
            has_learned_mixed = self.adapter.has_tuned_weights and self.adapter.is_mixed(cases[0].image[None])
            with mixed_precision(cases[0].image.device, self.mixed or has_learned_mixed):
                return self._predict_at_once(cases, with_source)
        except (RuntimeError, MemoryError) as error:
            if len(cases) == 1 or not is_out_of_memory(error):
                raise
        half = len(cases) // 2
        return self._predict(cases[:half], with_source) + self._predict(cases[half:], with_source)

    def _predict_at_once(self, cases: Sequence[Case], with_source: bool) -> list[Prediction]:
        adapter, images = self.adapter, torch.stack([case.image for case in cases])
        if adapter.changes_network:
            adapted = adapter.predict(images)
            unadapted = self._unadapted(cases, images) if with_source else adapted
        else:
            adapted = unadapted = self._unadapted(cases, images)
        each = zip(cases, adapted.split(1), unadapted.split(1), strict=True)
        return [self._with_second_opinion(*it) for it in each]

    def _with_second_opinion(self, case: Case, logits: Tensor, source: Tensor) -> Prediction:
        """One view of the reference is enough to frame a picture and weigh its masks."""
        if not (opinion := self._second_opinion):
            return Prediction(logits, source, None)
        picture = Picture(case.image[None], case.anatomy(both_views=self._is_reference)[None])
        views = opinion.stage.views(picture) if self.classes.overlying else None
        layers = None if views is None else layers_of(self.classes, case, views)
        if self._separate_opinion:
            return Prediction(logits, source, layers)
        fitness = partial(opinion.fitness, picture, source, views)
        if case.examination.refusal:  # What may be no chest is never pressed into the reference's shapes.
            return Prediction(opinion.frozen_logits(picture, source, views), source, layers, fitness)
        logits = opinion.combined(picture, source, views)
        return Prediction(logits, source, layers, partial(fitness, logits))

    @torch.no_grad()
    def _unadapted(self, cases: Sequence[Case], images: Tensor) -> Tensor:
        """The reference as the model would only compute its first view again."""
        has_first_view = self._is_reference and self.adapter.uses_reference and self._channels <= 2
        if not (has_first_view and all(case.examination.is_whole for case in cases)):
            return self._source.forward(images)
        lungs = torch.stack([case.anatomy(both_views=False)[[VISIBLE]] for case in cases])
        return self.classes.with_mask_logit(torch.zeros_like(lungs).repeat(1, self._channels, 1, 1), lungs)

    @property
    def _wants_survey(self) -> bool:
        return bool(self._separate_opinion and self._separate_opinion.stage.wants_survey)

    def _anatomy(self, cases: Sequence[Case]) -> Sequence[Tensor]:
        return _BothViews(cases) if self.adapter.uses_reference else []

    def _judge(self, case: Case, made: Prediction, threshold: float) -> Segmentation | Unreadable:
        if made.logits.isnan().any():
            return Unreadable(because("not_a_number"))

        def judged(judge: Judge, seen: Case, logits: Tensor) -> Judged:
            own = layers_of(self.classes, case, logits)
            return judge(seen, own, self.instabilities(own, made.views))

        after = judged(judge := self.judge(threshold), case, made.logits)
        if torch.equal(made.logits, made.unadapted):
            return Segmentation(after, after)
        alike = replace(case, examination=after.assessed.examination)  # Both are held against the same views.
        return Segmentation(after, judged(replace(judge, takes_all_views=True), alike, made.unadapted.nan_to_num(-1)))

    def _new(self, cases: Sequence[Case]) -> list[Case]:
        if not (self.adapter.online or self.wants_sample):
            return []
        seen = () if self.adapter.lacks_fit else self.seen
        new = {it.fingerprint: it for it in cases if it.fingerprint not in seen and self.may_learn_from(it)}
        return list(new.values())

    @contextmanager
    def _learning_from(self, cases: Sequence[Case]) -> Iterator[None]:
        self._checked = {}
        try:
            if self._separate_opinion and self._wants_survey:
                self._separate_opinion.survey([it.image for it in cases], [it.anatomy(both_views=True) for it in cases])
            yield
        except (RuntimeError, ValueError, MemoryError) as error:
            if is_out_of_memory(error):
                raise MedttaError("adaptation ran out of memory; free some, or set fewer `workers`") from error
            raise MedttaError(f"this model can't be adapted ({one_line(error)}); try another --method") from error
        self.seen |= dict.fromkeys(case.fingerprint for case in cases)

    def _network_takes(self, image: Tensor) -> bool:
        """A picture of a size that the network fails on gets its error when it is segmented, and stops no other."""
        if image.shape not in self._takes_shape:
            try:
                self._source.predict(image[None])
                self._takes_shape[image.shape] = True
            except (RuntimeError, ValueError) as error:
                if is_out_of_memory(error):
                    return True  # Learning will say so.
                self._takes_shape[image.shape] = False
        return self._takes_shape[image.shape]


@torch.no_grad()
def precision_is_safe(network: Upright, classes: OutputClasses, example: Tensor) -> bool:
    """Whether this model runs in mixed precision, and its mask there is its mask in full precision."""

    def masks() -> Tensor:
        logits = network(example)
        groups = [classes.mask_channels(logits), *([it.channel] for it in classes.others)]
        return torch.cat([classes.logit_of(logits, it) for it in groups], 1) > 0

    try:
        with mixed_precision(example.device):
            mixed = masks()
    except RuntimeError, TypeError:
        return False
    with mixed_precision(example.device, enabled=False):
        full = masks()
    return bool((mixed != full).sum() <= 0.002 * full.sum())
