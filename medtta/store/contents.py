"""What each visible copy holds: one of the model's outputs, or that as a verdict or a person has changed it."""

import io

import numpy as np

from medtta.imaging.labelmaps import as_labelmap, with_other_lungs
from medtta.imaging.measurements import cropped
from medtta.io import masks
from medtta.io.derived import Edition
from medtta.io.labels.reading import read_mask, read_numbers
from medtta.io.thumbnail import redrawn
from medtta.io.volumes import open_nifti
from medtta.store.approval import Approval, Copy, not_undone
from medtta.store.classes import LUNGS, present_classes
from medtta.store.index import Index
from medtta.store.layout import BACKGROUND, CROP, DICOM, OVERLAY, PNG, PREVIEW, SEG, UNCROPPED, VIEW, Output, folder_of
from medtta.store.objects import LOST, add_object, read_object
from medtta.store.records import Decision, Record


def content_of(index: Index, approval: Approval, copy: Copy) -> str:
    """Its object. One that follows from others is made now."""
    record, output, edition = approval.record, copy.output, _edition(approval, copy)
    decision = approval.decision if copy.is_reviewed and approval.correction else None
    if not decision and (edition.standing == record.result.status or not output.endswith(DICOM)):
        return record.outputs[output]
    if decision and (kept := decision.classes.get(copy.of_class) or decision.left.get(output)):
        return kept
    if decision and output.endswith(PNG) and folder_of(output) not in ("labelmaps", "crops"):
        return decision.correction
    made = _made(index, record, output, edition, decision)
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


def _made(index: Index, record: Record, output: Output, edition: Edition, correction: Decision | None) -> bytes | None:
    """The model's own gives the header. None where something that is needed is lost."""
    own = read_object(index.run, record.outputs[BACKGROUND if output.endswith(OVERLAY) else output])
    if output.endswith(SEG):
        return own and _seg(index, record, own, edition, correction)
    if correction and output == CROP:
        return _crop(index, record, correction) if index.fact("lung_classes") or not index.fact("classes") else own
    if correction and folder_of(output) == "masks":
        return (
            _nifti(read_mask(index.run / correction.correction), record, own)
            if read_object(index.run, correction.correction)
            else None
        )
    if (classes := present_classes(index, record, correction)) is None:
        return None
    rejected = correction.rejected if correction else ()
    if folder_of(output) == "labelmaps":
        kept = [it & (name not in rejected) for name, it in classes.items()]
        numbers = as_labelmap(kept, [it - 1 for it in index.fact("lung_classes")])
        return masks.png(numbers) if output.endswith(PNG) else _nifti(numbers, record, own)
    upright = {name: record.turn.apply(it) for name, it in classes.items() if name not in rejected}
    if output.endswith(OVERLAY):
        from medtta.io.overlay import drawn

        return own and drawn(own, [("lungs" if name == LUNGS else name, it) for name, it in upright.items()], edition)
    view = read_object(index.run, record.outputs.get(f"previews{VIEW}", LOST))
    return redrawn(view, upright, [*classes], as_thumbnail=output.endswith(PREVIEW)) if view else own


def _crop(index: Index, record: Record, correction: Decision) -> bytes | None:
    if not (
        read_object(index.run, picture := record.outputs[UNCROPPED]) and read_object(index.run, correction.correction)
    ):
        return None
    lungs = record.turn.apply(read_mask(index.run / correction.correction))
    return masks.png(cropped(read_numbers(index.run / picture), lungs))


def _nifti(values: np.ndarray, record: Record, like: bytes | None) -> bytes:
    return masks.nifti(values, record.grid, open_nifti(io.BytesIO(like)) if like else None)


def _seg(index: Index, record: Record, own: bytes, edition: Edition, correction: Decision | None) -> bytes | None:
    from medtta.io.seg import read_segments, restated  # highdicom is slow to import.

    if correction is None:
        return restated(own, edition)
    segments = read_segments(own)
    if len(segments) == len(index.fact("classes")):
        classes = present_classes(index, record, correction) or {}
        return (
            restated(own, edition, [None if name in correction.rejected else it for name, it in classes.items()])
            if classes
            else None
        )
    if not read_object(index.run, correction.correction):
        return None
    sides, lungs = (
        {place: name for place, (name, _) in enumerate(segments)},
        read_mask(index.run / correction.correction),
    )
    return restated(own, edition, with_other_lungs([it for _, it in segments], sides, lungs, record.turn))
