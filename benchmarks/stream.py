"""Does a method collapse? 3,000 distinct perturbations of the benchmark, sorted by site, one in ten an outlier.

The online methods keep one state throughout, and no view check shields them. The others fit each site's first pictures.
"""

from collections.abc import Iterator

import numpy as np
import torch
from common import CONFIGS, FIRST_THREE, Bench, row
from torch import Tensor

import medtta
from medtta.adaptation.methods import make_adapter
from medtta.anatomy.reference import load_reference
from medtta.imaging.augmentation import Augment
from medtta.imaging.dice import dice
from medtta.imaging.prior import threshold_prior
from medtta.imaging.ranges import unit_range

EACH = 1000
RUNS = [f"stock_batch:{it}" for it in ("none", "adabn", "tent_reference", "tent", "sar", "itta")]
OUTLIERS = (torch.rand_like, lambda it: 1 - it, lambda it: it.flip(2), lambda it: it.mT)


def stream(site: tuple[Tensor, Tensor, Tensor], seed: int) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Inputs, each with its label and scored pixels, or None for an outlier."""
    images, lungs, scored = site
    augment = Augment(seed)
    torch.manual_seed(seed)
    for index in range(EACH):
        one = slice(index % len(images), index % len(images) + 1)
        labels = torch.cat([lungs[one], scored[one]], 1).float()
        image, labels = augment.geometry(images[one, :1], labels, images.shape[-2:], strength=0.15, mirror=0)
        image = unit_range(image ** torch.empty(1).uniform_(0.8, 1.25) + 0.01 * torch.randn_like(image))
        is_outlier = index % 10 == 9
        image = OUTLIERS[index // 10 % len(OUTLIERS)](image) if is_outlier else image
        yield torch.cat([image, threshold_prior(image)], 1)[:, : images.shape[1]], None if is_outlier else labels > 0.5


if __name__ == "__main__":
    bench = Bench.from_command_line(__doc__)
    row(
        "model", "method", *(f"{site}, {part}" for site in FIRST_THREE for part in ("first third", "last third")), "all"
    )
    for name, method in (run.split(":") for run in bench.parts(RUNS)):
        model = medtta.load_model(bench.model(name))
        settings = medtta.Settings.load({"method": method} if method == "none" else CONFIGS / f"{method}.yaml")
        adapter, scores = make_adapter(model.network, model.classes, settings, load_reference()), []
        for seed, site in enumerate(bench.tensors(site, model) for site in FIRST_THREE):
            if not adapter.online:
                adapter.reset()
                adapter.fit(image[0] for _, (image, _) in zip(range(32), stream(site, seed), strict=False))
            for image, labels in stream(site, seed):
                mask = model.classes.mask_logit(adapter(image) if adapter.online else adapter.predict(image)) > 0
                if labels is not None:
                    scores.append(dice(mask & labels[:, 1:], labels[:, :1] & labels[:, 1:]).item())
        row(name, method, *np.reshape(scores, (len(FIRST_THREE), 3, -1)).mean(2)[:, ::2].ravel(), np.mean(scores))
