"""`AdaptiveInferer`: the command line's adaptation, as a MONAI inferer."""

import copy
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from monai.data import MetaTensor
from monai.inferers import Inferer
from torch import Tensor, nn

from medtta.abstention.view import check_view
from medtta.adaptation.base import SAMPLE, Adapter, Outcome, State, distinct, fingerprint
from medtta.adaptation.methods import make_adapter
from medtta.io.scanners import UNKNOWN
from medtta.networks.geometry import Turn
from medtta.networks.outputs import Head, plain
from medtta.networks.upright import Upright
from medtta.settings import Settings
from medtta.transforms.metadata import each_image

__all__ = ["AdaptiveInferer"]


@dataclass
class _Scanner:
    state: State = field(default_factory=dict)
    waiting: list[Tensor] = field(default_factory=list)
    taught: set[int] = field(default_factory=set)
    episode: object = None
    outcome: Outcome | None = None


class AdaptiveInferer(Inferer):
    """Stands in for `SimpleInferer`, and adapts a copy of the network for each scanner. It returns logits.

    Scanners and studies come from `LoadRadiograph`'s metadata, or from the call's `scanners`.

    Args:
        method, episode, config: as for `medtta.adapt`.
        columns_first: whether pictures are transposed. By default `LoadRadiograph` says, or else the pictures do.
        sigmoid: each of several output channels has its own sigmoid.
        lung_channels: the output channels that are lung; by default all but the background.
        check_views: learn only from upright frontal chests.

    Example:
        >>> inferer = AdaptiveInferer("tent")
        >>> logits = inferer(batch["image"], network)
    """

    def __init__(
        self,
        method: str | None = None,
        *,
        episode: str | None = None,
        config: str | Path | Mapping[str, Any] | Settings | None = None,
        columns_first: bool | None = None,
        sigmoid: bool = False,
        lung_channels: Sequence[int] = (),
        check_views: bool = True,
    ) -> None:
        self.settings = Settings.load(config, method=method, episode=episode)
        self.head, self.columns_first, self.check_views = (
            Head(sigmoid, tuple(lung_channels)),
            columns_first,
            check_views,
        )
        self._upright_when_transposed = Counter[bool]()
        self._source: tuple[nn.Module, int, Turn] | None = None
        self._served: _Scanner | None = None
        self.reset()

    def __call__(self, inputs: Tensor, network: nn.Module, scanners: Sequence[str] | None = None) -> MetaTensor:
        turn, images = self._upright(inputs, network)
        scanners = list(scanners or each_image(inputs, "scanner", UNKNOWN))
        groups = defaultdict(list)
        for index, (name, study) in enumerate(zip(scanners, each_image(inputs, "study_uid", ""), strict=True)):
            episode = {"image": object(), "study": study or object()}.get(self.settings.episode)
            groups[name.casefold(), episode].append(index)

        predicted: dict[int, Tensor] = {}
        for (name, episode), members in groups.items():
            if self._scanners[name].episode != episode:
                self._scanners[name] = _Scanner(episode=episode)
            with self._serving(self._scanners[name]) as adapter:
                if (adapter.online or adapter.wants_more) and (lessons := self._lessons(name, images[members])):
                    adapter.learn(torch.stack(lessons))
                predicted |= dict(zip(members, adapter.predict(images[members]), strict=True))

        output = MetaTensor(turn.apply(torch.stack([predicted[index] for index in range(len(inputs))])).contiguous())
        if isinstance(inputs, MetaTensor):
            output.copy_meta_from(inputs)
        else:
            output.affine, output.is_batch = output.affine.repeat(len(inputs), 1, 1), True
            output.applied_operations = [[] for _ in inputs]
        output.meta |= {"scanner": scanners, "columns_first": [turn.transpose] * len(inputs)}
        return output

    def fit(self, batches: Iterable[Tensor], network: nn.Module) -> None:
        """Fit each scanner on a sample before segmenting anything, as `medtta adapt` does for `auto` and `adabn`.

        Without this they learn as pictures arrive, so the first ones are segmented by a less adapted model.
        """
        samples: dict[str, dict[int, Tensor]] = defaultdict(dict)
        for inputs in batches:
            images = self._upright(inputs, network)[1]
            for name, image in zip(each_image(inputs, "scanner", UNKNOWN), images, strict=True):
                sample = samples[name.casefold()]
                sample |= distinct(self._lessons(name.casefold(), image[None]))
                if len(sample) > SAMPLE:
                    del sample[max(sample)]
        for name, sample in samples.items():
            with self._serving(self._scanners[name]) as adapter:
                adapter.fit(sample.values())

    def outcomes(self) -> dict[str, Outcome]:
        """What was done for each scanner, by its name in lower case."""
        return {name: scanner.outcome for name, scanner in self._scanners.items() if scanner.outcome}

    def reset(self) -> None:
        """Forget every scanner."""
        self._scanners: dict[str, _Scanner] = defaultdict(_Scanner)

    def state_dict(self) -> dict[str, State]:
        return {name: scanner.state for name, scanner in self._scanners.items()}

    def load_state_dict(self, states: Mapping[str, State]) -> None:
        self._source = None
        self._scanners = defaultdict(_Scanner, {name: _Scanner(state) for name, state in states.items()})

    @contextmanager
    def _serving(self, scanner: _Scanner) -> Iterator[Adapter]:
        """One adapter serves all scanners, so memory holds their states but not a network each."""
        adapter = self._adapter
        if scanner is not self._served:
            adapter.load_state(scanner.state)
            adapter.waiting = scanner.waiting
        self._served, learns = None, adapter.online or adapter.wants_more
        yield adapter
        self._served, scanner.outcome, scanner.waiting = scanner, adapter.outcome(), adapter.waiting
        scanner.state = adapter.state() if learns else scanner.state

    def _upright(self, inputs: Tensor, network: nn.Module) -> tuple[Turn, Tensor]:
        """The batch laid upright, with the adapter made ready for `network`."""
        turn = self._turn(inputs)
        images = turn.undo(plain(inputs))
        # During training the network changes between validations, and a copy of the old one would be scored.
        source = network, sum(tensor._version for tensor in chain(network.parameters(), network.buffers())), turn
        if source != self._source:
            if self._source and source[:2] != self._source[:2]:
                self.reset()
            with torch.inference_mode(False):
                upright = Upright(copy.deepcopy(network), turn, images[:1].clone())
            self._adapter = make_adapter(upright, self.head, self.settings)
            self._source = source
            self._served = None
        return turn, images

    def _lessons(self, name: str, images: Tensor) -> list[Tensor]:
        taught = self._scanners[name].taught
        new = {mark: image for image in images if (mark := fingerprint(image)) not in taught}
        taught.update(new)
        lessons = [image for image in new.values() if not (self.check_views and check_view(image).objection())]
        if len(lessons) < len(new):
            warnings.warn("medtta learns nothing from a picture that is not an upright frontal chest", stacklevel=3)
        return lessons

    def _turn(self, inputs: Tensor) -> Turn:
        if inputs.ndim != 4:
            raise ValueError(f"expected a batch of shape (N, C, H, W), got {tuple(inputs.shape)}")
        known = each_image(inputs, "columns_first", None)[0] if self.columns_first is None else self.columns_first
        votes = self._upright_when_transposed
        for image in plain(inputs) if known is None and votes.total() < SAMPLE else ():
            votes.update(way for way in (False, True) if not check_view(Turn(way).undo(image)).objection())
        return Turn(votes[True] > votes[False] if known is None else bool(known))
