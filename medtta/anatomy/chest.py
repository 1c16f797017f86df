"""Where the chest lies in a picture, and how it leans."""

import math
from statistics import linear_regression

import numpy as np
from torch import Tensor

from medtta.anatomy.reference import coarse_lungs, frame_of
from medtta.imaging.framing import Frame
from medtta.imaging.input_transform import Chest

MOST_TILT = 0.35
USUAL_HEIGHT = 0.92
"""Of the lungs, over their width. A shallow breath shortens them, and leaves the bones as they were."""
WALL_STRIPS = np.linspace(0.1, 0.7, 13)
"""Down the lungs' height. Below these, the diaphragm is at another level on each side."""


def chest_of(anatomy: Tensor) -> Chest:
    """From the reference's (1, C, H, W) logits. Without a plausible pair of lungs, the whole picture."""
    if frame_of(anatomy) == Frame():
        return Chest()
    lungs = coarse_lungs(anatomy)
    y, x = ((2 * places + 1) / side - 1 for places, side in zip(np.nonzero(lungs), lungs.shape, strict=True))
    tilt = 0.0
    for _ in range(3):
        tilt = float(np.clip(tilt + _lean(*_turned(x, y, tilt)), -MOST_TILT, MOST_TILT))
    across, down = _turned(x, y, tilt)
    x, y = _turned((across.min() + across.max()) / 2, (down.min() + down.max()) / 2, -tilt)
    half_width, half_height = np.ptp(across) / 2, np.ptp(down) / 2
    return Chest(float(x), float(y), float(half_width), math.sqrt(half_height * USUAL_HEIGHT * half_width), tilt)


def _turned(x: np.ndarray, y: np.ndarray, angle: float) -> tuple[np.ndarray, np.ndarray]:
    return math.cos(angle) * x - math.sin(angle) * y, math.sin(angle) * x + math.cos(angle) * y


def _lean(x: np.ndarray, y: np.ndarray) -> float:
    """The angle of the line that runs midway between the chest's walls."""
    strips = np.digitize((y - y.min()) / np.ptp(y), WALL_STRIPS)
    middles = [
        (y[inside].mean(), (x[inside].min() + x[inside].max()) / 2)
        for inside in (strips == strip for strip in range(1, len(WALL_STRIPS)))
        if inside.any()
    ]
    return math.atan(linear_regression(*zip(*middles, strict=True)).slope) if len(middles) > 3 else 0.0
