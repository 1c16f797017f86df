"""The run's page. As report.html it opens from disk, read-only; `medtta review` serves the same one."""

from datetime import date
from functools import cache
from typing import Any
from urllib.parse import quote

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from medtta.io.text import printable
from medtta.store.evaluation_files import read_evaluation
from medtta.store.own_files import Ledger
from medtta.store.results import STATUSES, Run, is_doubtful, read_description, worst_first

BINS = np.r_[0, np.linspace(0.8, 1, 21)]
"""Of the confidence histograms: everything under 0.8, then steps of 0.01."""
LOWEST_PLOTTED = 0.8


def write_report(run: Run) -> None:
    Ledger(run.path).write("report.html", render_page(run, served=False))


def render_page(run: Run, served: bool) -> str:
    evaluation, description = read_evaluation(run.path), read_description(run.path)
    dice = {score["file"]: score["dice"] for score in evaluation["files"]} if evaluation else {}
    scanners = {summary.scanner: index for index, summary in enumerate(run.scanners)}

    rows, confidences = [], [list[float]() for _ in scanners]
    for it in sorted(run.results, key=lambda it: (not is_doubtful(it), it.status == "skipped", *worst_first(it))):
        scanner = scanners.get(it.scanner, -1)
        verdict = scanner, it.status, is_doubtful(it), it.review, it.confidence, dice.get(it.file)
        names = printable(it.file), it.study_uid, it.sop_uid, quote(it.preview)
        rows.append([*verdict, *names, printable(it.reason), printable(it.note)])  # As list.js unpacks them
        if it.confidence is not None and scanner >= 0:
            confidences[scanner].append(it.confidence)

    return _template().render(
        run=run,
        served=served,
        has_other_classes=len(description.get("classes", ())) > len(description.get("lung_classes", ())),
        statuses=STATUSES,
        rows=rows,
        histograms=[np.histogram(values, BINS)[0].tolist() for values in confidences],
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
