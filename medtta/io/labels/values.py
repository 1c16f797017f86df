"""From a label's values to its classes, and from those to the lungs."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
from PIL import Image, ImageOps
from scipy import ndimage
from skimage.morphology import convex_hull_image

from medtta.anatomy.names import names_lung
from medtta.errors import Unreadable
from medtta.imaging.sides import two_largest

Segment = tuple[str, np.ndarray]  # A name, which may be empty, and a mask

MOST_CLASSES = 16
SOLID = 0.5
"""A class has at least this share of its pixels away from its edge. A blurred edge's grey levels have none."""
PAINT_CHROMA = 40
VOID = "void"


class Unclear(Unreadable):
    """Only the label's author can say what its values mean."""


def picture_label(stored: Image.Image) -> np.ndarray:
    """One value a pixel, wherever the picture keeps its paint: grey, colour, palette or transparency."""
    image = ImageOps.exif_transpose(stored)
    if image.mode in ("1", "L", "F") or image.mode.startswith("I"):
        return np.nan_to_num(np.array(image, np.uint8 if image.mode == "1" else None), copy=False)
    rgba = np.asarray(image.convert("RGBA"))
    colour, alpha = rgba[..., :3], rgba[..., 3]
    if image.mode == "P" and np.ptp(colour.max(-1)) < PAINT_CHROMA:  # Class numbers, with no palette to speak of
        return np.asarray(image)
    if alpha.min() < alpha.max() / 2 and not _is_clear_border(colour, alpha):
        return (alpha > alpha.max() / 2) * np.maximum(_hues(colour), 1)
    hues = _hues(colour)
    if not hues.any():
        return colour.max(-1) * (alpha > 0)
    is_white, is_black = colour.min(-1) > 255 - PAINT_CHROMA, colour.max(-1) < PAINT_CHROMA
    on_black = is_black.mean() > 0.4 and ((hues > 0) | is_white | is_black).mean() > 0.97  # Not on a radiograph
    return np.where(is_white & on_black, hues.max() + 1, hues)


def _is_clear_border(colour: np.ndarray, alpha: np.ndarray) -> bool:
    """Whether the opaque part is itself a mask, black and painted, and not all paint."""
    brightness = colour[alpha > alpha.max() / 2].max(-1)
    return bool(0.1 < (brightness < PAINT_CHROMA).mean() < 0.95)


def _hues(colour: np.ndarray) -> np.ndarray:
    """0 for grey, and a number for each of 12 hues. A blurred edge is cut at half of its paint's chroma."""
    chroma = np.ptp(colour, axis=-1)
    hues = np.zeros(chroma.shape, np.uint8)
    if chroma.max() >= PAINT_CHROMA:
        sectors = np.rint(np.asarray(Image.fromarray(colour).convert("HSV"))[..., 0] / 255 * 12) % 12 + 1
        for sector in np.unique(sectors[chroma >= PAINT_CHROMA]):
            own = (sectors == sector) & (chroma >= PAINT_CHROMA / 2)
            hues[own & (chroma > np.median(chroma[own]) / 2)] = sector
    return hues


