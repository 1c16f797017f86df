"""`AdaptiveInferer`: the runner, as a MONAI inferer."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from monai.data import MetaTensor
from monai.inferers import Inferer
from torch import Tensor, nn

from medtta.adaptation.base import SAMPLE, Outcome, State
from medtta.adaptation.trial import classes_by_trial
from medtta.anatomy.reference import load_reference
from medtta.engine.case import Case
from medtta.engine.judge import layers_of
from medtta.engine.runner import Prediction, Runner, Snapshot
from medtta.engine.sample import Sample, episode_of
from medtta.errors import MedttaError
from medtta.imaging.turns import Turn
from medtta.io.scanners import UNKNOWN
from medtta.models.frozen import private_copy
from medtta.models.identity import weights_hash
from medtta.models.outputs import plain_tensor
from medtta.models.upright import Upright
from medtta.plugin.context import METADATA_KEY, PredictionContext
from medtta.settings import Settings
from medtta.store.calibration import strictest_threshold
from medtta.store.state_file import ScannerState, read_description, read_tensors
from medtta.store.state_folder import HashOnly, StateFolder
from medtta.transforms.metadata import each_image

__all__ = ["AdaptiveInferer"]

TRIED = 4
"""How many pictures show what the channels of a network without names are."""


@dataclass
class _Scanner:
    name: str
    snapshot: Snapshot = field(default_factory=Snapshot)
    episode: Hashable = None
    outcome: Outcome | None = None
    revision: str = ""
    """Of its file in the state folder, when that was read."""


class AdaptiveInferer(Inferer):
    """Stands in for `SimpleInferer`, and adapts a copy of the network for each scanner. It returns logits.

    Scanners and studies come from `LoadRadiograph`'s metadata, or from the call's `scanners`.

    Args:
        method, episode, config: as for `medtta.adapt`.
        state: a `--state` folder. Each scanner starts from what it holds, and `save_state` writes to it.
        columns_first: whether pictures are transposed. By default `LoadRadiograph` says, or else the pictures do.
        sigmoid, lung_channels: short for the settings `model.activation` and `model.lung_channels`.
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
        state: str | Path | None = None,
        columns_first: bool | None = None,
        sigmoid: bool = False,
        lung_channels: Sequence[int] = (),
        check_views: bool = True,
    ) -> None:
        self.settings = Settings.load(config, method=method, episode=episode)
        self.model_settings = self.settings.model.overridden(sigmoid, lung_channels)
        self.columns_first, self.check_views = columns_first, check_views
        if state and self.settings.episode != "never":
            raise MedttaError(f"with episode {self.settings.episode}, no scanner's state is loaded or saved")
        self._folder = StateFolder(Path(state)) if state else None
        self._threshold = strictest_threshold(self.settings, self._folder)
        reference = load_reference(self.settings.reference)
        self._reference = reference.on(reference.device, mixed=self.settings.may_mix)
        self._folder_scanners = set[str]()
        self._upright_when_transposed = Counter[bool]()
        self._weights: list[Tensor] | None = None
        self._turn: Turn | None = None
        self._served: _Scanner | None = None
        self.reset()

    def __call__(self, inputs: Tensor, network: nn.Module, scanners: Sequence[str] | None = None) -> MetaTensor:
        turn, cases = self._cases(inputs, network)
        names = _scanner_names(inputs, scanners)
        groups = defaultdict(list)
        for index, (name, study) in enumerate(zip(names, each_image(inputs, "study_uid", ""), strict=True)):
            groups[name.casefold(), episode_of(self.settings.episode, study)].append(index)

        predicted, notes = [inputs] * len(inputs), [""] * len(inputs)
        for (_, episode), members in groups.items():
            batch = [cases[index] for index in members]
            with self._serving(names[members[0]], episode) as runner:
                runner.learn(batch)
                for index, made in zip(members, runner.predict(batch), strict=True):
                    predicted[index], notes[index] = made.logits, self._context(cases[index], made).as_text()

        output = MetaTensor(turn.apply(torch.cat(predicted)).contiguous())
        if isinstance(inputs, MetaTensor):
            # Invertd gives a prediction its input's metadata in place of its own.
            inputs.meta[METADATA_KEY] = [PredictionContext(self._runner.classes).as_text()] * len(inputs)
            output.copy_meta_from(inputs)
        else:
            output.affine, output.is_batch = output.affine.repeat(len(inputs), 1, 1), True
            output.applied_operations = [[] for _ in inputs]
        output.meta |= {"scanner": names, METADATA_KEY: notes, "columns_first": [turn.transpose] * len(inputs)}
        return output

    def fit(self, batches: Iterable[Tensor], network: nn.Module, scanners: Iterable[Sequence[str]] = ()) -> None:
        """Fit each scanner on a sample before segmenting anything, as `medtta adapt` does for `auto` and `adabn`.

        Without this they learn as pictures arrive, so the first ones are segmented by a less adapted model.

        Args:
            scanners: for each batch, its pictures' scanners.
        """
        samples: dict[str, tuple[str, Sample]] = {}
        offered: dict[str, list[int]] = defaultdict(list)
        named = iter(scanners)
        for inputs in batches:
            cases, names = self._cases(inputs, network)[1], _scanner_names(inputs, next(named, None))
            for name, case, key in zip(names, cases, each_image(inputs, "content_key", ""), strict=True):
                if self._runner.may_learn_from(case):
                    offered[name.casefold()].append(case.fingerprint)
                    samples.setdefault(name.casefold(), (name, Sample()))[1].offer(case, key or str(case.fingerprint))
        for name, sample in samples.values():
            with self._serving(name) as runner:
                runner.fit(sample.cases)
                if not runner.adapter.online:  # As in a folder run, the rest of these pictures changes nothing.
                    runner.never_learn_from(offered[name.casefold()])

    def outcomes(self) -> dict[str, Outcome]:
        """What was done for each scanner, by its name in lower case."""
        return {name: scanner.outcome for name, scanner in self._scanners.items() if scanner.outcome}

    def reset(self) -> None:
        """Forget every scanner. A state folder is left as it is."""
        self._scanners: dict[str, _Scanner] = {}

    def state_dict(self) -> dict[str, State]:
        return {name: scanner.snapshot.stored() for name, scanner in self._scanners.items()}

    def load_state_dict(self, states: Mapping[str, State]) -> None:
        self._weights = None
        self._scanners = {name: _Scanner(name, Snapshot.from_stored(state)) for name, state in states.items()}

    def save_state(self) -> None:
        """Write each scanner's state to the `state` folder, for later inferers and for `medtta adapt --state`."""
        if not self._folder:
            raise MedttaError("this inferer has no state folder; make it with `state=`")
        if not (served := [scanner for scanner in self._scanners.values() if scanner.outcome]):
            return
        with self._folder.claimed():
            self._folder.bind(self._model, self.settings.method)
            if changed := [it.name for it in served if self._folder.revision(it.name) != it.revision]:
                raise MedttaError(f"the saved state of {changed[0]} has changed since it was loaded; nothing was saved")
            for scanner in served:
                path = self._folder.file(scanner.name)
                state = read_description(path) if scanner.revision else ScannerState(scanner.name)
                state, is_folder = replace(state, **vars(scanner.outcome)), scanner.name in self._folder_scanners
                content = self._folder.content(scanner.name, state, scanner.snapshot.stored(), is_folder=is_folder)
                self._folder.save(scanner.name, content, is_folder=is_folder)
                scanner.revision = self._folder.revision(scanner.name)

    def _context(self, case: Case, made: Prediction) -> PredictionContext:
        runner, own = self._runner, self.settings.reference
        instability = runner.instabilities(layers_of(runner.classes, case, made.logits), made.views)
        judge, reference = runner.judge(self._threshold), str(own.absolute()) if own else None
        return PredictionContext(
            judge.classes, judge.rule, judge.takes_all_views, instability, reference, self.settings.may_mix
        )

    @contextmanager
    def _serving(self, name: str, episode: Hashable = None) -> Iterator[Runner]:
        """One runner serves all scanners, so memory holds their states but not a network each."""
        scanner = self._scanners.get(name.casefold())
        if scanner is None or scanner.episode != episode:
            scanner = self._scanners[name.casefold()] = self._start(name, episode)
        if scanner is not self._served:
            self._runner.load(scanner.snapshot)
        self._served, seen_before = None, len(self._runner.seen)
        yield self._runner
        self._served, scanner.outcome = scanner, self._runner.outcome()
        if len(self._runner.seen) > seen_before:
            scanner.snapshot = self._runner.snapshot()

    def _start(self, name: str, episode: Hashable) -> _Scanner:
        if self._folder and (revision := self._folder.revision(name)):
            return _Scanner(name, Snapshot.from_stored(read_tensors(self._folder.file(name))), revision=revision)
        return _Scanner(name, episode=episode)

    def _cases(self, inputs: Tensor, network: nn.Module) -> tuple[Turn, list[Case]]:
        """The batch laid upright, with the runner made ready for `network`."""
        if self._reference.device != inputs.device:
            self._reference = self._reference.on(inputs.device, self._reference.mixed)
        turn = self._find_turn(inputs)
        cases = [Case.of_input(image, self._reference) for image in turn.undo(plain_tensor(inputs))]
        # During training the network changes between validations, and a copy of the old one would be scored.
        # Only the values tell: fused optimisers and writes through `.data` leave no other trace.
        weights = [*network.parameters(), *network.buffers()]
        has_changed = self._weights is not None and not _all_equal(weights, self._weights)
        if has_changed:
            self.reset()
        if has_changed or self._weights is None or turn != self._turn:
            self._build_runner(network, turn, cases)
            self._weights, self._turn, self._served = [tensor.detach().clone() for tensor in weights], turn, None
        named = zip(*(each_image(inputs, key, "") for key in ("scanner", "scanner_is_folder")), strict=True)
        self._folder_scanners.update(name for name, is_folder in named if is_folder)
        if self.check_views and self.settings.method != "none" and any(case.examination.refusal for case in cases):
            warnings.warn("medtta learns nothing from a picture that is not an upright frontal chest", stacklevel=3)
        return turn, cases

    def _build_runner(self, network: nn.Module, turn: Turn, cases: Sequence[Case]) -> None:
        example = cases[0].image[None]
        with torch.inference_mode(False):
            network = private_copy(network)
            is_ready = isinstance(network, Upright) and turn == Turn()  # As `load_model` gives it
            said = self.model_settings.output, len(self.model_settings.classes)
            upright: Any = network if is_ready else Upright(network, turn, example.clone(), None, *said)
        mixed = self.settings.mixed_precision
        mixed = torch.is_autocast_enabled(example.device.type) if mixed is None else mixed

        anatomy = torch.stack([case.anatomy(both_views=False) for case in cases[:TRIED]])
        upright.classes = network.classes if isinstance(network, Upright) else None
        classes = classes_by_trial(
            upright, self.model_settings, torch.stack([it.image for it in cases[:TRIED]]), anatomy
        )
        self._runner = Runner(
            upright, classes, self.settings, self._reference, mixed=mixed, check_views=self.check_views
        )
        if self._folder:
            self._model = HashOnly(weights_hash(upright.network))
            with self._folder.claimed():
                self._folder.check(self._model, self.settings.method)

    def _find_turn(self, inputs: Tensor) -> Turn:
        if inputs.ndim != 4:
            raise ValueError(f"expected a batch of shape (N, C, H, W), got {tuple(inputs.shape)}")
        known = each_image(inputs, "columns_first", None)[0] if self.columns_first is None else self.columns_first
        if known is not None:
            return Turn(bool(known))
        votes = self._upright_when_transposed
        for image in plain_tensor(inputs) if votes.total() < SAMPLE else ():
            votes.update(it for it in (False, True) if not self._reference.examine(Turn(it).undo(image[:1])).refusal)
        return Turn(votes[True] > votes[False])


def _scanner_names(inputs: Tensor, given: Sequence[str] | None) -> list[str]:
    names = each_image(inputs, "scanner", UNKNOWN) if given is None else given
    if isinstance(names, str) or len(names) != len(inputs):
        raise ValueError(f"expected a scanner's name for each of a batch's {len(inputs)} pictures, got {names!r}")
    return list(names)


def _all_equal(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    return len(first) == len(second) and all(
        one.device == other.device and torch.equal(one, other) for one, other in zip(first, second, strict=True)
    )
