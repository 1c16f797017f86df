"""The reference: where the chest is in a radiograph, and what is lung, whichever model makes the mask."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from medtta.anatomy.completeness import Completeness, completeness_of
from medtta.anatomy.view_check import View, ViewHead, pool_features
from medtta.devices import mixed_precision
from medtta.errors import MedttaError
from medtta.imaging.field_of_view import FieldOfView
from medtta.imaging.framing import Frame
from medtta.imaging.geometry import onto_picture
from medtta.imaging.prior import threshold_prior
from medtta.imaging.ranges import unit_range
from medtta.imaging.sides import without_specks
from medtta.io.shrink import BUILT_IN_SIDE
from medtta.models.identity import have_same_weights
from medtta.models.loading import WEIGHTS, Model, load_model
from medtta.models.upright import Upright
from medtta.networks.reference import CLASSES
from medtta.reasons import Reason

SIZE = (BUILT_IN_SIDE, BUILT_IN_SIDE)
FRAME_GRID = 128
CONFIDENCE_VERSION = 6
"""Raised whenever confidences change, which ends the calibrations that were made with them."""
VISIBLE, WHOLE, HEART = range(3)
"""The channels of `Examination`: the lungs without and with the area behind the heart, and the heart."""
_READ = [CLASSES.index(it) for it in ("lung", "lung including behind the heart", "heart")]


@dataclass(frozen=True)
class Examination:
    """What the reference sees in one picture. Logits are (3, H, W), on the CPU, and cover the picture."""

    picture: Tensor
    view: View
    first_view: Tensor
    look_again: Callable[[], Tensor] | None
    heart_offset: float
    """How far the heart lies to the picture's right of the lungs' middle, as a share of their width."""
    is_whole: bool
    """The first view is of the whole picture, with no borders cut away."""

    @cached_property
    def second_view(self) -> Tensor:
        """Of the picture mirrored, and framed around the first view's lungs. Its mistakes are partly its own."""
        return self.first_view if self.refusal or not self.look_again else self.look_again()

    @property
    def logits(self) -> Tensor:
        return (self.first_view + self.second_view) / 2 if self.look_again else self.first_view

    @cached_property
    def first_view_only(self) -> Examination:
        """It saves a pass of the network."""
        return replace(self, look_again=None)

    @cached_property
    def completeness(self) -> Completeness:
        lungs = without_specks(self.logits[VISIBLE].numpy() > 0)
        return completeness_of(lungs, unit_range(F.adaptive_avg_pool2d(self.picture, lungs.shape))[0].numpy())

    @property
    def refusal(self) -> Reason | None:
        return self.view.refusal()

    def mask_of_size(self, shape: tuple[int, ...]) -> np.ndarray:
        return F.interpolate(self.first_view[None, [VISIBLE]], shape, mode="bilinear")[0, 0].numpy() > 0


