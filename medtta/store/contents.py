"""What each visible copy holds: one of the model's outputs, or that as a verdict or a person has changed it."""

import io

import numpy as np

from medtta.anatomy.names import kind_of, names_lung
from medtta.imaging.labelmaps import as_labelmap, named_masks, with_other_lungs
from medtta.imaging.turns import Turn
from medtta.io import masks
from medtta.io.derived import Edition
from medtta.io.labels.reading import read_mask, read_numbers
from medtta.io.labels.values import Segment
from medtta.io.volumes import open_nifti
from medtta.store.approval import Approval, Copy, not_undone
from medtta.store.corrections import own_output
from medtta.store.index import Index
from medtta.store.layout import BACKGROUND, DICOM, OVERLAY, PNG, SEG, Output, folder_of
from medtta.store.objects import LOST, add_object, read_object
from medtta.store.records import Decision, Record


def content_of(index: Index, approval: Approval, copy: Copy) -> str:
    """Its object. One that follows from others is made now."""
    record, output, edition = approval.record, copy.output, _edition(approval, copy)
    correction = approval.correction if copy.is_reviewed else ""
    if not correction and (edition.standing == record.result.status or not output.endswith(DICOM)):
        return record.outputs[output]
    if correction and approval.decision and approval.decision.left.get(output):
        return approval.decision.left[output]
    if correction and output.endswith(PNG) and folder_of(output) != "labelmaps":
        return correction
    if correction and not read_object(index.run, correction):
        return LOST
    made = _made(index, record, output, edition, read_mask(index.run / correction) if correction else None)
    return add_object(index.run, made, private=output.endswith(DICOM)) if made else LOST


def _edition(approval: Approval, copy: Copy) -> Edition:
    models = Edition("accepted" if approval.result.status == "accepted" else "abstained")
    if not copy.is_reviewed or not approval.correction:
        return Edition("checked") if copy.is_reviewed else models
    numbered = [it for it in approval.decisions if it.decision == "corrected"]

    def corrected(decision: Decision) -> Edition:
        return Edition("corrected", 1 + numbered.index(decision), decision.time)

    *before, latest = approval.corrections
    was_checked = any(it.decision == "accepted" and not it.correction for it in not_undone(approval.decisions))
    first = models if models.standing == "accepted" else Edition("checked") if was_checked else None
    return corrected(latest)._replace(earlier=corrected(before[-1]) if before else first)


def _made(index: Index, record: Record, output: Output, edition: Edition, lungs: np.ndarray | None) -> bytes | None:
    """The model's own gives the header and the other classes. None where that is needed, and lost."""
    own = read_object(index.run, record.outputs[BACKGROUND if output.endswith(OVERLAY) else output])
    if output.endswith(OVERLAY):
        return own and _overlay(index, record, own, edition, lungs)
    if output.endswith(SEG):
        return own and _seg(own, edition, lungs, record.turn)
    values = _labelmap(index, record, lungs) if folder_of(output) == "labelmaps" else lungs
    if values is None:
        return None
    if output.endswith(PNG):
        return masks.png(values)
    return masks.nifti(values, record.grid, open_nifti(io.BytesIO(own)) if own else None)


def _seg(own: bytes, edition: Edition, lungs: np.ndarray | None, turn: Turn) -> bytes:
    from medtta.io.seg import read_segments, restated  # highdicom is slow to import.

    if lungs is None:
        return restated(own, edition)
    segments = read_segments(own)
    places = [place for place, (name, _) in enumerate(segments) if names_lung(name.rpartition("(")[2])]
    return restated(own, edition, _with_correction(segments, places, lungs, turn))


def _overlay(index: Index, record: Record, plain: bytes, edition: Edition, lungs: np.ndarray | None) -> bytes | None:
    from medtta.io.overlay import drawn

    if (own := own_output(index.run, record, "masks")) is None:
        return None
    names, mask = list(index.fact("classes").values()), read_mask(own) if lungs is None else lungs
    classes = named_masks(mask, _labelmap(index, record, lungs), names, index.fact("lung_classes"))
    return drawn(plain, [(name, record.turn.apply(it)) for name, it in classes], edition)


def _labelmap(index: Index, record: Record, lungs: np.ndarray | None) -> np.ndarray | None:
    if (own := own_output(index.run, record, "labelmaps")) is None or lungs is None:
        return read_numbers(own) if own else None
    numbers, places = read_numbers(own), [it - 1 for it in index.fact("lung_classes")]
    segments = [(name, numbers == int(number)) for number, name in index.fact("classes").items()]
    return as_labelmap(_with_correction(segments, places, lungs, record.turn), places)


def _with_correction(segments: list[Segment], lungs: list[int], mask: np.ndarray, turn: Turn) -> list[np.ndarray]:
    """The mask is of the classes at the places `lungs`, or without any of all. What lies over a lung stays."""
    names = {place: name for place, (name, _) in enumerate(segments) if place in lungs or not lungs}
    hearts = [place for place, (name, _) in enumerate(segments) if kind_of(name.rpartition("(")[2]) == "heart"]
    return with_other_lungs([it for _, it in segments], names, mask, turn, hearts)