def split_classes(values: np.ndarray) -> list[Segment]:
    """Each class of a label map, named by its number. Soft edges and probabilities are cut at half their peak."""
    step = max(min(values.shape) // 512, 1)
    coarse = values[::step, ::step]
    levels, counts = np.unique(coarse, return_counts=True)
    if len(levels) <= 2 and levels[0] == 0:
        return [(f"{levels[-1]:g}", values != 0)]
    if _has_void_outline(coarse, levels):
        return [(VOID if level == levels[-1] else f"{level:g}", values == level) for level in levels if level]
    common = levels[(levels != 0) & (counts > 0.002 * coarse.size)]
    solid = [level for level in common if solidity(coarse == level) > SOLID] if len(common) <= MOST_CLASSES else []
    peak = float(values.max())
    grey = (coarse > 0.1 * peak) & (coarse < 0.9 * peak) & ~np.isin(coarse, solid)
    if grey.mean() > 0.3:
        raise Unreadable("it is a picture of many greys, such as a radiograph, and no mask")
    is_exact = len(levels) <= MOST_CLASSES and (peak <= MOST_CLASSES or np.isin(levels, [0, *solid]).all())
    if (
        not is_exact
        and peak > MOST_CLASSES
        and any(1 <= level <= 0.05 * peak for level in solid)
        and 0 in levels
        and len(levels) <= MOST_CLASSES
    ):
        raise Unclear(f"its values {', '.join(f'{it:g}' for it in levels)} may be classes or a soft edge")
    if is_exact and (values.dtype.kind != "f" or peak > 1):
        return [(f"{level:g}", values == level) for level in levels if level] or [("", values != 0)]
    if len(solid := [level for level in solid if level > 0.1 * peak]) < 2 or min(solid) > 0.9 * peak:
        return [("", values > peak / 2)]
    edges = np.convolve([0, *solid], [0.5, 0.5], "valid")  # Several classes with soft edges: the nearest level.
    nearest = np.digitize(values, edges)
    return [("", nearest == number) for number in range(1, len(solid) + 1)]


def _has_void_outline(values: np.ndarray, levels: np.ndarray) -> bool:
    """As in Pascal VOC and Cityscapes: class numbers, and 255 around their edges for what belongs to none."""
    if len(levels) < 3 or levels[-1] != 255 or levels[-2] > MOST_CLASSES:
        return False
    classes = (values != 0) & (values != 255)
    return bool((values[ndimage.binary_dilation(classes) & ~classes] == 255).mean() > 0.3)


def solidity(mask: np.ndarray) -> float:
    inner = mask[1:-1, 1:-1] & mask[:-2, 1:-1] & mask[2:, 1:-1] & mask[1:-1, :-2] & mask[1:-1, 2:]
    return np.count_nonzero(inner) / np.count_nonzero(mask)


def choose_lungs(segments: Sequence[Segment]) -> np.ndarray:
    """The segments that are named as lungs; or without such names, those that are shaped and placed like them."""
    named = [mask for name, mask in segments if names_lung(name)]
    if named or len(segments) == 1:
        return np.logical_or.reduce(named or [segments[0][1]])
    step = max(min(segments[0][1].shape) // 128, 1)
    coarse = {index: small for index, (_, mask) in enumerate(segments) if (small := mask[::step, ::step]).any()}
    chosen = _lung_classes(coarse) if len(coarse) > 1 else list(coarse) or [0]
    return np.logical_or.reduce([segments[index][1] for index in chosen])


def _lung_classes(classes: dict[int, np.ndarray]) -> list[int]:
    if len(classes) > MOST_CLASSES:
        raise Unclear(f"it has {len(classes)} classes, and none is named as a lung")
    pairs = {(index,): two_largest(mask) for index, mask in classes.items()}
    pairs |= {(one, other): [classes[one], classes[other]] for one, other in combinations(classes, 2)}  # type: ignore[misc]
    spans = {indices: _span_side_by_side(*parts) for indices, parts in pairs.items() if len(parts) == 2}
    unclear = Unclear(f"it has {len(classes)} classes, and neither names nor shapes tell which are lung")
    if not any(spans.values()):
        raise unclear
    chosen = list(best := max(spans, key=spans.__getitem__))
    hulls = convex_hull_image(pairs[best][0]) | convex_hull_image(pairs[best][1])
    first, second = sorted(np.nonzero(lung)[1].mean() for lung in pairs[best])
    for index, mask in classes.items():
        if index in best:
            continue
        if hulls[mask].mean() > 0.85:  # A finding inside a lung
            chosen.append(index)
        elif _is_part_of_a_lung(mask, first, second, area=hulls.sum()):
            raise unclear
    return chosen


def _span_side_by_side(first: np.ndarray, second: np.ndarray) -> float:
    """How well two parts pass for lungs: the rows that they share, times their distance. 0 if one covers the other."""
    shared_columns = (first.any(0) & second.any(0)).sum() / min(first.any(0).sum(), second.any(0).sum())
    distance = abs(np.nonzero(first)[1].mean() - np.nonzero(second)[1].mean())
    return float((first.any(1) & second.any(1)).sum() * distance) if shared_columns < 0.3 else 0.0


def _is_part_of_a_lung(mask: np.ndarray, first_column: float, second_column: float, area: float) -> bool:
    """Whether a class may be a lobe or a zone: large, and not central as the heart is."""
    offset = [abs(np.nonzero(part)[1].mean() - (first_column + second_column) / 2) for part in two_largest(mask)]
    return bool(mask.sum() > 0.25 * area and min(offset) > 0.35 * (second_column - first_column))
