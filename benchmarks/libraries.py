"""The few jobs that medtta does itself, each beside the library's way. Use an idle machine."""

import io
import subprocess
import sys
from collections.abc import Callable
from timeit import repeat

import numpy as np
import torch
from common import row
from monai.metrics import compute_hausdorff_distance
from PIL import Image
from pydicom import Dataset
from pydicom.pixels import apply_modality_lut, apply_voi_lut
from skimage.segmentation import find_boundaries

from medtta.evaluation.measures import hd95, outline
from medtta.imaging.phantoms import chest
from medtta.io.grey import displayed
from medtta.io.masks import png
from medtta.io.thumbnail import _edge
from medtta.synthetic.dicom import synthetic_dicom

SHAPE = (2800, 2300)
STEP = "import torch; weight = torch.ones(1, requires_grad=True); weight.sum().backward(); "


def compare(job: str, ours: Callable[[], object], theirs: Callable[[], object]) -> None:
    own, other = (1000 * min(repeat(it, number=1, repeat=5)) for it in (ours, theirs))
    row(job, f"{own:.1f} ms", f"{other:.1f} ms", f"{other / own:.1f}")


def in_new_process(code: str) -> Callable[[], object]:
    return lambda: subprocess.run([sys.executable, "-c", code], check=True)


def by_pydicom(dataset: Dataset) -> np.ndarray:
    return apply_voi_lut(apply_modality_lut(dataset.pixel_array, dataset), dataset)


if __name__ == "__main__":
    torch.set_num_threads(1)
    (picture, lungs), other = chest(0, SHAPE), chest(1, SHAPE)[1]
    pair, small = [torch.from_numpy(it)[None, None] for it in (lungs, other)], chest(0, (384, 384))[1] - 0.5
    film = synthetic_dicom(picture, "film", WindowCenter=2048, WindowWidth=3000)
    row("job", "ours", "the library's", "times as fast")
    compare(
        "HD95, against MONAI",
        lambda: hd95(outline(lungs), outline(other)),
        lambda: compute_hausdorff_distance(*pair, include_background=True, percentile=95),
    )
    compare("A preview's outline, against scikit-image", lambda: _edge(small), lambda: find_boundaries(small > 0))
    compare(
        "Windows and LUTs, against pydicom",
        lambda: displayed(film.pixel_array, film, 384, None),
        lambda: by_pydicom(film),
    )
    compare(
        "A mask's PNG, against Pillow",
        lambda: png(lungs),
        lambda: Image.fromarray(255 * lungs.view(np.uint8)).save(io.BytesIO(), "PNG", compress_level=2),
    )
    compare(
        "A process's first Adam step, against torch.optim.Adam",
        in_new_process(f"{STEP}from medtta.adaptation.optimizers import adam_step; adam_step([weight], {{}}, 0.1)"),
        in_new_process(f"{STEP}torch.optim.Adam([weight], fused=True).step()"),
    )
