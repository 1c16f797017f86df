"""report.html: one page that opens from disk, beside its previews."""

from typing import Any
from urllib.parse import quote

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from medtta.io.text import printable
from medtta.store.evaluation_files import read_evaluation
from medtta.store.own_files import Ledger
from medtta.store.results import STATUSES, Run, needs_review, worst_first

BINS = np.r_[0, np.linspace(0.8, 1, 21)]
"""Of the confidence histograms: everything under 0.8, then steps of 0.01."""


def write_report(run: Run) -> None:
    evaluation = read_evaluation(run.path)
    dice = {score["file"]: score["dice"] for score in evaluation["files"]} if evaluation else {}
    scanners = {summary.scanner: index for index, summary in enumerate(run.scanners)}

    rows, confidences = [], [list[float]() for _ in scanners]
    for it in sorted(
        run.results, key=lambda result: (not needs_review(result), result.status == "skipped", *worst_first(result))
    ):
        scanner = scanners.get(it.scanner, -1)
        text = (
            printable(it.file),
            it.study_uid,
            printable("; ".join(filter(None, [it.reason, it.note]))),
            quote(it.preview),
        )
        rows.append([scanner, it.status, needs_review(it), it.confidence, dice.get(it.file), *text])
        if it.confidence is not None:
            confidences[scanner].append(it.confidence)

    environment = Environment(loader=PackageLoader("medtta", "report"), autoescape=True, undefined=StrictUndefined)
    environment.filters["figure"] = lambda value, form=".3f": "n/a" if value is None else format(value, form)
    page = environment.get_template("report.html").render(
        run=run,
        statuses=STATUSES,
        rows=rows,
        histograms=[np.histogram(values, BINS)[0].tolist() for values in confidences],
        bins=BINS.tolist(),
        evaluation=evaluation,
        curve=_curve(evaluation) if evaluation else None,
    )
    Ledger(run.path).write("report.html", page)


def _curve(evaluation: dict[str, Any]) -> dict[str, Any]:
    """The risk-coverage curve on a square of side 1, with risk upwards."""
    top = float(np.ceil(max(risk for _, risk in evaluation["risk_coverage"]) * 50 + 0.01) / 50)
    return {"top": top, "points": [(coverage, 1 - risk / top) for coverage, risk in evaluation["risk_coverage"]]}
