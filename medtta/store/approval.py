"""What is approved: a pure function of a result, its threshold, and people's decisions."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from medtta.anatomy.names import kind_of
from medtta.io.names import words
from medtta.reasons import in_english, main_code
from medtta.store.layout import (
    BACKGROUND,
    BEFORE_REVIEW,
    CORRECTED,
    IF_ABSTAINED,
    PNG,
    SEG,
    Output,
    folder_of,
    suffix_of,
    view_name,
)
from medtta.store.measurements import cardiothoracic_ratio
from medtta.store.records import Decision, Record
from medtta.store.results import Result

LAPSED = "a person's decision has lapsed, since the radiograph or its mask has changed"
_COLUMN_OF = {
    "masks": "mask",
    "labelmaps": "labelmap",
    "probabilities": "probabilities",
    "uncertain": "abstention_mask",
    "previews": "preview",
}


class Copy(NamedTuple):
    """What belongs at one path of the run folder."""

    output: Output
    is_reviewed: bool = False
    """As a person approved it, and not as the model left it."""
    of_class: str = ""


@dataclass(frozen=True)
class Approval:
    record: Record
    result: Result
    """With the verdict that holds now, and where its files belong."""
    decision: Decision | None
    """The one that stands."""
    lapsed: Decision | None
    copies: dict[str, Copy]
    decisions: Sequence[Decision]
    """All that were ever made on its picture."""

    @property
    def is_approved(self) -> bool:
        return _is_approved(self.result, self.decision)

    @property
    def correction(self) -> str:
        return self.decision.correction if self.decision else ""

    @property
    def edition(self) -> str:
        return self.decision.edition if self.decision else ""

    @property
    def corrections(self) -> list[Decision]:
        """Those that weren't undone."""
        return [it for it in not_undone(self.decisions) if it.decision == "corrected"]


def approval(record: Record, decisions: Sequence[Decision]) -> Approval:
    """`decisions` are, in order, those on its picture, and on any that its file held before."""
    kept = not_undone(decisions)
    decision = next((it for it in reversed(kept) if it.picture in record.pictures), None)
    if (
        decision
        and decision.decision == "accepted"
        and not decision.correction
        and decision.mask_hash != record.mask_hash
    ):
        decision = None
    lapsed = kept[-1] if kept and not decision else None

    result = judged(record)
    copies, columns = _copies(record, result, decision)
    took_out = decision.comment if decision and decision.decision == "rejected" and decision.left else ""
    columns["note"] = "; ".join(filter(None, [result.note, took_out, LAPSED * bool(lapsed)]))
    if decision:
        columns["review"] = "corrected" if decision.correction and _is_approved(result, decision) else decision.decision
        columns["classes"] = {
            name: replace(it, review="rejected" if name in decision.rejected else columns["review"])
            for name, it in result.classes.items()
        }
        alone = f"rejected in review: {', '.join(decision.rejected)}" * bool(
            decision.rejected and _is_approved(result, decision)
        )
        columns["note"] = "; ".join(filter(None, [columns["note"], alone]))
    if record.outputs and _is_approved(result, decision):
        columns["cardiothoracic_ratio"] = cardiothoracic_ratio(record, decision, result)
    return Approval(
        record,
        replace(result, **columns),
        decision,
        lapsed,
        copies,
        [it for it in decisions if it.picture in record.pictures],
    )


def not_undone(decisions: Iterable[Decision]) -> list[Decision]:
    """Acceptances, rejections and corrections. An undo takes back the latest one on its picture."""
    kept: list[Decision] = []
    for it in decisions:
        if it.decision == "undone":
            for place in [place for place, earlier in enumerate(kept) if earlier.picture == it.picture][-1:]:
                del kept[place]
        elif it.decision != "commented":
            kept.append(it)
    return kept


def judged(record: Record) -> Result:
    """The model's verdict under the record's rule."""
    if not record.trusts:
        return record.result
    verdict = record.verdict
    classes = {
        name: replace(it, reason=in_english(verdict.by_class[name]), reason_code=main_code(verdict.by_class[name]))
        for name, it in record.result.classes.items()
    }
    return replace(
        record.result,
        status="accepted" if verdict.accepted else "abstained",
        confidence=verdict.confidence,
        reason=in_english(verdict.reasons),
        reason_code=main_code(verdict.reasons),
        classes=classes,
    )


def _is_approved(result: Result, decision: Decision | None) -> bool:
    return decision.decision != "rejected" if decision else result.status == "accepted"


def _copies(record: Record, result: Result, decision: Decision | None) -> tuple[dict[str, Copy], dict[str, Any]]:
    """And the columns that name them: the approved copy, or without one the model's."""
    copies, columns = {}, dict[str, Any]()
    is_approved = decision and _is_approved(result, decision)
    for output in (it for it in record.outputs if folder_of(it) != folder_of(BACKGROUND)):
        folder = own_folder = folder_of(output)
        if folder in IF_ABSTAINED and result.status != "accepted":
            own_folder = IF_ABSTAINED[folder]
        elif folder in IF_ABSTAINED and decision:
            own_folder = f"{BEFORE_REVIEW}/{folder}"
        name = ""
        if not (decision and decision.left.get(output) == ""):
            is_redrawn = bool(folder == "previews" and decision and decision.correction)
            copies[name := view_name(own_folder, record.file, suffix_of(output))] = Copy(output, is_redrawn)
        if (
            decision
            and is_approved
            and folder in IF_ABSTAINED
            and not (decision.correction and folder == "probabilities")
            and (decision.has_mask or folder not in ("masks", "crops") or output.endswith(SEG))
        ):
            copies[name := view_name(folder, record.file, suffix_of(output))] = Copy(output, is_reviewed=True)
        if folder in _COLUMN_OF:
            columns.setdefault(_COLUMN_OF[folder], name)
    if decision and is_approved and decision.correction:
        if decision.has_mask:
            copies[view_name(CORRECTED, record.file, PNG)] = Copy(CORRECTED + PNG, is_reviewed=True)
        for called in (it for it in decision.classes if it not in decision.rejected and kind_of(it) != "lung"):
            place = view_name(f"{CORRECTED}/{'_'.join(words(called)) or 'class'}", record.file, PNG)
            copies[place] = Copy(CORRECTED + PNG, is_reviewed=True, of_class=called)
    return copies, columns
