"""One run, from its surveyed input to its tables."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path

from medtta.abstention.verdict import reason_for
from medtta.anatomy.reference import Reference
from medtta.errors import MedttaError
from medtta.io.inventory import Entry, quiet_pydicom
from medtta.models.loading import Model, value_range_notes
from medtta.pipeline.scan import Survey, left_out
from medtta.pipeline.scanner_states import check_in, check_out
from medtta.pipeline.summary import summarise
from medtta.pipeline.tasks import Task, plan
from medtta.pipeline.thresholds import apply_thresholds, strictest_threshold, thresholds_by_scanner
from medtta.pipeline.worker import Job
from medtta.report.page import write_report
from medtta.settings import Settings
from medtta.store.evaluation_files import set_outdated_evaluation_aside
from medtta.store.folders import claim_folder
from medtta.store.journal import Record, all_records
from medtta.store.own_files import Ledger, set_aside_notes, size_of
from medtta.store.results import Flag, Result, Run, ScannerSummary, as_table
from medtta.store.retired import RetiredResults
from medtta.store.run_folder import RunFolder
from medtta.store.state_folder import StateFolder

Progress = Callable[[int, int], object]
"""Called with how many more radiographs are finished, and how many there are in all."""
Execute = Callable[[Iterable[Task], Job, Callable[[int], object]], None]


def execute_run(
    survey: Survey,
    out: Path,
    model: Model,
    reference: Reference,
    settings: Settings,
    execute: Execute,
    *,
    saved: StateFolder | None = None,
    device: str | None,
    progress: Progress,
) -> Run:
    """Start, finish or update the run in `out`. `execute` runs its tasks, here or on a cluster."""
    radiographs, notes = [entry for entry in survey.entries if not entry.problem], list(survey.grouping.notes)
    notes += value_range_notes(model)
    remembered = saved if settings.episode == "never" else None
    if saved and not remembered:
        notes.append(f"With episode {settings.episode}, no scanner's state is loaded or saved.")
    try:
        with ExitStack() as held, quiet_pydicom():
            folder = _claim(held, survey, out, model, reference, settings, saved, notes)
            started, done = time.perf_counter(), folder.begin(survey.root, survey.entries)
            check_out({entry.scanner for entry in radiographs}, out, remembered)
            progress(len(done), len(radiographs))
            calibration = saved.description().get("calibration") if saved else None
            job = Job(survey.root, out, settings, strictest_threshold(settings, calibration), device)
            execute(plan(radiographs, done, settings), job, lambda count: progress(count, len(radiographs)))

            records = all_records(out)
            thresholds, lapses = thresholds_by_scanner(folder, survey.grouping.identified_by, settings, calibration)
            apply_thresholds(folder, survey.root, records, {it.file: thresholds[it.scanner] for it in radiographs})
            RetiredResults(out).clear_replaced(records)
            results = [_result(entry, records, thresholds, out) for entry in survey.entries]
            scanners = _summaries(survey, results, thresholds, out)
            if remembered:
                notes += [note for scanner in scanners for note in check_in(scanner, out, remembered)]

            threshold = max(thresholds.values(), default=job.threshold)
            run = Run(out, settings.method, model.name, model.hash, threshold, results, scanners, notes + lapses)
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
    reference: Reference,
    settings: Settings,
    saved: StateFolder | None,
    notes: list[str],
) -> RunFolder:
    """Lock both folders. Everything that can refuse the run does so before either is changed."""
    if saved:
        held.enter_context(saved.claimed())
        saved.check(model, settings.method)
    held.enter_context(claim_folder(out, marker="run.json", kind="run"))
    identity = {"state": saved and str(saved.path), "settings": settings.affecting_results()}
    folder = RunFolder(out, model, identity, reference.name)
    folder.check_input(survey.root, survey.entries)
    if folder.has_new_model:
        notes.append(
            "This run was begun with the earlier shipped model. Its finished masks are kept, and its scanners are "
            "fitted again for any new files; a new --out would segment them all with today's model."
        )
    if saved:
        notes += saved.bind(model, settings.method)
    return folder


def _result(entry: Entry, records: Mapping[str, Record], thresholds: Mapping[str, float], out: Path) -> Result:
    if entry.problem:
        return left_out(entry, entry.problem)
    record = records[entry.file]
    result = replace(record.result, scanner=entry.scanner)
    if record.masks:
        is_accepted = result.status == "accepted"
        reason = "" if is_accepted else reason_for(record.doubts, result.confidence or 0, thresholds[entry.scanner])
        result = replace(result, reason=reason)
    if result.mask and size_of(out / result.mask) is None:
        note = f"a person took its mask out of {result.mask.partition('/')[0]}/"
        result = replace(result, mask="", note="; ".join(filter(None, [result.note, note])))
    return result


def _summaries(
    survey: Survey, results: list[Result], thresholds: Mapping[str, float], out: Path
) -> list[ScannerSummary]:
    by_scanner = defaultdict(list)
    for result in results:
        by_scanner[result.scanner].append(result)
    scanners = sorted(survey.grouping.identified_by.items())
    summaries = [summarise(name, tags, by_scanner[name], out, thresholds[name]) for name, tags in scanners]
    return sorted(
        summaries, key=lambda summary: summary.expected_dice_after or summary.confidence or 2
    )  # Worst first; those without chests last


def _publish(run: Run, folder: RunFolder, processed: int, timings: dict[str, float]) -> None:
    ledger = Ledger(run.path)
    run.notes.extend(set_outdated_evaluation_aside(run.path, run.results))
    ledger.write("results.csv", as_table(Result, run.results))
    ledger.write("flagged.csv", as_table(Flag, run.flagged))
    write_report(run)
    if notes := set_aside_notes(run.path):
        run.notes.extend(notes)
        write_report(run)
    folder.describe(
        finished=True,
        model=run.model,
        threshold=run.threshold,
        counts=run.counts | {"flagged_studies": len(run.flagged), "processed_last_time": processed},
        timings={name: round(seconds, 2) for name, seconds in timings.items()},
        scanners=[asdict(summary) for summary in run.scanners],
        notes=run.notes,
    )
