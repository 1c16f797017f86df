"""What a reviewer sees of a radiograph without its file: a preview with contours, and the viewer's layers."""

import base64
import io
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor

from medtta.engine.case import Case
from medtta.engine.runner import Segmentation
from medtta.imaging.entropy import UNCERTAIN_LOGIT
from medtta.models.structures import Structure
from medtta.report.outlines import as_script, outline

SIDE = 384
# From Okabe and Ito's palette. Each mark also has a form of its own: solid, dashed or tinted.
AFTER, BEFORE, UNCERTAIN, OTHER_CLASS = (255, 176, 0), (86, 180, 233), (204, 121, 167), (255, 255, 255)


def previews(case: Case, made: Segmentation, structures: Sequence[Structure]) -> tuple[bytes, bytes]:
    """A JPEG, and the viewer's script. Both show the upright picture."""
    grey = Image.fromarray(case.picture[0].numpy().clip(0, 255).astype(np.uint8))
    size = (SIDE, SIDE)
    grey = (
        ImageOps.contain(grey, size, Image.Resampling.BILINEAR)
        if max(grey.size) < 8 * min(grey.size)
        else grey.resize(size)
    )
    mask, before = _at_most(made.after.layers[0]), _at_most(made.before.layers[0])
    others = {
        it.name: _at_most(logit) for it, logit in zip(structures, made.after.layers[1:], strict=True) if not it.is_lung
    }
    assessed = made.after.assessed
    reference = assessed.findings.logits[assessed.convention].numpy()
    uncertain = UNCERTAIN_LOGIT - np.abs([mask, *others.values()]).min(0)
    layers = {"mask": mask, "before": before, "uncertain": uncertain}
    layers |= {} if case.findings.refusal else {"reference": reference}
    view = {
        "picture": f"data:image/jpeg;base64,{base64.b64encode(_jpeg(grey)).decode()}",
        "negative": case.correction.negative,
        "outlines": {name: outline(values, every=2) for name, values in layers.items()},
        "classes": {name: outline(values, every=2) for name, values in others.items()},
    }
    shown_before = None if made.after.verdict.accepted else before
    return _with_contours(grey, mask, uncertain, shown_before, [*others.values()]), as_script(view)


def _with_contours(
    grey: Image.Image, mask: np.ndarray, doubt: np.ndarray, before: np.ndarray | None, others: list[np.ndarray]
) -> bytes:
    picture, mask = np.array(grey.convert("RGB")), _resized(mask, grey.size)
    uncertain = _resized(doubt, grey.size) > 0
    picture[uncertain] = 0.55 * picture[uncertain] + 0.45 * np.array(UNCERTAIN)
    if before is not None:
        rows, columns = np.indices(mask.shape) // 6
        picture[_edge(_resized(before, grey.size)) & ((rows + columns) % 2 == 0)] = BEFORE
    for logit in others:
        picture[_edge(_resized(logit, grey.size))] = OTHER_CLASS
    picture[_edge(mask)] = AFTER
    return _jpeg(Image.fromarray(picture))


def _edge(logit: np.ndarray) -> np.ndarray:
    """The pixels on either side of the outline. scikit-image's `find_boundaries` takes 16 times as long."""
    mask = np.pad(logit > 0, 1, mode="edge")
    centre = mask[1:-1, 1:-1]
    return (
        (centre ^ mask[2:, 1:-1]) | (centre ^ mask[:-2, 1:-1]) | (centre ^ mask[1:-1, 2:]) | (centre ^ mask[1:-1, :-2])
    )


def _at_most(logit: Tensor) -> np.ndarray:
    """No larger than the preview."""
    return _resized(logit.numpy(), (min(logit.shape[1], SIDE), min(len(logit), SIDE)))


def _resized(logit: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return np.asarray(Image.fromarray(logit).resize(size, Image.Resampling.BILINEAR))


def _jpeg(picture: Image.Image) -> bytes:
    content = io.BytesIO()
    picture.save(content, "JPEG", quality=80, subsampling=0)
    return content.getvalue()
