"""The figures of approved masks, less any that the picture's edge would make wrong."""

from collections.abc import Iterator
from typing import Any

from medtta.anatomy.names import kind_of
from medtta.imaging.measurements import Measured
from medtta.store.records import Decision, Record
from medtta.store.results import Result

COLUMNS = ("file", "class", "area_mm2", "area_px", "left", "top", "right", "bottom", "spacing_kind", "note")
_NOT_WHOLE = {"cut_off", "whited_out", "short_lung", "no_pair_of_lungs"}
CUT_OFF = "the picture doesn't show the whole chest"


def measured_of(record: Record, decision: Decision | None) -> Measured:
    return Measured(*decision.measured) if decision and decision.correction else record.measured


def _faults(record: Record) -> set[str]:
    return {reason.code for trust in record.trusts.values() for reason in trust.faults}


def cardiothoracic_ratio(record: Record, decision: Decision | None, result: Result) -> float | None:
    """Of an approved radiograph. A class that `--classes` left out counts only if it is trusted, or a person saw it."""
    is_trusted = decision or not any(
        it.reason for name, it in result.classes.items() if kind_of(name) in ("lung", "heart")
    )
    is_whole = record.has_both_walls and not _faults(record) & _NOT_WHOLE
    return measured_of(record, decision).cardiothoracic_ratio if is_trusted and is_whole else None


def measurement_rows(record: Record, decision: Decision | None, result: Result) -> Iterator[dict[str, Any]]:
    """Of an approved radiograph, for each class that is approved."""
    is_cut = "cut_off" in _faults(record)
    pixel = (
        None
        if is_cut or not (result.row_spacing and result.column_spacing)
        else result.row_spacing * result.column_spacing
    )
    for name, (area, box) in measured_of(record, decision).classes.items():
        if decision or not (name in result.classes and result.classes[name].reason):
            figures = pixel and round(area * pixel, 2), area, *(box or [None] * 4)
            yield dict(zip(COLUMNS, (result.file, name, *figures, result.spacing_kind, CUT_OFF * is_cut), strict=True))
