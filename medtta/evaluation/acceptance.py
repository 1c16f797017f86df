"""acceptance.html: one file that prints, for a site to sign a model off with. It names no patient and no file."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image, ImageOps
from scipy import ndimage
from skimage.morphology import convex_hull_image

from medtta import __version__
from medtta.errors import MedttaError
from medtta.evaluation.predictions import Predictions
from medtta.evaluation.scoring import FAILURE_DICE, Score, Scored
from medtta.evaluation.summaries import failure, interval_of
from medtta.io.decoders import in_child_process
from medtta.io.outlines import filled, mask_outline
from medtta.io.radiograph import read_radiograph
from medtta.io.shrink import Shrink
from medtta.io.text import now
from medtta.io.thumbnail import SIDE, as_address, from_address
from medtta.report.page import template

if TYPE_CHECKING:
    from medtta.evaluation.evaluate import Evaluation

WORST = 6
GROWN = 12
"""How many pixels of a picture are kept around its outlines. The rest is blacked out, with any name burnt into it."""
_WHY_NOT_SCORED = {
    "missing": "Radiographs without a label",
    "ambiguous": "Radiographs that several labels match",
    "wrong size": "Radiographs whose label is of another size",
    "unreadable": "Radiographs whose label or mask can't be read",
    "flipped": "Radiographs whose label lies flipped or turned",
    "edited": "Radiographs whose own mask is lost",
    "unused": "Labels that match no radiograph",
}


def acceptance_page(
    evaluation: Evaluation, scored: Scored, predictions: Predictions, run: Mapping[str, Any] | None
) -> str:
    """`run` is run.json, unless the masks are another tool's."""
    scores, counted = scored.scores, {it.file for it in scored.scores}
    left_out = Counter(_WHY_NOT_SCORED[it.kind] for it in scored.problems)
    mentioned = counted | {it.file for it in scored.problems}
    for result in (it for it in predictions.results if it.file not in mentioned):
        why = {
            "skipped": "Files that are no frontal chest radiograph, or repeat one",
            "failed": "Files that can't be read",
        }
        left_out[why.get(result.status, "Radiographs outside the sample")] += 1
    accepted = [it for it in scores if it.accepted]
    return template("acceptance.html").render(
        evaluation=evaluation,
        run=run and {**run, "settings": dict(_settings(run["settings"]))},
        has_lungs=scored.has_lungs,
        failure_dice=FAILURE_DICE,
        is_weighted=any(it.weight != 1 for it in scores),
        accepted=len(accepted),
        failed=sum(bool(failure(scored)(it)) for it in accepted),
        coverage=interval_of(scores, lambda it: it.accepted, is_share=True),
        failures=interval_of(scores, failure(scored), is_share=True),
        gain=interval_of(scores, lambda it: None if it.dice_before is None else it.dice - it.dice_before),
        classes={name: _class_figures(scores, name) for name in evaluation.overall.classes},
        worst=[_case(it, scored, predictions) for it in _worst(scores)],
        left_out=left_out,
        version=__version__,
        date=now(),
    )


def _class_figures(scores: list[Score], name: str) -> dict[str, Any]:
    return {
        "n": sum(name in it.classes for it in scores),
        "interval": interval_of(scores, lambda it: it.classes.get(name)),
    }


def _worst(scores: list[Score]) -> list[Score]:
    """Half of them are accepted ones, since those would have been used."""
    ranked = sorted(scores, key=lambda it: it.dice)
    accepted = [it for it in ranked if it.accepted][: WORST // 2]
    return accepted + [it for it in ranked[:WORST] if it not in accepted][: WORST - len(accepted)]


def _case(score: Score, scored: Scored, predictions: Predictions) -> dict[str, Any]:
    case: dict[str, Any] = {"score": score, "row": scored.scores.index(score) + 2, "picture": None}
    with suppress(MedttaError, OSError):
        if made := predictions.read(next(it for it in predictions.results if it.file == score.file)):
            if stored := made.view.get("picture"):
                grey = from_address(stored)
            else:
                pixels = made.turn.apply(
                    in_child_process(read_radiograph, predictions.input / score.file, Shrink(SIDE)).pixels
                )
                grey = ImageOps.contain(Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), (SIDE, SIDE))
            outlines = {
                "mask": mask_outline(made.turn.apply(made.mask), SIDE),
                "label": scored.outlines.get(score.file, ""),
            }
            case |= outlines | {"picture": as_address(_chest_alone(grey, outlines["label"] or outlines["mask"]))}
    return case


def _chest_alone(grey: Image.Image, outline: str) -> Image.Image:
    inside = filled(outline, grey.size[::-1])
    kept = ndimage.maximum_filter(convex_hull_image(inside), 2 * GROWN + 1) if inside.any() else inside
    return Image.fromarray(np.asarray(grey) * kept)


def _settings(settings: Mapping[str, Any], within: str = "") -> Iterator[tuple[str, Any]]:
    """Those that are set. Of a path, only the last part."""
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from _settings(value, f"{within}{name}.")
        elif value not in (None, [], ""):
            yield within + name, PurePath(value).name if isinstance(value, str) else value
