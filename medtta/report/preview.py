"""What a reviewer sees of a radiograph without its file: a thumbnail, and the viewer's layers."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor

from medtta.anatomy.reference import HEART
from medtta.engine.case import Case
from medtta.engine.judge import Judged
from medtta.engine.runner import Segmentation
from medtta.imaging.entropy import UNCERTAIN_LOGIT
from medtta.io.outlines import as_script, outline
from medtta.io.thumbnail import SIDE, as_address, resized, thumbnail
from medtta.models.structures import LUNGS, Structure
from medtta.report.marks import marks


def previews(case: Case, made: Segmentation, structures: Sequence[Structure]) -> tuple[bytes, bytes]:
    """A JPEG, and the viewer's script. Both show the upright picture."""
    grey = Image.fromarray(case.picture[0].numpy().clip(0, 255).astype(np.uint8))
    size = (SIDE, SIDE)
    grey = (
        ImageOps.contain(grey, size, Image.Resampling.BILINEAR)
        if max(grey.size) < 8 * min(grey.size)
        else grey.resize(size)
    )
    (mask, classes), (before, classes_before) = (_layers(it, structures) for it in (made.after, made.before))
    others = [it.name for it in structures if not it.is_lung]
    assessed = made.after.assessed
    reference, heart = (assessed.examination.logits[it].numpy() for it in (assessed.convention, HEART))
    layers = {"before": before, "uncertain": UNCERTAIN_LOGIT - np.abs([mask, *(classes[it] for it in others)]).min(0)}
    if not case.examination.refusal:
        layers |= {"reference": reference} | ({"heart": heart} if any(it.kind == "heart" for it in structures) else {})
    places = marks(made.after.verdict, mask, classes, layers)
    view = {
        "picture": as_address(grey),
        "negative": case.correction.negative,
        "outlines": {name: outline(values, every=2) for name, values in layers.items()},
        "classes": {name: outline(values, every=2) for name, values in classes.items()},
        "classes_before": {name: outline(classes_before[name], every=2) for name in others},
        "marks": places,
    }
    return thumbnail(
        grey, enumerate(classes.values()), [it["box"] for it in places if it["text"] == places[0]["text"]]
    ), as_script(view)


def _layers(judged: Judged, structures: Sequence[Structure]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The mask, and each class. The lung classes together are the mask, as in the files."""
    mask, *own = map(_at_most, judged.layers)
    classes = {it.name: values for it, values in zip(structures, own, strict=True)}
    lungs = [it.name for it in structures if it.is_lung]
    best = np.max([classes[it] for it in lungs] or [mask], 0)
    return mask, classes | {it: np.where(classes[it] == best, mask, -np.abs(mask)) for it in lungs} or {
        LUNGS.name: mask
    }


def _at_most(logit: Tensor) -> np.ndarray:
    """No larger than the preview."""
    return resized(logit.numpy(), (min(logit.shape[1], SIDE), min(len(logit), SIDE)))
