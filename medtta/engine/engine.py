"""The engine. Folder runs, Dask workers and the MONAI plugin are all ways into it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from medtta.abstention.verdict import Verdict, expected_dice_of, judge
from medtta.adaptation.base import Adapter, Outcome, State
from medtta.adaptation.methods import make_adapter
from medtta.anatomy.reference import VISIBLE, Reference
from medtta.devices import is_out_of_memory, mixed_precision
from medtta.engine.case import Case
from medtta.errors import MedttaError, Unreadable, one_line
from medtta.imaging.geometry import put_back
from medtta.models.outputs import OutputClasses
from medtta.models.structures import Structure, structure_logits
from medtta.models.upright import Upright
from medtta.settings import Settings

FINGERPRINTS_KEPT = 256
"""How many of the latest pictures a stored state remembers, so as not to learn from them again."""


@dataclass
class Snapshot:
    """All that an engine holds of one scanner. No pixels."""

    tensors: State = field(default_factory=dict)
    seen: dict[int, None] = field(default_factory=dict)
    """The fingerprints of the pictures that were learned from, oldest first."""

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Snapshot":
        tensors = {name: torch.as_tensor(value) for name, value in stored.items()}
        return cls(tensors, dict.fromkeys(tensors.pop("seen", torch.zeros(0)).tolist()))

    def stored(self) -> State:
        return self.tensors | ({"seen": torch.tensor(list(self.seen)[-FINGERPRINTS_KEPT:])} if self.seen else {})


@dataclass(frozen=True)
class Segmentation:
    lung_logit: Tensor
    """(1, H, W), of any size, covering the case's picture."""
    verdict: Verdict
    lung_logit_before: Tensor
    """The unadapted model's."""
    expected_dice_before: float
    structure_logits: Tensor
    """(structures, H, W), as `structure_logits` gives them."""


