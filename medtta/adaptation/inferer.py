"""`AdaptiveInferer`: the command line's adaptation, as a MONAI inferer."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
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
from medtta.networks.loading import Upright
from medtta.networks.outputs import Head, plain
from medtta.settings import Settings
from medtta.transforms.metadata import each_image

__all__ = ["AdaptiveInferer"]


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
        self._source: tuple[nn.Module, int] | None = None
        self.reset()

    def __call__(self, inputs: Tensor, network: nn.Module, scanners: Sequence[str] | None = None) -> MetaTensor:
        turn = self._turn(inputs)
        images, studies = turn.undo(plain(inputs)), each_image(inputs, "study_uid", "")
        scanners = list(scanners or each_image(inputs, "scanner", UNKNOWN))
        groups = defaultdict(list)
        for index, (scanner, study) in enumerate(zip(scanners, studies, strict=True)):
            episode = {"image": object(), "study": study or object()}.get(self.settings.episode)
            groups[scanner, episode].append(index)

        predicted: dict[int, Tensor] = {}
        for (scanner, episode), members in groups.items():
            adapter, key = self._adapter(scanner, network, turn), scanner.casefold()
            if self._episodes.setdefault(key, episode) != episode:
                self._episodes[key], self._taught[key] = episode, set()
                adapter.reset()
            if (adapter.online or adapter.wants_more) and (lessons := self._lessons(key, images[members])):
                adapter.learn(torch.stack(lessons))
            predicted |= dict(zip(members, adapter.predict(images[members]), strict=True))

        logits = torch.stack([predicted[index] for index in range(len(inputs))])
        output = MetaTensor(turn.apply(logits).contiguous())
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
            turn = self._turn(inputs)
            for scanner, image in zip(each_image(inputs, "scanner", UNKNOWN), turn.undo(plain(inputs)), strict=True):
                self._adapter(scanner, network, turn)
                sample = samples[scanner.casefold()]
                sample |= distinct(self._lessons(scanner.casefold(), image[None]))
                if len(sample) > SAMPLE:
                    del sample[max(sample)]
        for key, sample in samples.items():
            self.adapters[key].fit(sample.values())

    def outcomes(self) -> dict[str, Outcome]:
        """What was done for each scanner, by its name in lower case."""
        return {scanner: adapter.outcome() for scanner, adapter in self.adapters.items()}

    def reset(self) -> None:
        """Forget every scanner."""
        self.adapters: dict[str, Adapter] = {}
        self._loaded: dict[str, State] = {}
        self._taught: dict[str, set[int]] = defaultdict(set)
        self._episodes: dict[str, object] = {}

    def state_dict(self) -> dict[str, State]:
        return self._loaded | {scanner: adapter.state() for scanner, adapter in self.adapters.items()}

    def load_state_dict(self, states: Mapping[str, State]) -> None:
        self.reset()
        self._loaded, self._source = dict(states), None

    def _adapter(self, scanner: str, network: nn.Module, turn: Turn) -> Adapter:
        # During training the network changes between validations, and a copy of the old one would be scored.
        version = sum(tensor._version for tensor in chain(network.parameters(), network.buffers()))
        if self._source not in (None, (network, version)):
            self.reset()
        self._source, key = (network, version), scanner.casefold()
        if key not in self.adapters:
            self.adapters[key] = make_adapter(Upright(network, turn), self.head, self.settings)
            self.adapters[key].load_state(self._loaded.pop(key, {}))
        for module in self.adapters[key].networks():
            module.turn = turn  # type: ignore[assignment]
        return self.adapters[key]

    def _lessons(self, key: str, images: Tensor) -> list[Tensor]:
        new = {mark: image for image in images if (mark := fingerprint(image)) not in self._taught[key]}
        self._taught[key].update(new)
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
