"""Labels that tools export as text: polygons and run lengths. They are drawn only when they are read."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from skimage import draw

from medtta.errors import Unreadable
from medtta.io.labels.values import Segment, solidity
from medtta.io.limits import check_shape
from medtta.io.pictures import open_picture

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Polygon:
    corners: Any
    """x and y in turn, from the picture's top left corner."""

    def paint(self, mask: np.ndarray) -> None:
        x, y = np.asarray(self.corners, float).reshape(-1, 2).T - 0.5  # A pixel is inside if its centre is.
        mask[draw.polygon(y, x, mask.shape)] = True


def box(left: float, top: float, right: float, bottom: float) -> Polygon:
    return Polygon([left, top, right, top, right, bottom, left, bottom])


def ellipse(x: float, y: float, across: float, down: float) -> Polygon:
    angles = np.linspace(0, 2 * np.pi, 90, endpoint=False)
    return Polygon(np.stack([x + across * np.cos(angles), y + down * np.sin(angles)], 1))


@dataclass(frozen=True)
class Counts:
    """The lengths of runs that are unmarked and marked in turn. CVAT's fill a box row by row, and COCO's go down."""

    counts: Sequence[int] | str
    place: tuple[int, int, int, int] | None = None
    """Of CVAT's box: top, left, height and width."""

    def paint(self, mask: np.ndarray) -> None:
        counts = _coco_counts(self.counts) if isinstance(self.counts, str) else self.counts
        top, left, height, width = self.place or (0, 0, *mask.shape)
        part = mask[top : top + height, left : left + width]
        if sum(counts) != part.size or min(counts) < 0:
            raise Unreadable(f"its run lengths add up to {sum(counts)} pixels, not {part.size}")
        part |= np.repeat(np.arange(len(counts)) % 2 == 1, counts).reshape(part.shape, order="C" if self.place else "F")


def _coco_counts(text: str) -> list[int]:
    """Each is signed, in digits of five bits with the lowest first. From the fourth on, it adds to the last but one."""
    counts, value, shift = list[int](), 0, 0
    for digit in (ord(it) - 48 for it in text):
        value, shift = value + (digit % 32 << shift), shift + 5
        if digit < 32:
            value -= (digit >= 16) << shift
            counts.append(value + (counts[-2] if len(counts) > 2 else 0))
            value = shift = 0
    return counts


@dataclass(frozen=True)
class Runs:
    """Pairs of a start, counted from 1, and a length. SIIM's have the gap after the last run in place of a start."""

    text: str
    order: Literal["rows", "columns"]

    def paint(self, mask: np.ndarray) -> None:
        numbers = np.array(self.text.split(), np.int64)
        if len(numbers) % 2 or (numbers < 0).any():
            raise Unreadable("its run lengths are not pairs of a start and a length")
        starts, lengths = numbers[::2] - 1, numbers[1::2]
        if (starts[1:] < (starts + lengths)[:-1]).any():
            starts = np.cumsum(numbers)[::2]
        steps = np.zeros(mask.size + 1, np.int8)
        if fits := starts[0] >= 0 and starts[-1] + lengths[-1] <= mask.size:
            np.add.at(steps, np.concatenate([starts, starts + lengths]), np.repeat([1, -1], len(starts)))
        own = (steps.cumsum()[:-1] > 0).reshape(mask.shape, order="C" if self.order == "rows" else "F")
        if not fits or (own.sum() > 100 and solidity(own) < 0.1):  # Of a wrong width or order, they make stripes.
            raise Unreadable(
                f"its run lengths make no shape along the {self.order} of {mask.shape[1]} x {mask.shape[0]} pixels; "
                "give the table the columns Height, Width and Order (rows or columns)"
            )
        mask |= own


@dataclass(frozen=True)
class Patch:
    """labelme's mask: a PNG in base 64, and where it lies."""

    png: str
    top: int
    left: int

    def paint(self, mask: np.ndarray) -> None:
        patch = np.asarray(open_picture(io.BytesIO(base64.b64decode(self.png))).convert("L")) > 0
        part = mask[self.top :, self.left :][: patch.shape[0], : patch.shape[1]]
        part |= patch[: part.shape[0], : part.shape[1]]


@dataclass(frozen=True)
class Unknown:
    """A kind of mark that isn't drawn here. Leaving it out would make a wrong label."""

    kind: str

    def paint(self, _: np.ndarray) -> None:
        raise Unreadable(f"it has a {self.kind}, which medtta doesn't draw; export the labels as masks")


Mark = Polygon | Counts | Runs | Patch | Unknown


@dataclass(frozen=True)
class Drawing:
    """One picture's classes. A class without marks was looked for, and not found."""

    format: str
    shape: Shape | None
    classes: dict[str, list[Mark]] = field(default_factory=dict)

    def segments(self, usual_shape: Shape) -> list[Segment]:
        check_shape(*(shape := self.shape or usual_shape))
        segments = [(name, np.zeros(shape, bool)) for name in self.classes or [""]]
        for name, mask in segments:
            for mark in self.classes.get(name, ()):
                mark.paint(mask)
        return segments
