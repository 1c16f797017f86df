"""Drawn pictures that look enough like radiographs to try the product on. None comes from a person."""

from functools import lru_cache

import numpy as np
from scipy import ndimage

Shape = tuple[int, int]


def chest(seed: int, shape: Shape = (256, 256)) -> tuple[np.ndarray, np.ndarray]:
    """A frontal chest from 0 to 1, and its lungs without the heart."""
    image, lungs = _drawn_chest(seed, tuple(shape))
    return image.copy(), lungs.copy()


@lru_cache(32)  # Each loading of a model, and each setting that `check` tries, asks for the same few.
def _drawn_chest(seed: int, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    y, x = canvas(rng, shape)
    side, left = np.abs(x), x > 0  # The patient's left is on the picture's right.
    width, apex, base = rng.uniform(0.62, 0.72), rng.uniform(-0.76, -0.68), rng.uniform(0.22, 0.42)

    wall = width * np.clip((y - apex) / 1.15, 0, 1) ** 0.2 * (0.72 + 0.28 * np.tanh(2.2 * (y - apex)))
    dome = base + 0.06 * left + 1.5 * (side - 0.3) ** 2
    mediastinum = (
        0.085 + 0.03 * np.exp(-(((y + 0.36) / 0.08) ** 2)) * left + 0.16 * np.exp(-(y - apex) / 0.04).clip(0, 9)
    )
    heart = 1 - np.hypot((x - 0.1) / rng.uniform(0.25, 0.31), (y - base + 0.06) / 0.4)
    depth = np.minimum.reduce([wall - side, dome - y, side - mediastinum, y - apex])
    lungs = np.minimum(depth, -0.3 * heart)

    trunk = soft(np.minimum(width + 0.17 - side, y + 0.93 - 0.22 * side), 0.03)
    body = np.maximum.reduce([trunk, soft(0.24 - side, 0.03), 0.8 * soft(0.17 - np.abs(y + 0.52), 0.04)])
    image = body * (0.8 - 0.2 * side**2 + 0.08 * y)
    image -= soft(depth, 0.005) * (0.27 + 0.13 * np.tanh(np.maximum(depth, 0) / 0.07)) * (1 - soft(heart, 0.015))
    image += 0.05 * soft(0.075 - side, 0.015) * (1 + 0.2 * np.cos(42 * y))  # Spine
    image -= 0.14 * soft(0.025 - side, 0.008) * soft(-0.35 - y, 0.05)  # Trachea
    in_cage = soft(wall + 0.04 - side, 0.012) * soft(dome + 0.1 - y, 0.06) * soft(side - 0.08, 0.02)
    image += 0.06 * soft(heart, 0.03)
    image += (
        0.07 * (1 - 0.7 * soft(heart, 0.03)) * in_cage * soft(np.cos(41 * (y - 0.9 * (side - 0.2) ** 2)) - 0.25, 0.2)
    )  # Ribs
    image += 0.07 * soft(0.03 - np.abs(wall + 0.025 - side), 0.01) * soft(base + 0.3 - y, 0.1) * soft(y - apex, 0.02)
    image += 0.09 * soft(0.024 - np.abs(y + 0.5 + 0.26 * side), 0.008) * soft(0.32 - np.abs(side - 0.42), 0.02)
    hila = np.exp(-((side - 0.16) ** 2 / 0.03 + (y + 0.05) ** 2 / 0.08))
    image += soft(lungs, 0.02) * (0.1 * hila + (0.012 + 0.03 * hila) * texture(rng, shape, 0.006))
    return exposed(rng, image), lungs > 0


def lateral_chest(seed: int, shape: Shape = (256, 256)) -> np.ndarray:
    """A chest from the side: one lung field, with the spine behind it."""
    rng = np.random.default_rng(seed)
    y, x = canvas(rng, shape)
    x = x * rng.choice([-1, 1])
    field = np.minimum(1 - np.hypot(x / 0.55, np.minimum(y - 0.2, 0) / 0.9), 0.35 + 0.3 * x + 0.5 * x**2 - y)
    image = 0.8 * soft(0.68 + 0.15 * np.minimum(y, 0) - np.abs(x), 0.03)
    image -= soft(field, 0.03) * (0.4 - 0.28 * soft(1 - np.hypot((x + 0.25) / 0.3, (y - 0.2) / 0.3), 0.1))
    image += 0.12 * soft(0.08 - np.abs(x - 0.36 + 0.15 * y**2), 0.015) * (1 + 0.4 * np.cos(42 * y))
    image += soft(field, 0.03) * (0.04 * np.cos(35 * (y + 0.5 * x)) + 0.02 * texture(rng, shape, 0.008))
    return exposed(rng, image)


def limb(seed: int, shape: Shape = (256, 256)) -> np.ndarray:
    """One to five long bones, each in soft tissue."""
    rng = np.random.default_rng(seed)
    y, x = canvas(rng, shape)
    count = rng.integers(1, 6)
    image = np.zeros(shape)
    for place in np.linspace(-0.7, 0.7, count + 2)[1:-1]:
        across = np.abs(x - place - rng.uniform(-0.2, 0.2) * y) * count / rng.uniform(0.4, 0.8)
        joint = np.exp(-(((y - rng.uniform(-0.6, 0.6)) / 0.15) ** 2))
        bone = soft(0.25 + 0.2 * joint - across, 0.03) * (joint < 0.98)
        image = np.maximum(image, 0.45 * np.sqrt(np.clip(1 - across**2, 0, 1)) + 0.4 * bone)
    return exposed(rng, image)


def canvas(rng: np.random.Generator, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
    y, x = np.meshgrid(np.linspace(-1, 1, shape[0]), np.linspace(-1, 1, shape[1]), indexing="ij")
    tilt, shift = rng.uniform(-0.04, 0.04), rng.uniform(-0.04, 0.04, 2)
    return y + tilt * x + shift[0], x - tilt * y + shift[1]


def soft(inside: np.ndarray, edge: float) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(inside / (2 * edge))


def texture(rng: np.random.Generator, shape: Shape, grain: float) -> np.ndarray:
    noise = ndimage.gaussian_filter(rng.normal(size=shape), grain * min(shape))
    return noise / noise.std()


def exposed(rng: np.random.Generator, image: np.ndarray) -> np.ndarray:
    return np.clip(image + 0.03 + rng.normal(0, 0.004, image.shape), 0, 1).astype(np.float32)
