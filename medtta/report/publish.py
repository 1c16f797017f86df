"""Writing what people read of a run: its tables, its page and run.json."""

import json
from dataclasses import asdict
from typing import Any

from medtta.io.atomic import write_atomically
from medtta.report.page import write_report
from medtta.store.own_files import Ledger, set_aside_notes
from medtta.store.results import Flag, Run, as_table, read_description, results_table


def publish(run: Run, counts: dict[str, int] | None = None, **more: Any) -> None:
    """Hold the run's `tables_lock`. `counts` and `more` go into run.json."""
    ledger, flags, description = Ledger(run.path), run.flagged, read_description(run.path)
    ledger.write("results.csv", results_table(run.results, description.get("classes", {}).values()))
    ledger.write("flagged.csv", as_table(Flag, flags))
    if not ledger.holds_own("report.html"):
        write_report(run)  # That sets a person's page aside, which the next one must mention.
    run.notes[:] = [note for note in run.notes if not note.startswith("Files kept in ")] + set_aside_notes(run.path)
    write_report(run)
    description |= more | {
        "finished": True,
        "model": run.model,
        "threshold": run.threshold,
        "counts": description.get("counts", {}) | run.counts | {"flagged_studies": len(flags)} | (counts or {}),
        "scanners": [asdict(summary) for summary in run.scanners],
        "notes": run.notes,
    }
    write_atomically(run.path / "run.json", json.dumps(description, indent=2), durable=True)
