"""The Dice to expect of each of a model's classes, and what speaks against it. See docs/abstention.md."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from medtta.anatomy.lung_confidence import expected_dice
from medtta.anatomy.lung_evidence import Evidence, count_lungs, gather_evidence, on_grid
from medtta.anatomy.lung_reasons import NO_PAIR, doubts, implausibilities
from medtta.anatomy.names import side_of
from medtta.anatomy.reference import HEART, VISIBLE, WHOLE, Examination
from medtta.imaging.dice import dice
from medtta.imaging.sides import split_sides
from medtta.models.outputs import OutputClasses
from medtta.models.structures import LUNGS, Structure
from medtta.reasons import Reason, because
from medtta.settings import MIN_CONFIDENCE

ENOUGH = {"lung": MIN_CONFIDENCE, "heart": 0.85, "anatomy": 0.75, "unknown": 0.75, "finding": 0.55}
"""The expected Dice that the default threshold asks of each kind. Thin or vague things always score less."""
CLEAR, CLEAR_HEART = 0.925, 0.88
"""Organs that reach this against the reference's first view alone need no second."""
OWN_MASK = 0.005
"""A mask that differs less than this from that view may be the reference's own, and so is no second opinion."""
HEART_ERROR = 0.05
"""Of the reference's heart, where its two views agree."""
USUAL_HEART_INSTABILITY = 0.04
BLIND_ERROR = {"anatomy": 0.09, "unknown": 0.09, "finding": 0.2}
"""What a model gets wrong steadily and surely, so that no view of its own shows it."""
CELLS = 32
"""A side. A finding that fills no cell by half, about a centimetre, counts as absent."""


@dataclass(frozen=True)
class Assessment:
    expected_dice: float
    enough: float
    faults: Sequence[Reason] = ()
    """What rules the mask out."""
    doubts: Sequence[Reason] = ()


@dataclass(frozen=True)
class Assessed:
    classes: dict[str, Assessment]
    expected_dice: float
    """Of the lungs; or without them, the mean of the classes'."""
    examination: Examination
    """Of the views that it took."""
    convention: int = VISIBLE
    """The channel of `examination` that the lungs were held against."""


def instabilities(classes: OutputClasses, layers: Tensor, views: Tensor) -> dict[str, float]:
    """For each class that the reference doesn't know, the error to expect by other views of the picture."""
    return {
        it.name: _error(it, layers[place], views[:, place])
        for place, it in enumerate(classes.structures, 1)
        if not it.is_known
    }


def assess(
    classes: OutputClasses,
    layers: Tensor,
    examination: Examination,
    instability: Mapping[str, float],
    takes_all_views: bool = False,
) -> Assessed:
    """From `organs.layers` that cover the upright picture. The reference's own masks must take all of its views."""
    evidence, found = None, {}
    if classes.has_lungs:
        hearts = (logit for logit, it in zip(layers[1:], classes.structures, strict=True) if it.kind == "heart")
        is_clear = all(_heart(it, examination.first_view_only).expected_dice >= CLEAR_HEART for it in hearts)
        evidence, examination = _enough_evidence(layers[:1], examination, takes_all_views or not is_clear)
        faults = [*examination.completeness.faults, *implausibilities(evidence)]
        lungs = Assessment(expected_dice(evidence), ENOUGH["lung"], faults, [] if faults else doubts(evidence))
        found = {} if classes.structures else {LUNGS.name: lungs}

    seen = evidence.reference if evidence else on_grid(examination.logits)[WHOLE].numpy() > 0
    of_picture = [*examination.completeness.cut_off, *[NO_PAIR] * (count_lungs(seen) < 2)] if classes.others else []
    for logit, it in zip(layers[1:], classes.structures, strict=True):
        if evidence and it.is_lung:
            found[it.name] = _with_sides(lungs, it, classes, layers, evidence, examination)
            continue
        own = _heart(logit, examination) if it.is_known else _unknown(it, logit, instability.get(it.name))
        faults = of_picture + [because("class_missing", name=it.name)] * (
            it.kind != "finding" and not (logit > 0).any()
        )
        found[it.name] = replace(own, faults=faults)

    if examination.refusal:
        return Assessed(dict.fromkeys(found, Assessment(0, MIN_CONFIDENCE, [examination.refusal])), 0, examination)
    if evidence:
        return Assessed(found, lungs.expected_dice, examination, evidence.convention)
    return Assessed(found, float(np.mean([it.expected_dice for it in found.values()])), examination)


