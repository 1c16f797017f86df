"""Why a mask of the lungs is doubtful, in terms that a reviewer can check. Sides are the patient's."""

import numpy as np
from scipy import ndimage

from medtta.anatomy.lung_evidence import Evidence, count_lungs
from medtta.imaging.sides import between, split_sides, two_largest, without_specks
from medtta.reasons import Reason, because

NOTICEABLE = 0.02
"""The share of the lungs' area that a patch must have to be named."""
MOST_CONTACT = 0.3
ZONES = ("apex", "middle zone", "base")
NO_PAIR = because("no_pair_of_lungs")


def implausibilities(evidence: Evidence) -> list[Reason]:
    """What rules a mask out, whatever else is known."""
    lungs, area = count_lungs(evidence.mask), evidence.mask.mean()
    if not lungs:
        return [because("no_lungs")]
    checks = (
        (because("one_lung"), lungs == 1),
        (because("merged_lungs"), lungs == 2 and _are_merged(evidence.mask)),
        (because("implausible_size", size="small"), area < 0.03),
        (because("implausible_size", size="large"), area > 0.75),
        (NO_PAIR, count_lungs(evidence.reference) < 2),
    )
    return [reason for reason, applies in checks if applies]


def doubts(evidence: Evidence) -> list[Reason]:
    """The largest patch of each kind, where it is large enough to see."""
    mask, reference = evidence.mask, evidence.reference
    if count_lungs(reference) < 2:
        return []
    sides = dict(zip(("right", "left"), split_sides(without_specks(reference)), strict=True))
    found = []
    if (patch := _largest_patch(reference & ~mask, reference)) is not None:
        found.append(because("missed_lung", place=_place(patch, sides)))
    if (patch := _largest_patch(mask & ~reference, reference)) is not None:
        is_between = between(*sides.values())[patch].mean() > 0.5
        where = "between the lungs" if is_between else f"beside the {_place(patch, sides)}"
        found.append(because("extra_lung", where=where))
    if (patch := _largest_patch(evidence.disputed, reference)) is not None:
        found.append(because("uncertain_outline", place=_place(patch, sides)))
    return found or [because("rough_outline" if evidence.disagreement > evidence.instability else "faint_lungs")]


def _are_merged(mask: np.ndarray) -> bool:
    """Lungs may touch in front of the trachea, but not along much of their height."""
    right, left = split_sides(mask)
    touching = (right[:, :-1] & left[:, 1:]).any(1)
    return bool(touching.sum() > MOST_CONTACT * mask.any(1).sum())


def _largest_patch(pixels: np.ndarray, lungs: np.ndarray) -> np.ndarray | None:
    """Slivers along an outline are no patch."""
    if np.count_nonzero(pixels) <= NOTICEABLE * np.count_nonzero(lungs):
        return None
    patches = two_largest(ndimage.binary_opening(pixels, np.ones((2, 2))))
    return patches[0] if patches and patches[0].sum() > NOTICEABLE * lungs.sum() else None


def _place(patch: np.ndarray, sides: dict[str, np.ndarray]) -> str:
    """The lung that is nearest to most of the patch, and the third of that lung's height which holds most of it."""
    right, left = (ndimage.distance_transform_edt(~lung) for lung in sides.values())
    side = "right" if (right < left)[patch].mean() > 0.5 else "left"
    top, bottom = np.flatnonzero(sides[side].any(1))[[0, -1]]
    rows = np.nonzero(patch & ((right < left) == (side == "right")))[0]
    shares = np.bincount(np.clip(3 * (rows - top) // (bottom - top + 1), 0, 2), minlength=3) / len(rows)
    return f"{side} {ZONES[shares.argmax()]}" if shares.max() > 0.5 else f"{side} lung"
