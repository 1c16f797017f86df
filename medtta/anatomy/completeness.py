"""Whether a radiograph shows both lungs whole: not cut off, whited out or partly hidden."""

from dataclasses import dataclass

import numpy as np

from medtta.imaging.sides import between, split_sides
from medtta.reasons import Reason, because

FLAT = 0.01
"""A row or column that varies less than this is a border, and no part of the exposure."""
NEAR = 0.008
"""How near to the edge, as a share of the picture, counts as touching it."""
TRIMMED = {"base": 0.4, "apex": 0.55, "outer side": 0.3}
"""The share of a lung's width or height along which it may touch an edge unnoted, as a costophrenic tip does."""
CUT = {"base": 0.47, "apex": 0.6, "outer side": 0.55}
"""Along more than this, the edge has cut through the body of the lung."""
WHITED_OUT = 0.3
"""A lung that stands out from the mediastinum less than this share of what the other does."""
SHORTEST = 0.65
"""Of the other lung's height. No training label is that short."""

Sides = tuple[np.ndarray, np.ndarray]  # The right lung and the left


@dataclass(frozen=True)
class Completeness:
    """What a picture doesn't show of its lungs."""

    cut_off: list[Reason]
    hidden: list[Reason]
    trimmed: str
    """Too little to matter to the mask."""
    has_both_walls: bool
    """Neither lung's outer side is trimmed, so the chest's width can be measured."""

    @property
    def faults(self) -> list[Reason]:
        return self.cut_off + self.hidden


def completeness_of(lungs: np.ndarray, grey: np.ndarray) -> Completeness:
    """The picture is of the lungs' size, and runs from 0 to 1."""
    sides = split_sides(lungs)
    contact = _edge_contact(sides, grey)
    cut, trimmed = _at_the_edge(contact, CUT), _at_the_edge(contact, TRIMMED)
    return Completeness(
        [because("cut_off", parts=cut)] * bool(cut),
        list(filter(None, [_whited_out(sides, grey), _shortened(sides)])),
        f"the picture's edge slightly trims {trimmed}" * bool(trimmed and not cut),
        all(it <= TRIMMED["outer side"] for it in contact["outer side"].values()),
    )


def _shortened(sides: Sides) -> Reason | None:
    """Which lung, if any, may go on behind a large effusion or a collapse."""
    right, left = (lung.any(1).sum() for lung in sides)
    reason = because("short_lung", side="right" if right < left else "left")
    return reason if 0 < min(right, left) < SHORTEST * max(right, left) else None


def _whited_out(sides: Sides, grey: np.ndarray) -> Reason | None:
    """Which lung, if any, is so dense that its outline can only have been guessed."""
    if not (mediastinum := between(*sides) & ~(sides[0] | sides[1])).any():
        return None
    middle = grey[mediastinum].mean()
    right, left = (middle - grey[lung].mean() for lung in sides)
    side = "right" if right < left else "left"
    return because("whited_out", side=side) if min(right, left) < WHITED_OUT * max(right, left) else None


def _at_the_edge(contact: dict[str, dict[str, float]], limits: dict[str, float]) -> str:
    """Which parts of the lungs touch the picture's edge along more than their limit."""
    parts = []
    for part, shares in contact.items():
        touching = [side for side, share in shares.items() if share > limits[part]]
        if len(touching) == 2:
            parts.append(f"the {'apices' if part == 'apex' else f'{part}s'} of both lungs")
        elif touching:
            parts.append(f"the {part} of the {touching[0]} lung")
    return " and ".join(parts)


def _edge_contact(sides: Sides, grey: np.ndarray) -> dict[str, dict[str, float]]:
    (top, bottom), (left, right) = (_exposed(grey.std(axis)) for axis in (1, 0))
    near = round(NEAR * len(grey))
    contact: dict[str, dict[str, float]] = {part: {} for part in CUT}
    for side, lung in zip(("right", "left"), sides, strict=True):
        if lung.any():
            outer = lung[:, : left + near + 1] if side == "right" else lung[:, right - near :]
            contact["base"][side] = lung[bottom - near :].any(0).sum() / lung.any(0).sum()
            contact["apex"][side] = lung[: top + near + 1].any(0).sum() / lung.any(0).sum()
            contact["outer side"][side] = outer.any(1).sum() / lung.any(1).sum()
    return contact


def _exposed(deviations: np.ndarray) -> tuple[int, int]:
    varied = np.flatnonzero(deviations > FLAT)
    return (int(varied[0]), int(varied[-1])) if len(varied) else (0, len(deviations) - 1)
