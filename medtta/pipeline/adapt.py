"""`medtta.adapt`: from a folder of radiographs to a run folder."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from medtta.devices import choose_device
from medtta.errors import MedttaError
from medtta.io.decoders import Decoders
from medtta.io.folders import claim_folder
from medtta.io.inventory import Entry, quiet_pydicom
from medtta.io.scanners import Grouping
from medtta.networks.loading import Model, ModelSource, load_model
from medtta.networks.preprocessing import Step
from medtta.pipeline import cluster
from medtta.pipeline.journal import Journal
from medtta.pipeline.local import run_locally, worker_count
from medtta.pipeline.results import Flag, Result, Run, write_rows
from medtta.pipeline.run_folder import RunFolder
from medtta.pipeline.scan import Config, left_out, survey
from medtta.pipeline.scanner_states import check_in, check_out, summarise
from medtta.pipeline.state_folder import StateFolder
from medtta.pipeline.tasks import Task, plan
from medtta.pipeline.worker import Job, Worker, decoding
from medtta.report.page import write_report
from medtta.settings import MIN_CONFIDENCE, Settings

Progress = Callable[[int, int], object]
"""Called with how many more radiographs are finished, and how many there are in all."""
Execute = Callable[[Iterable[Task], Job, Callable[[int], object]], None]


def adapt(
    input: str | Path,
    out: str | Path,
    *,
    model: ModelSource = None,
    preprocessing: Step | None = None,
    trust_model: bool = False,
    method: str | None = None,
    config: Config = None,
    state: str | Path | None = None,
    episode: str | None = None,
    format: str | Sequence[str] | None = None,
    probabilities: bool | None = None,
    scanner_tags: str | Sequence[str] | None = None,
    scanner_table: str | Path | None = None,
    device: str | None = None,
    scheduler: str | None = None,
    progress: Progress = lambda *_: None,
) -> Run:
    """Adapt `model` to each scanner under `input`, and write masks and verdicts to `out`.

    The same call finishes an interrupted run, and takes in files that were added or changed. Arguments override
    `config`, which is a YAML file, a mapping or `Settings`. `preprocessing` goes with an `nn.Module`.

    Raises:
        MedttaError: if the run can't start or go on. A bad file only gets a row.
    """
    started = time.perf_counter()
    chosen = {"method": method, "episode": episode, "format": format, "probabilities": probabilities}
    settings = Settings.load(config, **chosen, scanner_tags=scanner_tags, scanner_table=scanner_table)
    out, saved = Path(out).resolve(), StateFolder(Path(state)) if state else None
    if not scheduler:
        choose_device(device)
    surveyed = survey_for_run(Path(input), settings, [out, *([saved.path] if saved else [])])
    model = Path(model).resolve() if isinstance(model, str | Path) and model != "default" else model
    load = partial(load_model, model, preprocessing=preprocessing, trust_model=trust_model, settings=settings.model)
    loaded = load()

    with ExitStack() as stack:
        client = stack.enter_context(cluster.connected(scheduler)) if scheduler else None
        decoders = stack.enter_context(closing(Decoders(worker_count(settings))))

        def execute(tasks: Iterable[Task], job: Job, advance: Callable[[int], object]) -> None:
            if client:
                cluster.run_on_cluster(tasks, client, job, load, loaded.hash, advance)
            else:
                run_locally(tasks, Worker(job, loaded, decoding(job, loaded, decoders)), advance)

        return carry_out(
            surveyed, out, loaded, settings, execute, saved=saved, device=device, progress=progress, started=started
        )


def survey_for_run(
    source: Path, settings: Settings, outputs: Sequence[Path], also_leave_out: Sequence[Path] = ()
) -> tuple[Path, list[Entry], Grouping]:
    for folder in outputs:
        if source.resolve().is_relative_to(folder):
            raise MedttaError(f"{folder} is, or holds, the input; results need a folder of their own")
    if len(set(outputs)) < len(outputs):
        raise MedttaError("--out and --state must be two folders")
    root, entries, grouping = survey(source, settings, [*outputs, *also_leave_out])
    if not entries:
        raise MedttaError(f"the input {source} holds no files")
    return root, entries, grouping


def carry_out(
    surveyed: tuple[Path, list[Entry], Grouping],
    out: Path,
    model: Model,
    settings: Settings,
    execute: Execute,
    *,
    saved: StateFolder | None = None,
    device: str | None,
    progress: Progress,
    started: float,
) -> Run:
    root, entries, grouping = surveyed
    radiographs, notes = [entry for entry in entries if not entry.problem], list(grouping.notes)
    identity = {"model_hash": model.hash, "state": saved and str(saved.path), "settings": settings.affecting_results()}
    remembered = saved if settings.episode == "never" else None
    try:
        with ExitStack() as held:
            if saved:
                held.enter_context(saved.claimed())
                saved.check(model.hash, settings.method)
            held.enter_context(claim_folder(out, marker="run.json", kind="run"))
            held.enter_context(quiet_pydicom())
            wanted = settings.min_confidence or (saved and saved.threshold()) or MIN_CONFIDENCE
            folder = RunFolder(out, identity, wanted)
            folder.check_input(root, entries)
            if (threshold := folder.description["threshold"]) != wanted:
                notes.append(f"This run keeps its threshold of {threshold:g}; a new --out would use {wanted:g}.")
            if saved:
                saved.bind(model.hash, settings.method)
                notes += (
                    [] if remembered else [f"With episode {settings.episode}, no scanner's state is loaded or saved."]
                )

            done = folder.begin(root, entries)
            check_out({entry.scanner for entry in radiographs}, out, remembered)
            progress(len(done), len(radiographs))
            prepared = time.perf_counter()
            job = Job(root, out, settings, threshold, device)
            execute(plan(radiographs, done, settings), job, lambda count: progress(count, len(radiographs)))

            run = _gather(
                entries, grouping, Run(out, settings.method, model.name, model.hash, threshold, [], [], notes)
            )
            for summary in run.scanners if remembered else ():
                notes += check_in(summary, out, remembered)  # type: ignore[arg-type]
            timings = {"starting": prepared - started, "adapting": time.perf_counter() - prepared}
            _publish(run, folder, processed=len(radiographs) - len(done), timings=timings)
            return run
    except OSError as error:
        raise MedttaError(f"the run stopped: {error}; once that is put right, the same command finishes it") from error


def _gather(entries: Sequence[Entry], grouping: Grouping, run: Run) -> Run:
    records = [record for journal in Journal.all_of(run.path) for record in journal.records()]
    found = {(it.result.file, it.version, it.result.scanner.casefold()): it.result for it in records}
    by_scanner: dict[str, list[Result]] = defaultdict(list)
    for entry in entries:
        result = (
            left_out(entry, entry.problem)
            if entry.problem
            else found[entry.file, entry.version, entry.scanner.casefold()]
        )
        run.results.append(replace(result, scanner=entry.scanner))
        by_scanner[entry.scanner].append(result)
    for name, tags in sorted(grouping.identified_by.items()):
        run.scanners.append(summarise(name, tags, by_scanner[name], run.path, run.threshold))
    return run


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
