"""What the viewer draws, as a script: a page that is opened from disk can load nothing else."""

import json
from typing import Any

import numpy as np
from contourpy import contour_generator

UNITS = 10_000
"""An outline's coordinates run from 0 to this, across and down the upright picture."""
_START, _END = "medtta.loaded(", ");\n"


def outline(values: np.ndarray, level: float = 0.0, every: int = 1) -> str:
    """Where (H, W) values cross `level`, as an SVG path, with only one in `every` of its points."""
    rows, columns = (np.flatnonzero((values > level).any(axis)) for axis in (1, 0))
    if not len(rows):
        return ""
    top, left = max(rows[0] - 1, 0), max(columns[0] - 1, 0)  # Tracing only the part that holds any is twice as fast.
    padded = np.pad(values[top : rows[-1] + 2, left : columns[-1] + 2].astype(float), 1, constant_values=level - 0.5)
    scale, paths = UNITS / np.array(values.shape[::-1]), []
    for line in contour_generator(z=padded, line_type="Separate").lines(level):
        points = (np.asarray(line)[: -1 : every if len(line) > 24 else 1] + np.array([left, top]) - 0.5) * scale
        paths.append(f"M{' '.join(map(str, points.round().astype(int).ravel().tolist()))}Z")
    return "".join(paths)


def mask_outline(mask: np.ndarray, side: int) -> str:
    """Of a mask that is sampled at no less than `side` pixels."""
    step = max(min(mask.shape) // side, 1)
    rows, columns = (((np.arange(it // step) + 0.5) * it / (it // step)).astype(int) for it in mask.shape)
    return outline(mask[rows][:, columns], 0.5)


def filled(path: str, shape: tuple[int, ...]) -> np.ndarray:
    """The reverse of `outline`: the pixels whose centres have an odd number of its edges to their left."""
    crossings, rows = np.zeros((shape[0], shape[1] + 1), np.uint8), np.arange(shape[0]) + 0.5
    for part in filter(None, path.replace("M", "").split("Z")):
        x, y = (np.array(part.split(), float).reshape(-1, 2) * shape[::-1] / UNITS).T
        to_x, to_y = np.roll(x, -1), np.roll(y, -1)
        row, edge = np.nonzero((y <= rows[:, None]) != (to_y <= rows[:, None]))
        columns = x[edge] + (to_x - x)[edge] * (rows[row] - y[edge]) / (to_y - y)[edge]
        np.add.at(crossings, (row, columns.round().clip(0, shape[1]).astype(int)), 1)
    return crossings.cumsum(1, np.uint8)[:, :-1] % 2 == 1


def as_script(view: dict[str, Any]) -> bytes:
    return f"{_START}{json.dumps(view, separators=(',', ':'))}{_END}".encode()


def from_script(content: bytes) -> dict[str, Any]:
    return json.loads(content.decode().removeprefix(_START).removesuffix(_END))
