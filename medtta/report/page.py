"""The run's page. As report.html it opens from disk, read-only; `medtta review` serves the same one."""

from collections import defaultdict
from datetime import date
from functools import cache
from itertools import cycle
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup

from medtta.anatomy.names import side_of
from medtta.io.names import words
from medtta.io.text import printable
from medtta.io.thumbnail import COLOURS
from medtta.store import spot_check
from medtta.store.classes import LUNGS, class_kinds, exclusive_classes
from medtta.store.evaluation_files import read_evaluation
from medtta.store.index import Index
from medtta.store.layout import LABEL_OUTLINES

BINS = np.r_[0, np.linspace(0.8, 1, 21)]
"""Of the confidence histograms: everything under 0.8, then steps of 0.01."""
STATUS_WORDS = {"accepted": "accepted", "abstained": "flagged", "failed": "failed", "skipped": "skipped"}
TAG_WORDS = {"Manufacturer": "maker", "ManufacturerModelName": "model", "DeviceSerialNumber": "serial number"}
"""Any other keyword is only taken apart into its words."""


def render_page(index: Index, served: bool) -> str:
    run, evaluation = index.as_run(index.results(only_flagged=True)), read_evaluation(index.run)
    rows, confidences = index.query("SELECT card, scanner, confidence FROM rows ORDER BY rank, file"), defaultdict(list)
    for _, scanner, confidence in rows:
        if confidence is not None:
            confidences[scanner].append(confidence)
    cards = ",".join([row[0] for row in rows]).replace("<", r"\u003c")  # No text can then end the script element.

    return template("report.html").render(
        run=run,
        served=served,
        classes=_classes(index),
        spot_check={
            "offered": [*map(printable, spot_check.offered(index))],
            "checked": [*map(printable, spot_check.checked(index))],
        },
        label_outlines=index.fact("_label_outlines", LABEL_OUTLINES),
        statuses=STATUS_WORDS,
        tag_words=TAG_WORDS,
        counts=index.counts(),
        rows=Markup(f"[{cards}]"),
        dice=[(printable(it["file"]), it["dice"]) for it in evaluation["files"]] if evaluation else [],
        histograms=[np.histogram(confidences[it.scanner], BINS)[0].tolist() for it in run.scanners],
        bins=BINS.tolist(),
        trends=[_trend(summary.days) for summary in run.scanners],
        evaluation=evaluation,
        curve=_curve(evaluation) if evaluation else None,
    )


def _classes(index: Index) -> list[dict[str, Any]]:
    exclusive = exclusive_classes(index)
    return [
        {
            "name": name,
            "kind": kind,
            "side": side_of(name),
            "exclusive": name in exclusive,
            "colour": f"#{bytes(colour).hex()}",
        }
        for (name, kind), colour in zip((class_kinds(index) or {LUNGS: "lung"}).items(), cycle(COLOURS))
    ]


@cache
def template(name: str) -> Template:
    environment = Environment(loader=PackageLoader("medtta", "report"), autoescape=True, undefined=StrictUndefined)
    environment.filters["figure"] = lambda value, form=".3f": "n/a" if value is None else format(value, form)
    environment.filters["words"] = lambda keyword: " ".join(words(keyword))
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.get_template(name)


def _curve(evaluation: dict[str, Any]) -> dict[str, Any]:
    """The risk-coverage curve on a square of side 1, with risk upwards."""
    top = float(np.ceil(max(risk for _, risk in evaluation["risk_coverage"]) * 50 + 0.01) / 50)
    return {"top": top, "points": [(coverage, 1 - risk / top) for coverage, risk in evaluation["risk_coverage"]]}


def _trend(days: dict[str, dict[str, float]]) -> dict[str, Any] | None:
    """Each day with its place on a square of side 1, and the confidence at its `bottom`. One day is no trend."""
    if len(days) < 2:
        return None
    numbers = [date.fromisoformat(day).toordinal() for day in days]
    bottom = min(0.9, np.floor(10 * min(it["confidence"] for it in days.values())) / 10)
    places = [
        figures
        | {"date": day, "x": (number - numbers[0]) / (numbers[-1] - numbers[0])}
        | {"y": (1 - figures["confidence"]) / (1 - bottom)}
        for number, (day, figures) in zip(numbers, days.items(), strict=True)
    ]
    return {"days": places, "bottom": bottom}
