"""One run, from its surveyed input to its tables."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from medtta.anatomy.reference import Reference
from medtta.errors import MedttaError, Unreadable
from medtta.io.inventory import Entry, quiet_pydicom
from medtta.io.text import now
from medtta.models.loading import Model, model_notes
from medtta.pipeline.progress import Progress
from medtta.pipeline.scan import Survey, left_out
from medtta.pipeline.scanner_states import check_in, check_out
from medtta.pipeline.summary import history_of, summarise, worst_first
from medtta.pipeline.tasks import Task, plan
from medtta.pipeline.thresholds import apply_thresholds, decided_anew, strictest_threshold, thresholds_by_scanner
from medtta.pipeline.worker import Job
from medtta.report.publish import publish
from medtta.settings import Settings
from medtta.store.approved import Approvals
from medtta.store.evaluation_files import set_outdated_evaluation_aside
from medtta.store.folders import claim_folder, tables_lock
from medtta.store.journal import Record, all_records
from medtta.store.layout import folder_of
from medtta.store.own_files import size_of
from medtta.store.results import Result, Run, ScannerSummary
from medtta.store.retired import RetiredResults
from medtta.store.reviews import LAPSED, Reviews
from medtta.store.run_folder import RunFolder
from medtta.store.state_folder import StateFolder

Execute = Callable[[Iterable[Task], Job, Callable[[int], object]], None]
EARLIER_VERDICT = "abstained on at an earlier threshold"
NEW_MODEL = (
    "This run was begun with the earlier shipped model. Its finished masks are kept, and its scanners are fitted again "
    "for any new files; a new --out would segment them all with today's model."
)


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
    notes += model_notes(model)
    remembered = saved if settings.episode == "never" else None
    if saved and not remembered:
        notes.append(f"With episode {settings.episode}, no scanner's state is loaded or saved.")
    try:
        with ExitStack() as held, quiet_pydicom():
            folder = open_folders(held, out, model, reference, settings, saved)
            folder.check_input(survey.root, survey.entries)
            notes += [NEW_MODEL] * folder.has_new_model + (saved.bind(model, settings.method) if saved else [])
            with tables_lock(out):
                started, done = time.perf_counter(), folder.begin(survey.root, survey.entries)
            check_out({entry.scanner for entry in radiographs}, out, remembered)
            progress(len(done), len(radiographs))
            calibration = saved.description().get("calibration") if saved else None
            batch = datetime.fromisoformat(folder.description["started"]).timestamp()
            job = Job(survey.root, out, settings, strictest_threshold(settings, calibration), device, batch)
            execute(plan(radiographs, done, settings), job, lambda count: progress(count, len(radiographs)))

            held.enter_context(tables_lock(out))
            records = done
            if len(done) < len(radiographs):
                folder.remove_partial_files()  # Of lost workers
                records = all_records(out)
            thresholds, lapses = thresholds_by_scanner(folder, survey.grouping.identified_by, settings, calibration)
            wanted, needed = (
                {it.file: thresholds[it.scanner] for it in radiographs},
                model.classes.needed(settings.classes),
            )
            records = {file: decided_anew(it, wanted[file], needed) if it.masks else it for file, it in records.items()}
            apply_thresholds(folder, records, wanted)
            RetiredResults(out).clear_replaced(records)
            approvals = Approvals(out, folder.description, Reviews(out))
            results = [_result(entry, records.get(entry.file), approvals) for entry in survey.entries]
            scanners, more = conclude(survey.grouping.identified_by, results, records, thresholds, out, remembered)

            threshold = max(thresholds.values(), default=job.threshold)
            notes += more + lapses + set_outdated_evaluation_aside(out, results) + _lapsed_decisions(results)
            notes += _judged_by_lungs_alone(results) if model.classes.others else []
            run = Run(out, settings.method, model.name, model.hash, threshold, results, scanners, notes)
            seconds = {"reading_headers": survey.seconds, "adapting": time.perf_counter() - started}
            timings = {name: round(value, 2) for name, value in seconds.items()}
            publish(run, {"processed_last_time": len(radiographs) - len(done)}, timings=timings, ended=now())
            return run
    except OSError as error:
        raise MedttaError(f"the run stopped: {error}; once that is put right, the same command finishes it") from error


def open_folders(
    held: ExitStack, out: Path, model: Model, reference: Reference, settings: Settings, saved: StateFolder | None
) -> RunFolder:
    """Lock both folders, and refuse either if it was made differently. Nothing is changed."""
    model.classes.needed(settings.classes)
    if saved:
        held.enter_context(saved.claimed())
        saved.check(model, settings.method)
    held.enter_context(claim_folder(out, marker="run.json", kind="run"))
    identity = {"state": saved and str(saved.path), "settings": settings.affecting_results()}
    folder = RunFolder(out, model, identity, reference.name)
    Reviews(out)  # One that can't be read must not stop the run at its end.
    numbered = dict(enumerate(model.structures, 1))
    folder.description |= {
        "model_source": model.source,
        "classes": {str(number): it.name for number, it in numbered.items()},
        "class_kinds": {str(number): it.kind for number, it in numbered.items()},
        "lung_classes": [number for number, it in numbered.items() if it.is_lung],
    }
    return folder


def conclude(
    identified_by: Mapping[str, dict[str, str]],
    results: Iterable[Result],
    records: Mapping[str, Record],
    thresholds: Mapping[str, float],
    out: Path,
    saved: StateFolder | None,
) -> tuple[list[ScannerSummary], list[str]]:
    """Summarise each scanner, and save its state. Returns notes too."""
    by_scanner, summaries, notes = defaultdict(list), [], []
    for result in results:
        by_scanner[result.scanner].append(result)
    for name, tags in identified_by.items():
        history = history_of(name, (records[it.file] for it in by_scanner[name] if it.file in records), out)
        summaries.append(summarise(name, tags, by_scanner[name], out, thresholds[name], history))
        notes += check_in(summaries[-1], history, out, saved) if saved else []
    return worst_first(summaries), notes


def _result(entry: Entry, record: Record | None, approvals: Approvals) -> Result:
    result = record.result if record and not entry.problem else left_out(entry, entry.problem or Unreadable("not read"))
    if result.scanner != entry.scanner:
        result = replace(result, scanner=entry.scanner)
    if record and record.masks and not entry.problem:  # A mask that a person has touched keeps its place.
        result = replace(result, reason=(result.reason or EARLIER_VERDICT) * (result.status == "abstained"))
    if entry.file in approvals.files:
        result = approvals.bring_about(result, None if entry.problem else record)
    if result.mask and size_of(approvals.run / result.mask) is None:
        note = f"a person took its mask out of {folder_of(result.mask)}/"
        result = replace(result, mask="", note="; ".join(filter(None, [result.note, note])))
    return result


def _lapsed_decisions(results: Iterable[Result]) -> list[str]:
    count = sum(LAPSED in result.note for result in results)
    return [f"Decisions that have lapsed, since their radiographs have changed: {count}."] if count else []


def _judged_by_lungs_alone(results: Iterable[Result]) -> list[str]:
    count = sum(bool(result.confidence) and not result.classes for result in results)
    note = "Results from a release that judged only the lungs: {}. A new --out would adapt and judge all their classes."
    return [note.format(count)] if count else []
