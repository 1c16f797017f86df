"""Each file's row, kept ready in each form, so that the tables and the page of any run are quick to write."""

import json
from collections.abc import Iterable
from urllib.parse import quote

from medtta.io.tables import table_text
from medtta.io.text import printable
from medtta.reasons import UNDER_THRESHOLD, in_english
from medtta.store.approval import Approval
from medtta.store.index import Index
from medtta.store.measurements import COLUMNS, measurement_rows
from medtta.store.records import Record
from medtta.store.results import is_doubtful, needs_review, rank, results_table


def put_rows(index: Index, approvals: Iterable[Approval]) -> None:
    classes, is_served = index.fact("classes", {}).values(), index.fact("served")

    def columns(approval: Approval) -> tuple:
        it, place = approval.result, approval.record.time if is_served else 0
        confidence = None if _is_ruled_out(approval.record) else it.confidence
        verdict = it.scanner, it.status, is_doubtful(it), it.review, confidence
        texts = (
            printable(it.file),
            it.study_uid,
            it.sop_uid,
            quote(it.preview),
            printable(_reason(approval)),
            printable(it.note),
        )
        card = json.dumps([*verdict, *texts], separators=(",", ":"))  # As list.js unpacks it
        forms = card, results_table([it], classes, header=False), json.dumps(it.as_list(), separators=(",", ":"))
        measured = measurement_rows(approval.record, approval.decision, it) if approval.is_approved else ()
        return (
            it.file,
            place,
            rank(it),
            it.status,
            needs_review(it),
            it.scanner,
            confidence,
            *forms,
            table_text(COLUMNS, measured, header=False),
        )

    index.for_each(f"REPLACE INTO rows VALUES (?{', ?' * 10})", map(columns, approvals))


def _reason(approval: Approval) -> str:
    """The card shows the confidence itself, so the threshold is named only where there is no other reason."""
    reasons = approval.record.verdict.reasons if approval.record.trusts else ()
    return in_english(it for it in reasons if it.code not in UNDER_THRESHOLD) or approval.result.reason


def _is_ruled_out(record: Record) -> bool:
    """Its confidence was then only set under every threshold, and is no figure to show."""
    return any(it.faults for name, it in record.trusts.items() if name in (record.rule.needed or record.trusts))
