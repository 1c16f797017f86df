"""Other views of a picture: the same lungs, framed differently."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional as F


@dataclass(frozen=True)
class Framing:
    """A black margin around the picture, as a share of its side, and perhaps a mirror."""

    margin: float = 0.0
    mirror: bool = False

    def through(self, predict: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
        """What `predict` makes of this view, back on the picture's own grid."""
        size = images.shape[-2:]
        top, left = (round(self.margin * side) for side in size)
        if self.margin:
            black = images.amin((2, 3), keepdim=True)
            inner = F.interpolate(images - black, (size[0] - 2 * top, size[1] - 2 * left), mode="bilinear")
            images = F.pad(inner, (left, left, top, top)) + black
        logits = predict(images.flip(-1)).flip(-1) if self.mirror else predict(images)
        if self.margin:
            logits = F.interpolate(logits[..., top : size[0] - top, left : size[1] - left], size, mode="bilinear")
        return logits


WHOLE, SHIFTED, MIRRORED = Framing(), Framing(margin=0.055), Framing(margin=0.028, mirror=True)
