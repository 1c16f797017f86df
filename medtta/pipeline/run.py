"""One run, from its surveyed input to its tables."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path

from medtta.errors import MedttaError
from medtta.io.inventory import quiet_pydicom
from medtta.models.loading import Model
from medtta.pipeline.scan import Survey, left_out
from medtta.pipeline.tasks import Task, plan
from medtta.pipeline.worker import Job
from medtta.report.page import write_report
from medtta.settings import MIN_CONFIDENCE, Settings
from medtta.store.folders import claim_folder
from medtta.store.journal import Journal
from medtta.store.results import Flag, Result, Run, ScannerSummary, write_rows
from medtta.store.run_folder import RunFolder
from medtta.store.scanner_states import check_in, check_out, summarise
from medtta.store.state_folder import StateFolder

Progress = Callable[[int, int], object]
"""Called with how many more radiographs are finished, and how many there are in all."""
Execute = Callable[[Iterable[Task], Job, Callable[[int], object]], None]


def execute_run(
    survey: Survey,
    out: Path,
    model: Model,
    settings: Settings,
    execute: Execute,
    *,
    saved: StateFolder | None = None,
    device: str | None,
    progress: Progress,
) -> Run:
    """Start, finish or update the run in `out`. `execute` runs its tasks, here or on a cluster."""
    radiographs, notes = [entry for entry in survey.entries if not entry.problem], list(survey.grouping.notes)
    remembered = saved if settings.episode == "never" else None
    if saved and not remembered:
        notes.append(f"With episode {settings.episode}, no scanner's state is loaded or saved.")
    try:
        with ExitStack() as held, quiet_pydicom():
            folder = _claim(held, survey, out, model, settings, saved, notes)
            started, done = time.perf_counter(), folder.begin(survey.root, survey.entries)
            check_out({entry.scanner for entry in radiographs}, out, remembered)
            progress(len(done), len(radiographs))
            job = Job(survey.root, out, settings, folder.description["threshold"], device)
            execute(plan(radiographs, done, settings), job, lambda count: progress(count, len(radiographs)))

            results, scanners = _gather(survey, job)
            if remembered:
                notes += [note for scanner in scanners for note in check_in(scanner, out, remembered)]
            run = Run(out, settings.method, model.name, model.hash, job.threshold, results, scanners, notes)
            timings = {"reading_headers": survey.seconds, "adapting": time.perf_counter() - started}
            _publish(run, folder, len(radiographs) - len(done), timings)
            return run
    except OSError as error:
        raise MedttaError(f"the run stopped: {error}; once that is put right, the same command finishes it") from error


def _claim(
    held: ExitStack,
    survey: Survey,
    out: Path,
    model: Model,
    settings: Settings,
    saved: StateFolder | None,
    notes: list[str],
) -> RunFolder:
    """Lock both folders. Everything that can refuse the run does so before either is changed."""
    if saved:
        held.enter_context(saved.claimed())
        saved.check(model.hash, settings.method)
    held.enter_context(claim_folder(out, marker="run.json", kind="run"))
    identity = {"model_hash": model.hash, "state": saved and str(saved.path), "settings": settings.affecting_results()}
    wanted = settings.min_confidence or (saved and saved.threshold()) or MIN_CONFIDENCE
    folder = RunFolder(out, identity, wanted)
    folder.check_input(survey.root, survey.entries)
    if (threshold := folder.description["threshold"]) != wanted:
        notes.append(f"This run keeps its threshold of {threshold:g}; a new --out would use {wanted:g}.")
    if saved:
        saved.bind(model.hash, settings.method)
    return folder


def _gather(survey: Survey, job: Job) -> tuple[list[Result], list[ScannerSummary]]:
    found = {record.result.file: record.result for journal in Journal.all_of(job.run) for record in journal.records()}
    results, by_scanner = [], defaultdict(list)
    for entry in survey.entries:
        result = left_out(entry, entry.problem) if entry.problem else replace(found[entry.file], scanner=entry.scanner)
        results.append(result)
        by_scanner[entry.scanner].append(result)
    scanners = sorted(survey.grouping.identified_by.items())
    return results, [summarise(name, tags, by_scanner[name], job.run, job.threshold) for name, tags in scanners]


def _publish(run: Run, folder: RunFolder, processed: int, timings: dict[str, float]) -> None:
    write_rows(run.path / "results.csv", Result, run.results)
    write_rows(run.path / "flagged.csv", Flag, run.flagged)
    write_report(run)
    folder.describe(
        finished=True,
        model=run.model,
        counts=run.counts | {"flagged_studies": len(run.flagged), "processed_last_time": processed},
        timings={name: round(seconds, 2) for name, seconds in timings.items()},
        scanners=[asdict(summary) for summary in run.scanners],
        notes=run.notes,
    )
