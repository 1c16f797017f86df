"""The files that `evaluate` adds to a run, which hold only while the run's results stay as they were."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from medtta.io.text import digest
from medtta.store.index import Index
from medtta.store.own_files import set_aside, size_of
from medtta.store.results import Result

EVALUATION_FILES = (
    "evaluation.csv",
    "evaluation_files.csv",
    "evaluation_groups.csv",
    "label_problems.csv",
    "acceptance.html",
    "evaluation.json",
)


def read_evaluation(run: Path) -> dict[str, Any] | None:
    return json.loads((run / "evaluation.json").read_bytes()) if size_of(run / "evaluation.json") else None


def results_digest(results: Iterable[Result]) -> str:
    """Of all that an evaluation depends on."""
    scored = sorted((it.file, it.scanner, it.status, it.confidence or 0.0) for it in results if it.scanner)
    return digest(json.dumps(scored))


def set_outdated_evaluation_aside(index: Index, results: Iterable[Result]) -> list[str]:
    """Returns notes."""
    run = index.run
    if size_of(run / "evaluation.json") is None or index.fact("_evaluated") == results_digest(results):
        return []
    for name in EVALUATION_FILES:
        if size_of(run / name) is not None:
            set_aside(run, name)
    return ["The results have changed since they were evaluated; run `medtta evaluate` again."]
