"""Laying a label on its radiograph's pixel grid."""

import numpy as np
from PIL import Image

from medtta.errors import Unreadable
from medtta.io.grid import Grid

Shape = tuple[int, ...]

PARALLEL = 0.99


class WrongSize(Unreadable):
    """Nothing in the label says how it lies on the radiograph."""


def lay_on(mask: np.ndarray, own: Grid | None, shape: Shape, grid: Grid, corner: Shape | None = None) -> np.ndarray:
    """`mask` on the radiograph's `grid` of `shape`.

    Args:
        own: the label's grid, if its file has one.
        corner: the row and column of its first pixel, if its file says so outright.
    """
    if own is not None and not _says_nothing(own):
        mask, own = _turned(mask, own, grid)
    if mask.shape == shape:
        return mask
    if own is not None and corner is None:
        corner = _corner(own, grid, mask.shape, shape)
    if corner is not None and min(corner) >= 0 and (np.add(corner, mask.shape) <= shape).all():
        whole = np.zeros(shape, bool)
        whole[corner[0] :, corner[1] :][: mask.shape[0], : mask.shape[1]] = mask
        return whole
    if _covers(mask.shape, own, shape, grid):
        return (
            np.asarray(Image.fromarray(mask * np.uint8(255)).resize((shape[1], shape[0]), Image.Resampling.BILINEAR))
            > 127
        )
    hint = "; is it transposed?" if _covers(mask.shape[::-1], None, shape, grid) else ""
    raise WrongSize(f"it is {mask.shape[1]} x {mask.shape[0]}, not {shape[1]} x {shape[0]}{hint}")


def _says_nothing(own: Grid) -> bool:
    """An array saved with nibabel gets RAS axes from the origin, whatever it shows."""
    steps = np.array([own.across, own.down])
    return not np.any(own.origin) and np.array_equal(np.sign(steps), [[-1, 0, 0], [0, -1, 0]])


def _turned(mask: np.ndarray, own: Grid, grid: Grid) -> tuple[np.ndarray, Grid | None]:
    """With its axes along the radiograph's. A label in another plane was placed by no rule that is known here."""
    origin, steps = np.array(own.origin), np.array([own.down, own.across])
    cosines = _unit(steps) @ _unit(np.array([grid.down, grid.across])).T
    if abs(cosines[0, 1]) > PARALLEL:
        mask, steps, cosines = mask.T, steps[::-1], cosines[::-1]
    if np.abs(cosines.diagonal()).min() <= PARALLEL:
        return mask, None
    for axis in np.flatnonzero(cosines.diagonal() < 0).tolist():
        origin = origin + (mask.shape[axis] - 1) * steps[axis]
        mask, steps[axis] = np.flip(mask, axis), -steps[axis]
    return mask, Grid(origin.tolist(), steps[1].tolist(), steps[0].tolist())


def _corner(own: Grid, grid: Grid, size: Shape, shape: Shape) -> Shape | None:
    """Of a label that is cropped: it has the radiograph's spacing, and starts on one of its pixels."""
    steps = np.array([grid.down, grid.across])
    place = np.linalg.lstsq(steps.T, np.subtract(own.origin, grid.origin))[0]
    if not np.allclose(own.spacing, grid.spacing, rtol=0.002) or np.abs(place - place.round()).max() > 0.1:
        return None
    # At the origin with unit spacing, a file says nothing of where it lies.
    return None if not place.round().any() and own.spacing == (1, 1) else tuple(place.round().astype(int).tolist())


def _covers(size: Shape, own: Grid | None, shape: Shape, grid: Grid) -> bool:
    """Whether a label of another resolution shows the whole radiograph."""
    if own is not None and own.spacing != (1, 1) and grid.spacing != (1, 1):
        return bool(np.allclose(np.multiply(size, own.spacing), np.multiply(shape, grid.spacing), rtol=0.01))
    scale = size[0] / shape[0]
    return abs(shape[1] * scale - size[1]) <= max(1, scale)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
