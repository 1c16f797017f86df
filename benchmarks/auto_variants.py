"""What each part of `auto` is worth, beside TENT with the same post-processing. At the model's own resolution."""

from collections.abc import Iterator

import numpy as np
import torch
from common import UNSEEN, Bench, row
from torch import Tensor

import medtta
from medtta.adaptation.base import SAMPLE
from medtta.anatomy.post_processing import post_process
from medtta.anatomy.reference import frame_of
from medtta.imaging.dice import dice
from medtta.models.loading import Model


def variants(model: Model, images: Tensor) -> Iterator[tuple[str, list[Tensor]]]:
    """Each variant's (1, 1, H, W) lung logits."""
    lung_logit, pictures = model.classes.mask_logit, images.split(1)
    auto = medtta.AutoAdapter(model.network, classes=model.classes)
    anatomy = torch.stack([auto.examine(image) for image in images])

    def processed(logits: list[Tensor]) -> list[Tensor]:
        return [post_process(logit[0])[None] for logit in logits]

    def applied(adapter: medtta.AutoAdapter) -> list[Tensor]:
        return [
            lung_logit(adapter.predict(picture, [logits])) for picture, logits in zip(pictures, anatomy, strict=True)
        ]

    unadapted = [lung_logit(model.network(picture)) for picture in pictures]
    yield "none", unadapted
    yield "post-processing alone", processed(unadapted)
    frames = [frame_of(logits) for logits in anatomy.split(1)]
    yield (
        "framing alone",
        [it.paste(lung_logit(model.network(it.cut(x)))) for it, x in zip(frames, pictures, strict=True)],
    )
    tent = medtta.EntropyAdapter(model.network, classes=model.classes)
    yield "tent with post-processing", processed([lung_logit(tent(picture)) for picture in pictures])
    untrained = medtta.AutoAdapter(model.network, classes=model.classes, steps=0)
    untrained.fit(images[:SAMPLE], list(anatomy[:SAMPLE]))
    yield "auto without fine-tuning", applied(untrained)
    auto.fit(images[:SAMPLE], list(anatomy[:SAMPLE]))
    yield "auto", applied(auto)
    auto.reset()
    for day in torch.arange(min(len(images), 96)).split(2):
        auto.fit(images[day], list(anatomy[day]))
    yield "auto, two films a day", applied(auto)


if __name__ == "__main__":
    bench = Bench.from_command_line(__doc__)
    row("model", "variant", *UNSEEN, "mean")
    for name in bench.parts(["stock_batch"]):
        model, table = medtta.load_model(bench.model(name)), {}
        for site in UNSEEN:
            images, lungs, scored = bench.tensors(site, model)
            for variant, logits in variants(model, images):
                scores = dice((torch.cat(logits) > 0) & scored, lungs & scored)
                table.setdefault(variant, []).append(scores.mean().item())
        for variant, scores in table.items():
            row(name, variant, *scores, float(np.mean(scores)))
