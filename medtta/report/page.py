"""The run's page. As report.html it opens from disk, read-only; `medtta review` serves the same one."""

from collections import defaultdict
from datetime import date
from functools import cache
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup

from medtta.io.text import printable
from medtta.store.evaluation_files import read_evaluation
from medtta.store.index import Index
from medtta.store.results import STATUSES

BINS = np.r_[0, np.linspace(0.8, 1, 21)]
"""Of the confidence histograms: everything under 0.8, then steps of 0.01."""
LOWEST_PLOTTED = 0.8


def render_page(index: Index, served: bool) -> str:
    run, evaluation = index.as_run(index.results(only_flagged=True)), read_evaluation(index.run)
    rows, confidences = index.query("SELECT card, scanner, confidence FROM rows ORDER BY rank, file"), defaultdict(list)
    for _, scanner, confidence in rows:
        if confidence is not None:
            confidences[scanner].append(confidence)
    cards = ",".join([row[0] for row in rows]).replace("<", r"\u003c")  # No text can then end the script element.

    return _template().render(
        run=run,
        served=served,
        has_other_classes=len(index.fact("classes", ())) > len(index.fact("lung_classes", ())),
        statuses=STATUSES,
        counts=index.counts(),
        rows=Markup(f"[{cards}]"),
        dice=[(printable(it["file"]), it["dice"]) for it in evaluation["files"]] if evaluation else [],
        histograms=[np.histogram(confidences[it.scanner], BINS)[0].tolist() for it in run.scanners],
        bins=BINS.tolist(),
        trends=[_trend(summary.days) for summary in run.scanners],
        evaluation=evaluation,
        curve=_curve(evaluation) if evaluation else None,
    )


@cache
def _template() -> Template:
    environment = Environment(loader=PackageLoader("medtta", "report"), autoescape=True, undefined=StrictUndefined)
    environment.filters["figure"] = lambda value, form=".3f": "n/a" if value is None else format(value, form)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.get_template("report.html")


def _curve(evaluation: dict[str, Any]) -> dict[str, Any]:
    """The risk-coverage curve on a square of side 1, with risk upwards."""
    top = float(np.ceil(max(risk for _, risk in evaluation["risk_coverage"]) * 50 + 0.01) / 50)
    return {"top": top, "points": [(coverage, 1 - risk / top) for coverage, risk in evaluation["risk_coverage"]]}


def _trend(days: dict[str, dict[str, float]]) -> list[dict[str, Any]]:
    """Each day with its place on a square of side 1. One day is no trend."""
    numbers = [date.fromisoformat(day).toordinal() for day in days]
    return [
        figures
        | {"date": day, "x": (number - numbers[0]) / (numbers[-1] - numbers[0])}
        | {"y": min((1 - figures["confidence"]) / (1 - LOWEST_PLOTTED), 1)}
        for number, (day, figures) in zip(numbers, days.items(), strict=True)
        if len(days) > 1
    ]
