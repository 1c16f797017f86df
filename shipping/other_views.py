"""Drawn pictures of what is not a frontal chest, to train the view check on."""

import numpy as np
from scipy import ndimage

from medtta.imaging.phantoms import Shape, canvas, exposed, soft, texture


def axial_ct(seed: int, shape: Shape = (256, 256)) -> np.ndarray:
    """A slice through the chest, in a lung window or a soft-tissue one."""
    rng = np.random.default_rng(seed)
    y, x = canvas(rng, shape)
    y, x = y * rng.uniform(0.6, 1.1), x * rng.uniform(0.75, 1.1)
    y, x = y + 0.03 * texture(rng, shape, 0.15), x + 0.02 * texture(rng, shape, 0.15)
    width, depth = rng.uniform(0.6, 0.78), rng.uniform(0.42, 0.6)
    cage = 1 - (np.abs(x / width) ** 2.4 + np.abs(y / depth) ** 2.4) ** (1 / 2.4)
    heart = 1 - np.hypot((x - rng.uniform(0, 0.14)) / rng.uniform(0.12, 0.34), (y + 0.15) / rng.uniform(0.25, 0.38))
    spine = 1 - np.hypot(x / 0.13, (y - 0.7 * depth) / 0.3)
    lungs = np.minimum.reduce([cage, -0.4 * heart, -0.2 * spine, np.abs(x) - 0.02])
    tissue = rng.uniform(0.45, 0.95)
    image = tissue * soft(cage + rng.uniform(0.15, 0.4), 0.006) * (1 + 0.05 * np.tanh(3 * texture(rng, shape, 0.02)))
    ribs = soft(0.03 - np.abs(cage + 0.06), 0.008) * soft(np.cos(rng.integers(9, 16) * np.arctan2(y, x)), 0.1)
    image += 0.3 * (ribs + soft(0.1 - np.hypot(x, y - 0.6 * depth), 0.006))
    image += 0.5 * soft(0.012 - np.abs(y - 1.55 * depth + 0.2 * x**2), 0.004) * rng.integers(2)  # The table
    image *= 1 - soft(0.04 - np.hypot(x, y), 0.005) * rng.integers(2)  # The trachea
    return exposed(rng, with_ct_lungs(rng, image, soft(lungs, 0.004), tissue))


def with_ct_lungs(rng: np.random.Generator, body: np.ndarray, lungs: np.ndarray, tissue: float) -> np.ndarray:
    """In a slice, lungs are dark up to a sharp edge, with bright vessels and perhaps ground glass, and no ribs."""
    shape = body.shape[0], body.shape[1]
    dots = soft(texture(rng, shape, rng.uniform(0.003, 0.006)) - rng.uniform(1.4, 2.2), 0.25)
    branches = soft(0.08 - np.abs(texture(rng, shape, 0.03)), 0.03) * soft(texture(rng, shape, 0.03) - 0.6, 0.2)
    glass = soft(texture(rng, shape, 0.04) - rng.uniform(0.3, 2.5), 0.3) * rng.uniform(0.2, 0.7)
    inside = rng.uniform(0.02, 0.4) + 0.6 * np.maximum(dots, branches) + glass + 0.03 * texture(rng, shape, 0.003)
    return body * (1 - lungs) + lungs * tissue * inside.clip(0, 1)


def coronal_ct(seed: int, lungs: np.ndarray) -> np.ndarray:
    """A slice with the lungs of a frontal chest, given from 0 to 1."""
    rng, shape = np.random.default_rng(seed), (lungs.shape[0], lungs.shape[1])
    y, x = canvas(rng, shape)
    tissue = rng.uniform(0.5, 0.95)
    body = (
        tissue * soft(rng.uniform(0.85, 1.2) - np.abs(x), 0.006) * (1 + 0.06 * np.tanh(3 * texture(rng, shape, 0.025)))
    )
    body += 0.2 * soft(0.09 - np.abs(x), 0.006) * soft(np.cos(40 * y) + 0.6, 0.1) * rng.integers(2)
    return exposed(rng, with_ct_lungs(rng, body, lungs, tissue))


def as_coronal_ct(seed: int, radiograph: np.ndarray, lungs: np.ndarray) -> np.ndarray:
    """A slice with a radiograph's own build: flat soft tissue, the ribs as dots along the lungs, and a sharp spine."""
    rng, shape = np.random.default_rng(seed), (lungs.shape[0], lungs.shape[1])
    y, x = np.meshgrid(np.linspace(-1, 1, shape[0]), np.linspace(-1, 1, shape[1]), indexing="ij")
    outside = ndimage.distance_transform_edt(lungs < 0.5) / shape[0]
    coarse, tissue = ndimage.gaussian_filter(radiograph, 3), rng.uniform(0.65, 0.92)
    body = np.maximum(soft(coarse - rng.uniform(-0.1, 0.3), 0.01), soft(rng.uniform(0.05, 0.2) - outside, 0.003))
    muscles = rng.uniform(0.01, 0.05) * np.tanh(4 * texture(rng, shape, 0.025) + 4 - 60 * outside)
    image = tissue + muscles + rng.uniform(0, 1) * (radiograph - ndimage.gaussian_filter(radiograph, 8))

    middle = (x * lungs).sum() / max(lungs.sum(), 1)
    flank = np.abs(x - middle) > 0.6 * np.abs((x - middle) * (lungs > 0.5)).max() * (1 + np.minimum(y, 0))
    ribs = soft(0.011 - np.abs(outside - 0.02), 0.002) * soft(np.cos(rng.uniform(30, 45) * y) - 0.2, 0.1) * flank
    spine = soft(rng.uniform(0.06, 0.1) - np.abs(x - middle), 0.004) * soft(np.cos(48 * y) + 0.8, 0.1)
    shoulders = soft(0.12 - np.abs(texture(rng, shape, 0.06)), 0.02) * (outside > 0.07) * (y < -0.1)
    image += rng.uniform(0.08, 0.3) * np.maximum.reduce([ribs, spine * rng.integers(2), shoulders])
    image = with_ct_lungs(rng, image * body + rng.uniform(0, 0.25) * (1 - body), soft(lungs - 0.5, 0.05), tissue)
    return exposed(rng, ndimage.gaussian_filter(image, rng.uniform(0, 0.8)))


def mammogram(seed: int, shape: Shape = (256, 256)) -> np.ndarray:
    rng = np.random.default_rng(seed)
    y, x = canvas(rng, shape)
    wall = rng.uniform(-1, -0.4)
    breast = 1 - np.hypot((x - wall) / rng.uniform(0.8, 1.5), (y - 0.1) / np.where(y < 0.1, 1.4, rng.uniform(0.6, 0.9)))
    glands = soft(breast - 0.3, 0.1) * (0.15 + 0.08 * texture(rng, shape, 0.04) + 0.04 * texture(rng, shape, 0.008))
    muscle = 0.3 * soft(rng.uniform(-0.1, 0.2) - (x - wall) - 0.45 * y, 0.02)
    return exposed(rng, (x > wall) * soft(breast, 0.04) * (rng.uniform(0.3, 0.6) + glands + muscle))


def pattern(seed: int, shape: Shape = (256, 256)) -> np.ndarray:
    """Noise of any grain, some of it mirrored like a body, some of it hard-edged."""
    rng = np.random.default_rng(seed)
    noise = texture(rng, shape, 10 ** rng.uniform(-3, -0.9)) + rng.uniform(0, 0.4) * texture(rng, shape, 0.01)
    return soft(noise + noise[:, ::-1] * rng.integers(2), 10 ** rng.uniform(-1, 0.2)).astype(np.float32)
