"""A card's picture: the radiograph, small, with each class outlined."""

import base64
import io
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from PIL import Image, ImageDraw

from medtta.io.outlines import as_script, from_script, mask_outline

SIDE = 384
COLOURS = ((255, 176, 0), (86, 180, 233), (204, 121, 167), (0, 200, 140), (240, 228, 66), (170, 150, 255))
"""Of the classes, in turn: Okabe and Ito's palette, but for its vermilion, which marks what needs a look."""
FLAGGED = (255, 92, 26)
_DATA = "data:image/jpeg;base64,"


def thumbnail(
    grey: Image.Image, classes: Iterable[tuple[int, np.ndarray]], boxes: Iterable[Sequence[float]] = ()
) -> bytes:
    """Each class is its place among them, and upright values of any size that are over 0 inside it."""
    picture = np.array(grey.convert("RGB"))
    for place, values in classes:
        picture[_edge(resized(values, grey.size))] = COLOURS[place % len(COLOURS)]
    draw = ImageDraw.Draw(image := Image.fromarray(picture))
    for box in boxes:
        draw.rounded_rectangle((np.tile(grey.size, 2) * np.array(box)).tolist(), 8, outline=FLAGGED, width=3)
    return jpeg(image)


def redrawn(script: bytes, classes: Mapping[str, np.ndarray], names: Sequence[str], as_thumbnail: bool) -> bytes:
    """The viewer's script, or its thumbnail, with a person's upright masks of some of the classes `names`."""
    view = from_script(script)
    if not as_thumbnail:
        outlines = {name: mask_outline(it, SIDE) for name, it in classes.items()}
        return as_script(view | {"classes": outlines, "outlines": view["outlines"] | {"mask": None}, "marks": []})
    grey = from_address(view["picture"])
    step = max(min(next(iter(classes.values())).shape) // (2 * SIDE), 1)
    return thumbnail(grey, [(names.index(name), it[::step, ::step] - np.float32(0.5)) for name, it in classes.items()])


def as_address(grey: Image.Image) -> str:
    return _DATA + base64.b64encode(jpeg(grey)).decode()


def from_address(address: str) -> Image.Image:
    return Image.open(io.BytesIO(base64.b64decode(address.removeprefix(_DATA))))


def _edge(logit: np.ndarray) -> np.ndarray:
    """The pixels on either side of the outline. scikit-image's `find_boundaries` takes 16 times as long."""
    mask = np.pad(logit > 0, 1, mode="edge")
    centre = mask[1:-1, 1:-1]
    return (
        (centre ^ mask[2:, 1:-1]) | (centre ^ mask[:-2, 1:-1]) | (centre ^ mask[1:-1, 2:]) | (centre ^ mask[1:-1, :-2])
    )


def resized(values: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return np.asarray(Image.fromarray(values).resize(size, Image.Resampling.BILINEAR))


def jpeg(picture: Image.Image) -> bytes:
    content = io.BytesIO()
    picture.save(content, "JPEG", quality=80, subsampling=0)
    return content.getvalue()
