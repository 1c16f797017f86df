"""Several classes' masks as one picture of their numbers, and a person's correction of the lungs among them."""

from collections.abc import Collection, Sequence

import numpy as np

from medtta.anatomy.names import side_of
from medtta.imaging.sides import assign_to_nearest, full_size_sides
from medtta.imaging.turns import Turn


def as_labelmap(masks: Sequence[np.ndarray], beneath: Collection[int] = ()) -> np.ndarray:
    """Numbered from 1. Where classes overlap, the smaller shows; but any other shows over those `beneath`."""
    labelmap = np.zeros(masks[0].shape, np.uint8)
    for index in sorted(range(len(masks)), key=lambda index: (index not in beneath, -np.count_nonzero(masks[index]))):
        np.copyto(labelmap, index + 1, where=masks[index])
    return labelmap


def named_masks(
    mask: np.ndarray, labelmap: np.ndarray | None, names: Sequence[str], lungs: Sequence[int]
) -> list[tuple[str, np.ndarray]]:
    """Each class by its name. `lungs` are the numbers of those that are lung; a sole one is whole in `mask`."""
    if labelmap is None:
        return [("lungs", mask)]
    return [(name, mask if [number] == list(lungs) else labelmap == number) for number, name in enumerate(names, 1)]


def with_other_lungs(
    masks: Sequence[np.ndarray], lung_names: dict[int, str], lungs: np.ndarray, turn: Turn, beside: Collection[int] = ()
) -> list[np.ndarray]:
    """`masks`, with `lungs` in place of those whose index is in `lung_names`. Those `beside` give way to added lung."""
    old = [masks[index] for index in lung_names]
    added = lungs & ~np.logical_or.reduce(old)
    if len(old) == 1 or not added.any():
        nearest = [added] * len(old)
    elif sorted(rights := [side_of(name) == "right" for name in lung_names.values()]) == [False, True]:
        # The model may have missed a whole lung, so its own sides won't do.
        nearest = [turn.undo(side) for side in full_size_sides(turn.apply(lungs))][:: 1 if rights[0] else -1]
    else:
        nearest = assign_to_nearest(lungs, old)
    new = {index: (was & lungs) | (near & added) for index, was, near in zip(lung_names, old, nearest, strict=True)}
    return [
        new[index] if index in new else mask & ~added if index in beside else mask for index, mask in enumerate(masks)
    ]