class Reference:
    """The shipped network, or with `own` a user's model in its part. The view check is always the shipped one."""

    def __init__(self, shipped: Model, head: ViewHead, own: Model | None = None) -> None:
        self.network: Any = shipped.network.network
        self.head, self.own = head, own
        self.name = f"{CONFIDENCE_VERSION}-{(own or shipped).hash}"
        self.device, self.mixed = torch.device("cpu"), False
        self._on_each_device = {self.device: (self.network, head, own)}

    def is_network(self, network: nn.Module) -> bool:
        """Whether a network to adapt, perhaps wrapped, has the reference's own weights."""
        inner = network.network if isinstance(network, Upright) else network
        own = self.own.network.network if self.own else self.network
        return type(inner) is type(own) and have_same_weights(inner, own)

    def on(self, device: torch.device, mixed: bool = False) -> Reference:
        if device not in self._on_each_device:
            with torch.inference_mode(False):
                network, head, own = copy.deepcopy((self.network, self.head, self.own))
                if own:
                    own.network.to(device)
                self._on_each_device[device] = network.to(device), head.to(device), own
        moved = copy.copy(self)
        moved.network, moved.head, moved.own = self._on_each_device[device]
        moved.device, moved.mixed = device, mixed
        return moved

    @torch.no_grad()
    def examine(self, picture: Tensor) -> Examination:
        """One (1, H, W) picture, rows first, of any size and range."""
        picture = picture.detach().float().nan_to_num(0, 0, 0)
        part = FieldOfView.of(picture)
        exposed = part.cut(picture)[None]
        features, logits = self._segment(exposed)
        with mixed_precision(self.device, enabled=False):
            chances = self.head(pool_features(features))[0].tolist()
        view = View(chances if picture.amax() > picture.amin() else ())
        look_again = partial(self._second_view, exposed, logits, part)
        offset = _offset(logits[0, HEART] > 0, logits[0, WHOLE] > 0)
        return Examination(picture, view, part.restore(logits[0]), look_again, offset, part.is_whole)

    @torch.no_grad()
    def _second_view(self, exposed: Tensor, first: Tensor, part: FieldOfView) -> Tensor:
        frame = frame_of(first)
        framed = frame.cut(exposed)
        if self.own:  # It may never have seen a mirror image.
            return part.restore(frame.paste(self._segment(framed)[1])[0])
        return part.restore(frame.paste(self._segment(framed.flip(-1))[1].flip(-1))[0])

    def _segment(self, pictures: Tensor) -> tuple[list[Tensor], Tensor]:
        """The encoder's features, and the logits at `SIZE`."""
        inputs = reference_input(pictures.to(self.device))
        with mixed_precision(self.device, self.mixed):
            features = self.network.encode(inputs)
            logits = self.network.decode(features, guide=inputs[:, 1:])
        found = F.interpolate(logits[:, _READ], SIZE, mode="bilinear").cpu()
        if self.own:
            found[:, [VISIBLE, WHOLE]] = self._own_lung_logit(self.own, pictures[0, 0])
        return features, found

    def _own_lung_logit(self, own: Model, picture: Tensor) -> Tensor:
        image, placement = own.preprocessing(255 * unit_range(picture).cpu().numpy(), (400 / max(picture.shape),) * 2)
        logit = own.classes.mask_logit(own.network(image[None].to(self.device))).cpu()
        return F.interpolate(onto_picture(logit, placement, SIZE), SIZE, mode="bilinear")


def frame_of(anatomy: Tensor) -> Frame:
    """Around the lungs of the reference's (1, C, H, W) logits."""
    return Frame.around(torch.from_numpy(coarse_lungs(anatomy)))


def coarse_lungs(anatomy: Tensor) -> np.ndarray:
    step = max(min(anatomy.shape[-2:]) // FRAME_GRID, 1)
    return without_specks(anatomy[0, WHOLE, ::step, ::step].cpu().numpy() > 0)


def reference_input(pictures: Tensor) -> Tensor:
    """As the shipped bundle's preprocessing makes it."""
    images = unit_range(F.adaptive_avg_pool2d(pictures, SIZE))
    return torch.cat([images, threshold_prior(images)], 1)


def _offset(heart: Tensor, lungs: Tensor) -> float:
    if not (heart.any() and lungs.any()):
        return 0.0
    first, last = lungs.any(0).nonzero()[[0, -1], 0]
    return float((heart.nonzero()[:, 1].float().mean() - (first + last) / 2) / (last - first + 1))


def load_reference(own: Path | None = None, trusted: bool = False) -> Reference:
    with torch.inference_mode(False):
        if not own:
            return _default_reference()
        if not (model := load_model(own, trust_model=trusted)).classes.has_lungs:
            raise MedttaError(f"the model {own} has no lung class, so it can't be the `reference` setting")
        return Reference(*_shipped(), model)


@cache
def _default_reference() -> Reference:
    return Reference(*_shipped())


def _shipped() -> tuple[Model, ViewHead]:
    with torch.random.fork_rng(devices=[]):  # Initialising weights would draw from the caller's random stream.
        head = ViewHead()
    head.load_state_dict(safetensors.torch.load_file(WEIGHTS / "view_check.safetensors"))
    return load_model(), head.eval().requires_grad_(False)
