"""The engine. Folder runs, Dask workers and the MONAI plugin are all ways into it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

import torch
from torch import Tensor

from medtta.abstention.verdict import Verdict, judge
from medtta.adaptation.base import Adapter, Outcome, State
from medtta.adaptation.methods import make_adapter
from medtta.devices import is_out_of_memory, mixed_precision
from medtta.engine.case import Case
from medtta.errors import MedttaError, Unreadable, one_line
from medtta.imaging.geometry import put_back
from medtta.models.outputs import OutputClasses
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
    def from_stored(cls, stored: State) -> "Snapshot":
        tensors = dict(stored)
        return cls(tensors, dict.fromkeys(tensors.pop("seen", torch.zeros(0)).tolist()))

    def stored(self) -> State:
        return self.tensors | ({"seen": torch.tensor(list(self.seen)[-FINGERPRINTS_KEPT:])} if self.seen else {})


@dataclass(frozen=True)
class Segmentation:
    lung_logit: Tensor
    """(1, H, W), of any size, covering the case's picture."""
    verdict: Verdict


class Engine:
    """Serves one scanner at a time; `load` turns it to another.

    Args:
        mixed: segment in bfloat16, where the hardware has it.
        check_views: learn only from upright frontal chests.

    Example:
        >>> engine.fit(sample)  # Or, for an online method, engine.learn([case]) before each case
        >>> segmentations = engine.segment(cases, threshold=0.91)
    """

    def __init__(
        self,
        network: Upright,
        classes: OutputClasses,
        settings: Settings,
        *,
        mixed: bool = False,
        check_views: bool = True,
    ) -> None:
        self.classes, self.mixed, self.check_views = classes, mixed, check_views
        self.adapter = make_adapter(network, classes, settings)
        self.source = Adapter(network, classes=classes)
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
        self._learn_with(self.adapter.fit, sorted(sample, key=lambda case: case.fingerprint))

    def learn(self, cases: Sequence[Case]) -> list[Case]:
        """Learn from a batch of one size as it arrives. Returns those that were new and fit to learn from."""
        return self._learn_with(lambda images: self.adapter.learn(torch.stack(images)), cases)

    def predict(self, cases: Sequence[Case]) -> Tensor:
        """The network's logits for a batch of one size, with the state frozen."""
        images = torch.stack([case.image for case in cases])
        try:
            with mixed_precision(images.device, self.mixed):
                return self.adapter.predict(images)
        except (RuntimeError, MemoryError) as error:
            if len(cases) == 1 or not is_out_of_memory(error):
                raise
        half = len(cases) // 2
        return torch.cat([self.predict(cases[:half]), self.predict(cases[half:])])

    def segment(self, cases: Sequence[Case], threshold: float) -> Iterator[Segmentation | Unreadable]:
        """Each case's mask and verdict, or why the network gave none."""
        for _, group in groupby(cases, lambda case: case.image.shape):
            alike = list(group)
            try:
                logits = self.predict(alike)
            except (RuntimeError, ValueError, MemoryError) as error:
                cause = "ran out of memory" if is_out_of_memory(error) else f"failed: {one_line(error)}"
                yield from (Unreadable(f"the model {cause}") for _ in alike)
                continue
            for case, lung_logit in zip(alike, map(self._on_picture, alike, logits), strict=True):
                if lung_logit.isnan().any():
                    yield Unreadable("the model's output is not a number")
                else:
                    yield Segmentation(lung_logit, judge(lung_logit, case.picture, case.findings, threshold))

    def unadapted(self, case: Case) -> Tensor:
        """The source model's lung logit."""
        return self._on_picture(case, self.source.predict(case.image[None])[0])

    def _on_picture(self, case: Case, logits: Tensor) -> Tensor:
        return put_back(self.classes.lung_logit(logits[None]).cpu(), case.placement, case.picture.shape[-2:])[0]

    def _learn_with(self, step: Callable[[list[Tensor]], None], cases: Sequence[Case]) -> list[Case]:
        if not (self.adapter.online or self.adapter.wants_more):
            return []
        new = {it.fingerprint: it for it in cases if it.fingerprint not in self.seen and self.may_learn_from(it)}
        if new:
            try:
                step([case.image for case in new.values()])
            except (RuntimeError, ValueError, MemoryError) as error:
                if is_out_of_memory(error):
                    raise MedttaError("adaptation ran out of memory; free some, or set fewer `workers`") from error
                raise MedttaError(f"this model can't be adapted ({one_line(error)}); try another --method") from error
            self.seen |= dict.fromkeys(new)
        return list(new.values())

    def _network_takes(self, image: Tensor) -> bool:
        """A picture of a size that the network fails on gets its error when it is segmented, and stops no other."""
        if image.shape not in self._takes_shape:
            try:
                self.source.predict(image[None])
                self._takes_shape[image.shape] = True
            except (RuntimeError, ValueError) as error:
                if is_out_of_memory(error):
                    return True  # Learning will say so.
                self._takes_shape[image.shape] = False
        return self._takes_shape[image.shape]


def precision_is_safe(network: Upright, classes: OutputClasses, example: Tensor) -> bool:
    """Whether this model's mask in mixed precision is its mask in full precision."""
    with torch.no_grad(), mixed_precision(example.device):
        mixed = classes.lung_logit(network(example)) > 0
    with torch.no_grad(), mixed_precision(example.device, enabled=False):
        full = classes.lung_logit(network(example)) > 0
    return bool((mixed != full).sum() <= 0.002 * full.sum())
