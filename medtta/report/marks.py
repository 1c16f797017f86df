"""Where on the picture each reason for a flag is to be seen."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import ndimage

from medtta.abstention.trust import Verdict
from medtta.imaging.measurements import box_of
from medtta.imaging.sides import largest_parts
from medtta.io.thumbnail import resized
from medtta.reasons import UNDER_THRESHOLD, Reason

GRID = 96
EDGE, MARGIN = 4, 3
"""In cells of `GRID`."""


def marks(
    verdict: Verdict, mask: np.ndarray, classes: Mapping[str, np.ndarray], layers: Mapping[str, np.ndarray]
) -> list[dict[str, Any]]:
    """Each reason's `class` and `text`, and a `box` from 0 to 1: left, top, right, bottom. The worst come first.

    The arrays are upright logits.
    """
    shown = [
        (name, reason)
        for name, reasons in sorted(verdict.by_class.items(), key=lambda it: verdict.reasons[:1] != it[1][:1])
        for reason in reasons
        if reason in verdict.reasons and reason.code not in UNDER_THRESHOLD
    ]
    coarse = {name: _coarse(it) for name, it in {**layers, "mask": mask}.items() if shown}
    return [
        {"class": name, "text": str(reason), "box": _box_around(region)}
        for name, reason in shown
        for region in _regions(reason, coarse | {"class": _coarse(classes.get(name, mask))})
    ]


def _coarse(logit: np.ndarray) -> np.ndarray:
    return resized(logit, (GRID, GRID)) > 0


def _box_around(region: np.ndarray) -> list[float]:
    box = np.array(box_of(region)) + MARGIN * np.array([-1, -1, 1, 1])
    return (box.clip(0.3, GRID - 0.5) / GRID).round(3).tolist()


def _regions(reason: Reason, own: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    mask = own["mask"]
    reference, heart = own.get("reference", mask), own.get("heart", own["class"])
    inner = np.pad(np.ones((GRID - 2 * EDGE,) * 2, bool), EDGE)
    named = " ".join(map(str, reason.parameters.values())).split()
    on_right = np.arange(GRID) < (np.nonzero(reference)[1].mean() if reference.any() else GRID / 2)
    side = True if ("right" in named) == ("left" in named) else on_right if "right" in named else ~on_right
    match reason.code:
        case "cut_off":
            return largest_parts(reference & ~inner & side, 2 if side is True else 1)
        case "whited_out" | "short_lung":
            return [it for it in [(reference | mask).any(1)[:, None] & (reference | mask).any(0) & side] if it.any()]
        case "missed_lung" | "one_lung" | "no_lungs":
            return largest_parts(_thick(reference & ~mask & side))
        case "extra_lung" | "merged_lungs":
            return largest_parts(_thick(mask & ~reference & side))
        case "uncertain_outline":
            return largest_parts(_thick(own["uncertain"] & side))
        case "heart_differs":
            return largest_parts(_thick(own["class"] ^ heart))
        case "faint_heart" | "wrong_side" | "unsure" | "unsteady":
            return largest_parts(own["class"], 2)
    return []


def _thick(region: np.ndarray) -> np.ndarray:
    """Without the thin rims by which any two outlines differ, unless that is all there is."""
    return opened if (opened := ndimage.binary_opening(region)).any() else region
