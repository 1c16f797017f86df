"""A reviewer's strokes, painted on a mask at its own size."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
from PIL import Image, ImageDraw
from pydantic import BaseModel, Field

from medtta.imaging.turns import Turn

Place = Annotated[float, Field(ge=-2, le=3)]


class Stroke(BaseModel):
    """Places run from 0 to 1, across and down the upright picture. The radius is a share of its height."""

    erase: bool
    radius: float = Field(gt=0, le=0.5)
    points: list[tuple[Place, Place]] = Field(min_length=1)


def painted(mask: np.ndarray, strokes: Sequence[Stroke], turn: Turn) -> np.ndarray:
    picture = Image.fromarray(np.ascontiguousarray(turn.apply(mask)).view(np.uint8)).copy()
    draw = ImageDraw.Draw(picture)
    for stroke in strokes:
        radius, value = stroke.radius * picture.height, int(not stroke.erase)
        points = [(x * picture.width - 0.5, y * picture.height - 0.5) for x, y in stroke.points]
        draw.line(points, value, round(2 * radius))
        for point in points:
            draw.circle(point, radius, value)
    return np.ascontiguousarray(turn.undo(np.asarray(picture) > 0))
