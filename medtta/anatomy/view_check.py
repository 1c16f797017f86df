"""Is this an upright frontal chest? A small head on the reference's encoder answers from the pixels alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from medtta.imaging.turns import Turn
from medtta.networks.convnext import ATTO_WIDTHS
from medtta.reasons import Reason, because

SURE = 0.7
VERY_SURE = 0.95
"""To overrule a header, or to put a picture right."""
GRID = 4
MEMBERS = 5

_TURNS = {
    Turn(): "",
    Turn(flips=(-2,)): "upside down",
    Turn(transpose=True): "rotated or transposed",
    Turn(transpose=True, flips=(-2,)): "rotated or transposed",
}


@dataclass(frozen=True)
class Pose:
    """How a frontal chest lies in its file, up to a mirror image."""

    turn: Turn = Turn()
    """What lays it upright."""
    negative: bool = False

    def put_right(self, picture: Any) -> Any:
        upright = self.turn.apply(picture)
        return upright.max() + upright.min() - upright if self.negative else upright

    @property
    def fault(self) -> str:
        turn = _TURNS.get(self.turn, _TURNS.get(self.turn.mirrored()))
        return " and ".join(filter(None, [turn, "a negative" * self.negative]))

    @property
    def note(self) -> str:
        return f"the picture was {self.fault}, and was put right to segment it" if self.fault else ""


POSES = [Pose(turn, negative) for negative in (False, True) for turn in _TURNS]


@dataclass(frozen=True)
class View:
    chances: Sequence[float] = ()
    """Of a frontal chest in each of `POSES`, and last of anything else. None for a blank picture."""

    @property
    def correction(self) -> Pose | None:
        """The pose that the picture surely has, if that isn't upright."""
        return next((pose for pose, it in zip(POSES[1:], self.chances[1:], strict=False) if it >= VERY_SURE), None)

    def refusal(self, header_disagrees: bool = False) -> Reason | None:
        """Why no mask of this picture can be trusted; None for an upright frontal chest."""
        if not self.chances:
            return because("blank")
        if self.chances[0] >= (VERY_SURE if header_disagrees else SURE):
            return None
        return because("turned", how=self.correction.fault) if self.correction else because("not_a_frontal_chest")


class ViewHead(nn.Module):
    """An ensemble. Its members agree on what they were trained on, and differ on much that they have never seen."""

    def __init__(self) -> None:
        super().__init__()
        self.members = nn.ModuleList(_member() for _ in range(MEMBERS))

    def forward(self, pooled: Tensor) -> Tensor:
        """The probabilities of a frontal chest in each of `POSES`, and of anything else."""
        return torch.stack([member(pooled).softmax(1) for member in self.members]).mean(0)


def _member() -> nn.Module:
    channels = sum(ATTO_WIDTHS[1:])
    return nn.Sequential(
        nn.BatchNorm2d(channels),
        nn.Dropout2d(0.1),
        nn.Conv2d(channels, 32, 1),
        nn.GELU(),
        nn.Flatten(),
        nn.Dropout(0.2),
        nn.Linear(32 * GRID**2, 64),
        nn.GELU(),
        nn.Linear(64, len(POSES) + 1),
    )


def pool_features(features: Sequence[Tensor]) -> Tensor:
    """The encoder's last three stages, on a coarse grid."""
    normalised = (F.layer_norm(level.float().movedim(1, -1), level.shape[1:2]).movedim(-1, 1) for level in features[1:])
    return torch.cat([F.adaptive_avg_pool2d(level, GRID) for level in normalised], 1)