def _enough_evidence(logit: Tensor, examination: Examination, needs_both: bool) -> tuple[Evidence, Examination]:
    if not needs_both:
        evidence = gather_evidence(logit, glance := examination.first_view_only)
        if evidence.disagreement > OWN_MASK and expected_dice(evidence) >= CLEAR and not glance.completeness.faults:
            return evidence, glance
    return gather_evidence(logit, examination), examination


def _with_sides(
    lungs: Assessment,
    lung: Structure,
    classes: OutputClasses,
    layers: Tensor,
    evidence: Evidence,
    examination: Examination,
) -> Assessment:
    """A lung that is named for a side must also lie on it."""
    sides = [side_of(it.name) for it in classes.structures if it.is_lung]
    if sorted(sides) != ["left", "right"] or lungs.faults:
        return lungs
    own = on_grid(layers[[1 + classes.structures.index(lung)]])[0].numpy() > 0
    fits = dict(
        zip(("right", "left"), (dice(own & evidence.mask, it) for it in split_sides(evidence.mask)), strict=True)
    )
    fit = max(fits.values()) if examination.heart_offset < 0 else fits[side_of(lung.name)]
    is_mixed = bool(fit < lungs.expected_dice)
    mixed = [because("wrong_side", name=lung.name)] * is_mixed
    return replace(lungs, expected_dice=_expected(1 - lungs.expected_dice, 1 - fit), doubts=mixed or lungs.doubts)


def _heart(logit: Tensor, examination: Examination) -> Assessment:
    own, first, second = (
        on_grid(it)[0] for it in (logit[None], examination.first_view[[HEART]], examination.second_view[[HEART]])
    )
    disagreement = 1 - float(dice(own > 0, first + second > 0))
    instability = 1 - float(dice(first > 0, second > 0)) if examination.look_again else USUAL_HEART_INSTABILITY
    unseen = HEART_ERROR + 0.5 * instability
    doubt = because("heart_differs" if disagreement > unseen else "faint_heart")
    return Assessment(_expected(disagreement, unseen), ENOUGH["heart"], doubts=[doubt])


def _unknown(structure: Structure, logit: Tensor, instability: float | None) -> Assessment:
    """Only the model itself is a witness: how sure it is, and whether it draws the same on other views."""
    doubt = _error(structure, logit, logit[None])
    instability = min(2 * doubt, 1) if instability is None else instability
    code = "unsure" if instability < 1.5 * doubt else "unsteady" if (logit > 0).any() else "unsteady_absence"
    expected = _expected(max(doubt, instability), BLIND_ERROR[structure.kind])
    return Assessment(expected, ENOUGH[structure.kind], doubts=[because(code, name=structure.name)])


def _error(structure: Structure, logit: Tensor, witnesses: Tensor) -> float:
    """1 - soft Dice of a mask with (N, H, W) logits. For a finding that is absent, the chance that it is there."""
    mask, chances = (logit > 0).float(), witnesses.sigmoid()
    if structure.kind == "finding" and F.adaptive_avg_pool2d(mask[None], CELLS).max() <= 0.5:
        return float(F.adaptive_avg_pool2d(chances, CELLS).max())
    return 1 - float(dice(mask, chances).mean())


def _expected(*errors: float) -> float:
    return max(1 - math.hypot(*errors), 0.001)  # The tables show 0 only for what is no frontal chest.
