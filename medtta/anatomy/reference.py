"""The reference: where the chest is in a radiograph, and what is lung, whichever model makes the mask."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from medtta.anatomy.completeness import missing_parts, whited_out
from medtta.anatomy.post_processing import two_lungs
from medtta.anatomy.view_check import View, ViewHead, pool_features
from medtta.devices import mixed_precision
from medtta.imaging.field_of_view import FieldOfView
from medtta.imaging.framing import Frame
from medtta.imaging.geometry import put_back
from medtta.imaging.prior import threshold_prior
from medtta.imaging.ranges import unit_range
from medtta.models.identity import weights_hash
from medtta.models.loading import WEIGHTS, Model, load_model
from medtta.models.upright import Upright
from medtta.networks.reference import HEART, LEFT, LUNG, RIGHT, WHOLE_LUNG

SIZE = (256, 256)
CONFIDENCE_VERSION = 2
"""Raised whenever confidences change, which ends the calibrations that were made with them."""
_MIRRORED_CLASSES = [LUNG, LEFT, RIGHT, HEART, WHOLE_LUNG]


@dataclass(frozen=True)
class Findings:
    """What the reference sees in one picture. Logits are (classes, H, W), on the CPU, and cover the picture."""

    picture: Tensor
    view: View
    first_view: Tensor
    look_again: Callable[[], Tensor]

    @cached_property
    def second_view(self) -> Tensor:
        """Of the picture mirrored, and framed around the first view's lungs. Its mistakes are partly its own."""
        return self.first_view if self.refusal else self.look_again()

    @cached_property
    def logits(self) -> Tensor:
        return (self.first_view + self.second_view) / 2

    @cached_property
    def unseen_parts(self) -> list[str]:
        """What the picture doesn't show of the lungs, in words."""
        lungs = two_lungs(self.logits[LUNG] > 0).numpy()
        return list(filter(None, [missing_parts(lungs, self.picture), whited_out(lungs, self.picture)]))

    @property
    def refusal(self) -> str:
        return self.view.refusal()

    @property
    def heart_offset(self) -> float:
        """How far the heart lies to the picture's right of the lungs' middle, as a share of their width."""
        heart, lungs = ((self.first_view[channel] > 0).sum(0) for channel in (HEART, WHOLE_LUNG))
        if not (heart.any() and lungs.any()):
            return 0.0
        columns = lungs.nonzero()[:, 0]
        centre = (heart * torch.arange(len(heart))).sum() / heart.sum()
        return float((centre - (columns[0] + columns[-1]) / 2) / (columns[-1] - columns[0] + 1))


class Reference:
    """The shipped network, or with `own` a user's model in its part. The view check is always the shipped one."""

    def __init__(self, shipped: Model, head: ViewHead, own: Model | None = None) -> None:
        self.network: Any = shipped.network.network
        self.head, self.own = head, own
        self.name = f"{CONFIDENCE_VERSION}-{(own or shipped).hash}"
        self.device, self.mixed = torch.device("cpu"), False

    def is_network(self, network: nn.Module) -> bool:
        """Whether a network to adapt, perhaps wrapped, has the reference's own weights."""
        inner = network.network if isinstance(network, Upright) else network
        own = self.own.network.network if self.own else self.network
        return type(inner) is type(own) and weights_hash(inner) == weights_hash(own)

    def on(self, device: torch.device, mixed: bool = False) -> "Reference":
        with torch.inference_mode(False):
            moved = copy.copy(self) if device == self.device else copy.deepcopy(self)
            for module in (moved.network, moved.head, *([moved.own.network] if moved.own else [])):
                module.to(device)
        moved.device, moved.mixed = device, mixed
        return moved

    @torch.no_grad()
    def examine(self, picture: Tensor) -> Findings:
        """One (1, H, W) picture, rows first, of any size and range."""
        picture = picture.detach().float().nan_to_num(0, 0, 0)
        part = FieldOfView.of(picture)
        exposed = part.cut(picture)[None]
        features, logits = self._segment(exposed)
        with mixed_precision(self.device, enabled=False):
            chances = self.head(pool_features(features))[0].tolist()
        view = View(chances if picture.amax() > picture.amin() else ())
        return Findings(picture, view, part.restore(logits[0]), partial(self._second_view, exposed, logits, part))

    @torch.no_grad()
    def _second_view(self, exposed: Tensor, first: Tensor, part: FieldOfView) -> Tensor:
        frame = Frame.around(two_lungs(first[0, WHOLE_LUNG, ::2, ::2] > 0))
        framed = frame.cut(exposed)
        if self.own:  # It may never have seen a mirror image.
            return part.restore(frame.paste(self._segment(framed)[1])[0])
        return part.restore(frame.paste(self._segment(framed.flip(-1))[1].flip(-1)[:, _MIRRORED_CLASSES])[0])

    def _segment(self, pictures: Tensor) -> tuple[list[Tensor], Tensor]:
        """The encoder's features, and the logits at `SIZE`."""
        inputs = reference_input(pictures.to(self.device))
        with mixed_precision(self.device, self.mixed):
            features = self.network.encode(inputs)
            logits = self.network.decode(features, guide=inputs[:, 1:])
        logits = F.interpolate(logits, SIZE, mode="bilinear").cpu()
        if self.own:
            logits[:, [LUNG, WHOLE_LUNG]] = self._own_lung_logit(self.own, pictures[0, 0])
        return features, logits

    def _own_lung_logit(self, own: Model, picture: Tensor) -> Tensor:
        image, placement = own.preprocessing(255 * unit_range(picture).cpu().numpy(), (400 / max(picture.shape),) * 2)
        logit = own.classes.lung_logit(own.network(image[None].to(self.device))).cpu()
        return F.interpolate(put_back(logit, placement, SIZE), SIZE, mode="bilinear")


def reference_input(pictures: Tensor) -> Tensor:
    """As the shipped bundle's preprocessing makes it."""
    images = unit_range(F.adaptive_avg_pool2d(pictures, SIZE))
    return torch.cat([images, threshold_prior(images)], 1).contiguous(memory_format=torch.channels_last)


def load_reference(own: Path | None = None, trusted: bool = False) -> Reference:
    with torch.inference_mode(False):
        return Reference(*_shipped(), load_model(own, trust_model=trusted)) if own else _default_reference()


@cache
def _default_reference() -> Reference:
    return Reference(*_shipped())


def _shipped() -> tuple[Model, ViewHead]:
    with torch.random.fork_rng(devices=[]):  # Initialising weights would draw from the caller's random stream.
        head = ViewHead()
    head.load_state_dict(safetensors.torch.load_file(WEIGHTS / "view_check.safetensors"))
    return load_model(), head.eval().requires_grad_(False)
