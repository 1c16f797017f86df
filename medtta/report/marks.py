"""Where on the picture each reason for a flag is to be seen."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import ndimage

from medtta.abstention.trust import Verdict
from medtta.io.thumbnail import resized
from medtta.reasons import UNDER_THRESHOLD, Reason

GRID = 96
EDGE, MARGIN = 4, 3
"""In cells of `GRID`."""


def marks(
    verdict: Verdict, mask: np.ndarray, classes: Mapping[str, np.ndarray], layers: Mapping[str, np.ndarray]
) -> list[dict[str, Any]]:
    """Each reason's `class` and `text`, and a `box` from 0 to 1: left, top, right, bottom. From upright logits."""
    found = []
    worst_first = sorted(verdict.by_class.items(), key=lambda it: verdict.reasons[:1] != it[1][:1])
    for name, reasons in worst_first:
        for reason in (it for it in reasons if it in verdict.reasons and it.code not in UNDER_THRESHOLD):
            own = {
                key: resized(it, (GRID, GRID)) > 0
                for key, it in {**layers, "mask": mask, "class": classes.get(name, mask)}.items()
            }
            for region in _regions(reason, own):
                rows, columns = np.nonzero(region)
                box = np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]) + MARGIN * np.array(
                    [-1, -1, 1, 1]
                )
                found.append(
                    {"class": name, "text": str(reason), "box": (box.clip(0.3, GRID - 0.5) / GRID).round(3).tolist()}
                )
    return found


def _regions(reason: Reason, own: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    mask = own["mask"]
    reference, heart = own.get("reference", mask), own.get("heart", own["class"])
    inner = np.pad(np.ones((GRID - 2 * EDGE,) * 2, bool), EDGE)
    named = " ".join(map(str, reason.parameters.values())).split()
    on_right = np.arange(GRID) < (np.nonzero(reference)[1].mean() if reference.any() else GRID / 2)
    side = True if ("right" in named) == ("left" in named) else on_right if "right" in named else ~on_right
    match reason.code:
        case "cut_off":
            return _largest(reference & ~inner & side, 2 if side is True else 1)
        case "whited_out" | "short_lung":
            return [it for it in [(reference | mask).any(1)[:, None] & (reference | mask).any(0) & side] if it.any()]
        case "missed_lung" | "one_lung" | "no_lungs":
            return _largest(_thick(reference & ~mask & side))
        case "extra_lung" | "merged_lungs":
            return _largest(_thick(mask & ~reference & side))
        case "uncertain_outline":
            return _largest(_thick(own["uncertain"] & side))
        case "heart_differs":
            return _largest(_thick(own["class"] ^ heart))
        case "faint_heart" | "wrong_side" | "unsure" | "unsteady":
            return _largest(own["class"], 2)
    return []


def _thick(region: np.ndarray) -> np.ndarray:
    """Without the thin rims by which any two outlines differ, unless that is all there is."""
    return opened if (opened := ndimage.binary_opening(region)).any() else region


def _largest(region: np.ndarray, count: int = 1) -> list[np.ndarray]:
    parts, found = ndimage.label(region)
    sizes = np.bincount(parts.ravel(), minlength=found + 1)[1:]
    return [parts == it + 1 for it in np.argsort(-sizes)[:count]]
