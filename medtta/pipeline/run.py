"""One run, from its surveyed input to its tables."""

import json
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from medtta.abstention.trust import Rule
from medtta.errors import MedttaError
from medtta.io.inventory import quiet_pydicom
from medtta.io.text import now
from medtta.pipeline.job import Job
from medtta.pipeline.model_info import ModelInfo
from medtta.pipeline.scan import Survey
from medtta.pipeline.summary import write_summary
from medtta.progress import Progress
from medtta.settings import Settings
from medtta.store.approval import judged
from medtta.store.calibration import strictest_threshold, thresholds_by_scanner
from medtta.store.database import as_text
from medtta.store.evaluation_files import set_outdated_evaluation_aside
from medtta.store.folders import claim_folder
from medtta.store.index import Index
from medtta.store.opening import MARKER, begin, collect_garbage, open_to_run
from medtta.store.reconciliation import Reconciliation
from medtta.store.results import Result, Run
from medtta.store.scanner_states import load_state
from medtta.store.state_folder import StateFolder
from medtta.store.views import sync_views, touched_files

if TYPE_CHECKING:
    from medtta.pipeline.scheduling import Executor


def execute_run(
    survey: Survey,
    out: Path,
    model_info: ModelInfo,
    settings: Settings,
    executor: Callable[[Job], AbstractContextManager[Executor]],
    *,
    saved: StateFolder | None = None,
    device: str | None,
    progress: Progress,
) -> Run:
    """Start, finish or update the run in `out`. The `executor` runs its tasks, here or on a cluster."""
    radiographs, scanners = [entry for entry in survey.entries if not entry.problem], survey.grouping.identified_by
    notes, remembered = survey.grouping.notes + model_info.notes, saved if settings.episode == "never" else None
    if saved and not remembered:
        notes.append(f"With episode {settings.episode}, no scanner's state is loaded or saved.")
    try:
        with ExitStack() as held, quiet_pydicom():
            index = open_folders(held, out, model_info, settings, saved)
            if index.fact("served"):
                raise MedttaError(f"{out} is the run folder of `medtta serve`; choose a new --out")
            started = time.perf_counter()
            with index.lock:
                (reconciliation := Reconciliation(index, survey.root, survey.entries)).check_input()
                notes += start(index, survey.root, model_info, settings, saved)
                if sync_views(index, touched_files(index)):  # That may have found a mask to be lost.
                    reconciliation = Reconciliation(index, survey.root, survey.entries)
                todo = {entry.file for entry in reconciliation.apply()}
                sync_views(index)
            if survey.headers:
                survey.headers.keep(index)
            for name, identified_by in scanners.items():
                load_state(index, name, identified_by, remembered)

            progress(len(radiographs) - len(todo), len(radiographs))
            batch = datetime.fromisoformat(index.fact("started")).timestamp()
            job = Job(survey.root, out, settings, strictest_threshold(settings, saved), device, batch)
            if todo:
                from medtta.pipeline.scheduling import run_plans  # These import PyTorch.
                from medtta.pipeline.tasks import plan

                with executor(job) as running:
                    plans = plan(index, radiographs, todo, reconciliation.repeats, settings)
                    run_plans(index, plans, running, lambda count: progress(count, len(radiographs)))

            held.enter_context(index.lock)
            thresholds, lapses = thresholds_by_scanner(index, scanners, settings, saved)
            _apply_rules(index, thresholds, model_info.needed(settings), todo)
            collect_garbage(index)
            results = index.results()
            notes += lapses + _moves(index) + set_outdated_evaluation_aside(index, results)
            notes += _judged_by_lungs_alone(results) if any(not it.is_lung for it in model_info.structures) else []
            seconds = {"reading_headers": survey.seconds, "adapting": time.perf_counter() - started}
            facts: dict[str, Any] = {
                "threshold": max(thresholds.values(), default=job.threshold),
                "timings": {name: round(value, 2) for name, value in seconds.items()},
                "counts": {"processed_last_time": len(todo)},
                "ended": now(),
                "_moves": {},
            }
            return write_summary(index, results, thresholds, remembered, notes, **facts)
    except OSError as error:
        raise MedttaError(f"the run stopped: {error}; once that is put right, the same command finishes it") from error


def open_folders(
    held: ExitStack, out: Path, model_info: ModelInfo, settings: Settings, saved: StateFolder | None
) -> Index:
    """Lock both folders, and refuse either if it was made differently."""
    model_info.needed(settings)
    if saved:
        held.enter_context(saved.claimed())
        saved.check(model_info.model, settings.method)
    held.enter_context(claim_folder(out, marker=MARKER, kind="run"))
    return held.enter_context(
        open_to_run(out, model_info.model, saved.path if saved else None, settings.affecting_results())
    )


def start(
    index: Index, root: Path, model_info: ModelInfo, settings: Settings, saved: StateFolder | None, **more: Any
) -> list[str]:
    """Note what makes the run. Returns notes."""
    facts = {"input": str(root), "state": str(saved.path) if saved else None, "settings": settings.affecting_results()}
    notes = begin(index, model_info.model, model_info.judge, facts | model_info.facts() | more)
    return notes + (saved.bind(model_info.model, settings.method) if saved else [])


def _apply_rules(index: Index, thresholds: Mapping[str, float], needed: Sequence[str], new: set[str]) -> None:
    """Finished masks take the present threshold. How many of them that moves is kept until a run has told it."""
    rules = {scanner: Rule(threshold, needed) for scanner, threshold in thresholds.items()}
    stored = {scanner: json.dumps(rule) for scanner, rule in rules.items()}
    held = index.stream("SELECT file, scanner, rule FROM results WHERE has_mask AND NOT is_removed")
    differing = [as_text(file) for file, scanner, rule in held if rule != stored[scanner]]
    with index.transaction():
        moves = Counter[str](index.fact("_moves", {}))
        for record in filter(None, map(index.record, differing)):
            index.set_rule(record.file, rule := rules[record.result.scanner])
            status = judged(replace(record, rule=rule)).status
            if record.file not in new and status != judged(record).status and not index.approval(record).decision:
                moves[_move(record.rule, rule, status)] += 1
        index.note(_moves=moves)
    sync_views(index)


def _move(earlier: Rule, rule: Rule, status: str) -> str:
    why = f"the threshold is {rule.threshold:g}, and was {earlier.threshold:g}"
    why = why if rule.threshold != earlier.threshold else "other classes are needed now"
    return f"Masks moved to {'masks' if status == 'accepted' else 'abstained'}/, since {why}"


def _moves(index: Index) -> list[str]:
    return [f"{move}: {count}." for move, count in index.fact("_moves").items()]


def _judged_by_lungs_alone(results: Iterable[Result]) -> list[str]:
    count = sum(result.is_chest and not result.classes for result in results)
    note = "Results from a release that judged only the lungs: {}. A new --out would adapt and judge all their classes."
    return [note.format(count)] if count else []