class Engine:
    """Serves one scanner at a time; `load` turns it to another.

    Args:
        mixed: segment in bfloat16, where the hardware has it.
        check_views: learn only from upright frontal chests.
        structures: the classes to keep apart in a segmentation.

    Example:
        >>> engine.fit(sample)  # Or, for an online method, engine.learn([case]) before each case
        >>> segmentations = engine.segment(cases, threshold=0.91)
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
        structures: Sequence[Structure] = (),
    ) -> None:
        self.classes, self.mixed, self.check_views = classes, mixed, check_views
        self.structures, self._channels = structures, network.first_output.shape[1]
        self.is_reference = reference.is_network(network)
        self.adapter = make_adapter(network, classes, settings, reference)
        self._source = Adapter(network, classes=classes) if self.adapter.changes_network else self.adapter
        self.seen: dict[int, None] = {}
        self._takes_shape: dict[torch.Size, bool] = {}

    def load(self, snapshot: Snapshot) -> None:
        self.adapter.load_state(snapshot.tensors)
        self.seen = snapshot.seen

    def snapshot(self) -> Snapshot:
        return Snapshot(self.adapter.state(), self.seen)

    def outcome(self) -> Outcome:
        return self.adapter.outcome()

    @property
    def wants_sample(self) -> bool:
        return not self.adapter.online and self.adapter.wants_more

    def may_learn_from(self, case: Case) -> bool:
        return not (self.check_views and case.findings.refusal) and self._network_takes(case.image)

    def fit(self, sample: Iterable[Case]) -> None:
        """Learn from a sample as a whole, whatever its order."""
        if cases := self._new(sorted(sample, key=lambda case: case.fingerprint)):
            with self._learning_from(cases):
                self.adapter.fit([case.image for case in cases], self._anatomy(cases))

    def learn(self, cases: Sequence[Case]) -> list[Case]:
        """Learn from a batch of one size as it arrives. Returns those that were new and fit to learn from."""
        if new := self._new(cases):
            with self._learning_from(new):
                self.adapter.learn(torch.stack([case.image for case in new]), self._anatomy(new))
        return new

    def pass_over(self, fingerprints: Iterable[int]) -> None:
        """Never learn from these pictures. A stored state still remembers first those that were learned from."""
        seen = dict(self.seen)
        self.seen.clear()
        self.seen |= dict.fromkeys(it for it in fingerprints if it not in seen) | seen

    def predict(self, cases: Sequence[Case]) -> Tensor:
        """The network's logits for a batch of one size, with the state frozen."""
        return self._predict(cases, with_source=False)[0]

    def pseudo_labels(self, case: Case) -> Tensor:
        return self.adapter.pseudo_labels(case.image[None], self._anatomy([case]))

    def segment(self, cases: Sequence[Case], threshold: float) -> Iterator[Segmentation | Unreadable]:
        """Each case's mask and verdict, or why the network gave none."""
        for _, group in groupby(cases, lambda case: case.image.shape):
            alike = list(group)
            try:
                adapted, unadapted = self._predict(alike, with_source=True)
            except (RuntimeError, ValueError, MemoryError) as error:
                cause = "ran out of memory" if is_out_of_memory(error) else f"failed: {one_line(error)}"
                yield from (Unreadable(f"the model {cause}") for _ in alike)
                continue
            for case, logits, source_logits in zip(alike, adapted, unadapted, strict=True):
                yield self._judge(case, logits, source_logits, threshold)

    def _predict(self, cases: Sequence[Case], with_source: bool) -> tuple[Tensor, Tensor]:
        """Logits with and, if wanted, without adaptation. A batch that doesn't fit in memory is halved."""
        try:
            has_learned_mixed = bool(self.adapter.steps) and self.adapter.is_mixed(cases[0].image[None])
            with mixed_precision(cases[0].image.device, self.mixed or has_learned_mixed):
                return self._predict_at_once(cases, with_source)
        except (RuntimeError, MemoryError) as error:
            if len(cases) == 1 or not is_out_of_memory(error):
                raise
        half = len(cases) // 2
        first, second = self._predict(cases[:half], with_source), self._predict(cases[half:], with_source)
        return torch.cat([first[0], second[0]]), torch.cat([first[1], second[1]])

    def _predict_at_once(self, cases: Sequence[Case], with_source: bool) -> tuple[Tensor, Tensor]:
        images = torch.stack([case.image for case in cases])
        if self.adapter.changes_network and not with_source:
            return (self.adapter.predict(images),) * 2
        unadapted = self._unadapted(cases, images)
        adapted = self.adapter.predict(images, self._anatomy(cases, self.is_reference), unadapted)
        if self.adapter.uses_reference:
            refused = [index for index, case in enumerate(cases) if case.findings.refusal]
            adapted[refused] = unadapted[refused]  # There is no chest to frame.
        return adapted, unadapted

    @torch.no_grad()
    def _unadapted(self, cases: Sequence[Case], images: Tensor) -> Tensor:
        """The reference as the model would only compute its first view again."""
        has_first_view = self.is_reference and self.adapter.uses_reference and self._channels <= 2
        if not (has_first_view and all(case.findings.is_whole for case in cases)):
            return self._source.forward(images)
        lungs = torch.stack([case.anatomy(both_views=False)[[VISIBLE]] for case in cases])
        return self.classes.with_lung_logit(torch.zeros_like(lungs).repeat(1, self._channels, 1, 1), lungs)

    def _anatomy(self, cases: Sequence[Case], both_views: bool = True) -> list[Tensor]:
        """One view is enough to frame a picture and weigh its masks. Pseudo-labels are worth both."""
        return [case.anatomy(both_views) for case in cases] if self.adapter.uses_reference else []

    def _judge(self, case: Case, logits: Tensor, source_logits: Tensor, threshold: float) -> Segmentation | Unreadable:
        lung_logits = self.classes.lung_logit(torch.stack([logits, source_logits])).cpu()
        after, before = put_back(lung_logits, case.placement, case.picture.shape[-2:])
        if after.isnan().any():
            return Unreadable("the model's output is not a number")
        verdict, before = judge(after, case.findings, threshold, self.is_reference), before.nan_to_num(-1)
        is_same = torch.equal(after, before)
        expected_dice_before = verdict.expected_dice if is_same else expected_dice_of(before, verdict.findings)
        structures = (
            put_back(structure_logits(logits, self.structures)[None].cpu(), case.placement, case.picture.shape[-2:])
            if self.structures
            else after[None, :0]
        )
        return Segmentation(after, verdict, before, expected_dice_before, structures[0])

    def _new(self, cases: Sequence[Case]) -> list[Case]:
        if not (self.adapter.online or self.adapter.wants_more):
            return []
        new = {it.fingerprint: it for it in cases if it.fingerprint not in self.seen and self.may_learn_from(it)}
        return list(new.values())

    @contextmanager
    def _learning_from(self, cases: Sequence[Case]) -> Iterator[None]:
        try:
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
    try:
        with mixed_precision(example.device):
            mixed = classes.lung_logit(network(example)) > 0
    except (RuntimeError, TypeError):
        return False
    with mixed_precision(example.device, enabled=False):
        full = classes.lung_logit(network(example)) > 0
    return bool((mixed != full).sum() <= 0.002 * full.sum())
