"""Writing what people read of a run: its tables, its page and run.json. None of them is ever read back."""

from medtta.io.tables import table_text
from medtta.report.page import render_page
from medtta.store import measurements
from medtta.store.deliveries import Delivery, deliveries, still_withdrawn
from medtta.store.index import Index
from medtta.store.own_files import Ledger, set_aside_notes
from medtta.store.records import REVIEW_COLUMNS, Decision
from medtta.store.results import Flag, as_table, flags_of, results_table

SENT_COLUMNS = ("time", "file", "seg_uid", "label", "to")
WITHDRAWN_COLUMNS = ("withdrawn", "file", "seg_uid", "label", "to", "why", "rejection_note")


def write_tables(index: Index) -> None:
    """One that a person has edited is set aside first."""
    with index.lock:
        ledger, flags = Ledger(index.run), flags_of(index.results(only_flagged=True))
        header = results_table([], index.fact("classes", {}).values())
        ledger.write("results.csv", header + "".join(index.column("SELECT line FROM rows ORDER BY place, file")))
        measured = index.column("SELECT measurements FROM rows ORDER BY place, file")
        ledger.write("measurements.csv", table_text(measurements.COLUMNS, []) + "".join(measured))
        ledger.write("flagged.csv", as_table(Flag, flags))
        write_reviews(index)
        write_sent(index)
        notes = _write_delivery_problems(index)
        ledger.set_aside_if_edited("report.html")  # Before the notes, which count what is set aside
        counts = index.fact("counts", {}) | index.counts() | {"flagged_studies": len(flags)}
        index.note(counts=counts, _table_notes=notes + set_aside_notes(index.run))
        ledger.write("report.html", render_page(index, served=False))
        index.write_description()


def write_reviews(index: Index, new: Decision | None = None) -> None:
    """With only a `new` decision to add, the time doesn't grow with the table."""
    ledger = Ledger(index.run)
    is_added = new and ledger.append("reviews.csv", table_text(REVIEW_COLUMNS, [vars(new)], header=False))
    if not is_added and (decisions := index.decisions()):
        ledger.write("reviews.csv", table_text(REVIEW_COLUMNS, map(vars, decisions)))


def write_sent(index: Index, new: Delivery | None = None) -> None:
    ledger = Ledger(index.run)
    is_added = new and ledger.append("sent.csv", table_text(SENT_COLUMNS, [vars(new)], header=False))
    if not is_added and (sent := deliveries(index)):
        ledger.write("sent.csv", table_text(SENT_COLUMNS, map(vars, sent)))


def _write_delivery_problems(index: Index) -> list[str]:
    """What the service's operator has to see to. Returns notes."""
    given_up = index.query("SELECT file, given_up FROM outbox WHERE given_up != ''")
    undelivered, notes = [{"file": file, "why": why} for file, why in given_up], []
    for name, columns, rows, what in (
        ("withdrawn.csv", WITHDRAWN_COLUMNS, [*map(vars, still_withdrawn(index))], "were sent, and no longer stand"),
        ("undelivered.csv", ("file", "why"), undelivered, "the PACS would not take"),
    ):
        if rows or (index.run / name).exists():
            Ledger(index.run).write(name, table_text(columns, rows))
        notes += [f"Results that {what}, listed in {name}: {len(rows)}."] * bool(rows)
    return notes
