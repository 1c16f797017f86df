"""What every method shares: a private copy of the network, and a state that can be saved, loaded and reset."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from medtta.adaptation.optimizers import OptimizerState
from medtta.devices import runs_mixed
from medtta.models.frozen import frozen_copy
from medtta.models.outputs import OutputClasses, main_output, plain_tensor
from medtta.models.upright import Upright
from medtta.settings.section import Section

SAMPLE = 32
"""How many of a scanner's radiographs the methods that fit, then apply, learn from."""

CHANGE = "change/"
"""Before the name of a tensor that is stored as its difference from the source model's."""

State = dict[str, Tensor]
Anatomy = Sequence[Tensor] | Tensor
"""The reference's logits on each picture's grid, for a method that uses them. Without them it runs the reference."""


@dataclass(frozen=True)
class Outcome:
    adapted: bool
    account: str
    """What was done and why, in a sentence or two."""
    radiographs: int = 0
    """How many were learned from."""


class Adapter:
    """The method `none`, and the base of the others. An adapter serves one scanner.

    Args:
        network: any 2D segmentation network. It is copied, never changed.
        settings: the method's settings; keyword arguments override them.
        classes: what the output channels mean. A network from `load_model` brings its own.
        mixed: let `auto` or `tent` learn in bfloat16, where the hardware has it. `AutoAdapter` does by default.

    Example:
        >>> adapter = EntropyAdapter(network, learning_rate=1e-3)
        >>> logits = adapter(images)  # Learn from the batch, then predict it
    """

    settings_type: ClassVar[type[Section]] = Section
    online: ClassVar[bool] = False
    """Learns from every picture in turn, instead of from a sample first."""
    changes_network: ClassVar[bool] = False
    """Its `forward` is not the source model's."""
    uses_reference: ClassVar[bool] = False
    learns_mixed: ClassVar[bool] = False
    """Its Dice has been measured to be the same in bfloat16."""

    def __init__(
        self,
        network: nn.Module,
        settings: Section | Mapping[str, Any] | None = None,
        *,
        classes: OutputClasses | None = None,
        seed: int = 0,
        mixed: bool = False,
        **overrides: Any,
    ) -> None:
        self.settings: Any = self.settings_type.load(settings, **overrides)
        classes = classes or (network.classes if isinstance(network, Upright) else None)
        self.classes, self.knows_classes, self.seed = classes or OutputClasses(), classes is not None, seed
        self._is_mixed: bool | None = None if mixed and self.learns_mixed else False
        self.optimizer_state: OptimizerState = {}
        self.on_step: Callable[[int, int], object] = lambda *_: None
        """Called during a long fit with the steps just taken, and how many that part of it has."""
        self._live: State = {}
        self._start: State = {}
        self._trained: State = {}
        self._rounded = set[str]()
        with learning():
            self.network = frozen_copy(network)
            self.pictures = self.track("pictures", torch.zeros((), dtype=torch.long))
            self.steps = self.track("steps", torch.zeros((), dtype=torch.long))
            self.prepare()

    def __call__(self, images: Tensor) -> Tensor:
        self.learn(images)
        return self.predict(images)

    def learn(self, images: Tensor, anatomy: Anatomy = ()) -> None:
        """Adapt to a batch (N, C, H, W). This works under `no_grad` and `inference_mode` too."""
        with learning():
            self.update(plain_tensor(images).detach().clone())

    def fit(self, sample: Iterable[Tensor], anatomy: Anatomy = ()) -> None:
        """Adapt to a scanner's sample of (C, H, W) pictures. Their order and any repeats make no difference."""
        for place in distinct(sample := list(sample)):
            self.learn(sample[place][None])

    @torch.no_grad()
    def predict(self, images: Tensor, anatomy: Anatomy = (), unadapted: Tensor | None = None) -> Tensor:
        """The network's logits, with the state frozen. `unadapted` is the source model's, where the caller has it."""
        return self.forward(plain_tensor(images)) if unadapted is None or self.changes_network else unadapted

    def pseudo_labels(self, image: Tensor, anatomy: Anatomy = ()) -> Tensor:
        """The class probabilities that a plain copy of the network should learn for a batch of one."""
        return self.classes.probabilities(self.predict(image, anatomy))

    @torch.no_grad()
    def is_mixed(self, images: Tensor) -> bool:
        """Whether it learns in bfloat16."""
        if self._is_mixed is None:
            self._is_mixed = runs_mixed(self.forward, images)
        return self._is_mixed

    @property
    def wants_more(self) -> bool:
        return False

    @property
    def has_tuned_weights(self) -> bool:
        """Weights that were tuned in bfloat16 predict in it too."""
        return bool(self.steps)

    @property
    def lacks_fit(self) -> bool:
        """Whether a part of it has seen no picture, as when its state is from a release without that part."""
        return False

    def outcome(self) -> Outcome:
        return Outcome(*self.summary(), int(self.pictures))

    def state(self) -> State:
        """All that differs from a new adapter. It holds no pixels."""
        changed = {name: live for name, live in self._live.items() if not torch.equal(live, self._start[name])}
        for name in changed.keys() & self._rounded:
            if torch.equal(self._start[name] + (change := self._change(name)), changed[name]):
                del changed[name]
                changed[CHANGE + name] = change
        for name, parameter in self._trained.items():
            slots = self.optimizer_state.get(parameter, {})
            changed |= {f"optimizer/{name}/{slot}": value for slot, value in slots.items()}
        return {
            name: value.detach().cpu().clone(memory_format=torch.contiguous_format) for name, value in changed.items()
        }

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        with torch.inference_mode(False), torch.no_grad():
            for name, live in self._live.items():
                live.copy_(state.get(name, self._start[name]))
                if CHANGE + name in state:
                    live.add_(state[CHANGE + name].to(live.device))
            self._rounded = {name.removeprefix(CHANGE) for name in state if name.startswith(CHANGE)}
            self.optimizer_state.clear()
            for key, value in state.items():
                kind, name, slot = (key + "//").split("/")[:3]
                if kind == "optimizer" and (parameter := self._trained.get(name)) is not None:
                    # Fused Adam pairs values by their place in memory, so a slot must be laid out as its weight is.
                    like = parameter if value.ndim else parameter.new_empty((), dtype=value.dtype)
                    self.optimizer_state.setdefault(parameter, {})[slot] = torch.empty_like(like).copy_(value)

    def reset(self) -> None:
        """Back to the source model, bit for bit."""
        self.load_state({})

    # What a method overrides and uses

    def prepare(self) -> None:
        """Make the network adaptable, and `track` whatever will change."""

    def update(self, images: Tensor) -> None:
        """One round of learning, with gradients on."""

    def summary(self) -> tuple[bool, str]:
        """Whether the model is adapted, and how."""
        if type(self) is Adapter:
            return False, "Not adapted: the method is none."
        has_changed = bool(self.state())
        return has_changed, f"Adapted by {type(self).__name__}." if has_changed else "Not adapted: nothing has changed."

    def forward(self, images: Tensor) -> Tensor:
        return main_output(self.network(images), images.shape[-2:])

    def track(self, name: str, live: Tensor) -> Tensor:
        """Make a tensor, which must only be changed in place, part of the state."""
        self._live[name], self._start[name] = live, live.detach().clone()
        return live

    def register_parameters(self, parameters: Mapping[str, Tensor]) -> None:
        self._trained |= {name: self.track(name, value.requires_grad_()) for name, value in parameters.items()}

    @torch.no_grad()
    def round_changes(self, names: Iterable[str]) -> None:
        """To half precision, so that a state holds them exactly in half the space."""
        self._rounded = set(names)
        for name in self._rounded:
            self._live[name].copy_(self._start[name] + self._change(name))

    def _change(self, name: str) -> Tensor:
        return (self._live[name] - self._start[name]).half()

    @property
    def unfrozen(self) -> State:
        return {name: value for name, value in self._trained.items() if value.requires_grad}

    def gradients(self, loss: Tensor) -> list[Tensor] | None:
        """Of `loss` for the trained parameters, also left in `.grad`. None if they are zero or not finite."""
        parameters = list(self.unfrozen.values())
        for parameter, gradient in zip(
            parameters, torch.autograd.grad(loss, parameters, materialize_grads=True), strict=True
        ):
            parameter.grad = gradient.contiguous()
        found = [parameter.grad for parameter in parameters if parameter.grad is not None]
        return found if 0 < torch.nn.utils.get_total_norm(found) < torch.inf else None

    def generator(self, pictures: Tensor | None = None) -> torch.Generator:
        """Random draws that follow from a count of pictures in the state, so that a resumed stream repeats them."""
        return torch.Generator().manual_seed(
            self.seed * 1_000_003 + int(self.pictures if pictures is None else pictures)
        )


@contextmanager
def learning() -> Iterator[None]:
    """Gradients on and full precision, whatever the caller has set."""
    with torch.inference_mode(False), torch.enable_grad(), ExitStack() as autocasts:
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            autocasts.enter_context(torch.autocast(device, enabled=False))
        yield


def fingerprint(image: Tensor) -> int:
    """The same for two copies of a picture, whatever their headers. Never zero."""
    return int.from_bytes(hashlib.sha256(image.detach().float().cpu().contiguous().numpy().data).digest()[:7]) + 1


def distinct(images: Sequence[Tensor]) -> list[int]:
    """The place of each picture, once, in an order that follows from their pixels."""
    return [place for _, place in sorted({fingerprint(image): place for place, image in enumerate(images)}.items())]
