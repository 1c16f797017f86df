"""`medtta.compare`: several methods on one labelled folder."""

import pickle
import shutil
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from medtta.adaptation.methods import METHODS, method_class
from medtta.anatomy.reference import load_reference
from medtta.errors import FileProblem, MedttaError
from medtta.evaluation.plot import plot_dice
from medtta.evaluation.predictions import class_labels, of_run
from medtta.evaluation.ranking import MethodScore, Trial, as_csv, as_markdown, method_scores
from medtta.evaluation.scoring import LabelProblem, score_run
from medtta.io.atomic import write_atomically
from medtta.io.decoders import Decoders
from medtta.io.inventory import Entry
from medtta.io.radiograph import Radiograph
from medtta.io.text import digest
from medtta.models.loading import ModelSource, load_model
from medtta.models.preprocessing import Step
from medtta.pipeline.job import Job
from medtta.pipeline.local import Threads, on_threads
from medtta.pipeline.model_info import ModelInfo
from medtta.pipeline.run import execute_run
from medtta.pipeline.scan import Config, survey_for_run
from medtta.pipeline.worker import Decode, Worker, decoding
from medtta.progress import Progress, counted
from medtta.settings import Settings, split_at_commas
from medtta.store.folders import claim_folder
from medtta.store.opening import open_index
from medtta.store.own_files import Ledger
from medtta.store.results import as_table

MOST_SEEDS = 20


@dataclass(frozen=True)
class Comparison:
    path: Path
    rows: list[MethodScore]
    problems: list[LabelProblem]


def compare(
    input: str | Path,
    *,
    labels: str | Path,
    out: str | Path,
    ignore: str | Path | None = None,
    methods: str | Sequence[str] | None = None,
    seeds: int = 1,
    model: ModelSource = None,
    preprocessing: Step | None = None,
    trust_model: bool = False,
    config: Config = None,
    device: str | None = None,
    progress: Progress = lambda *_: None,
) -> Comparison:
    """Run `none` and each of `methods` (by default all) into a run folder under `out`, decoding each file once.

    Args:
        methods: by name, or your own subclass of `Adapter` as FILE.py:CLASS.
        seeds: run each method but `none` this many times, from the settings' seed upwards.
    """
    if not 0 < seeds <= MOST_SEEDS:
        raise MedttaError(f"seeds must be from 1 to {MOST_SEEDS}, not {seeds}")
    names = split_at_commas(methods) if methods else METHODS
    each = [Settings.load(config, method=name) for name in dict.fromkeys(["none", *names])]
    titles = {it.method: it.method.rpartition(":")[2] for it in each if method_class(it.method)}
    if len({it.casefold() for it in titles.values()}) < len(titles):
        raise MedttaError("two of the methods have the same name; rename a class")
    runs = [
        (Settings.load(it, seed=it.seed + more), titles[it.method] + f"-seed-{it.seed + more}" * bool(more))
        for it in each
        for more in range(1 if it.method == "none" else seeds)
    ]
    out, truths, ignores = Path(out).resolve(), Path(labels), Path(ignore) if ignore else None
    survey = survey_for_run(Path(input), each[0], [out], [it.resolve() for it in (truths, ignores) if it])
    survey = replace(survey, headers=None)  # They are kept for a rerun, and this folder is no run.
    loaded = load_model(model, preprocessing=preprocessing, trust_model=trust_model, settings=each[0].model)
    uids = {entry.file: entry.sop_uid for entry in survey.entries if entry.scanner}
    if not class_labels(truths, uids, {it.name: it.kind for it in loaded.structures}).files:
        raise MedttaError(f"no radiograph of {input} has a label in {labels}")
    reference = load_reference(each[0].reference, trust_model)

    model_info, trials, problems = ModelInfo.of(loaded, reference), defaultdict(list), list[LabelProblem]()
    with (
        claim_folder(out, marker="comparison.json", kind="comparison"),
        closing(Decoders(each[0].worker_count)) as decoders,
        ExitStack() as held,
    ):
        write_atomically(out / "comparison.json", '{"format_version": 1}')
        shutil.rmtree(out / ".decoded", ignore_errors=True)  # Only what this call wrote is ever unpickled.
        held.callback(shutil.rmtree, out / ".decoded", ignore_errors=True)

        @contextmanager
        def executor(job: Job) -> Iterator[Threads]:
            """All is decoded before the clock starts, so that the first method doesn't pay for it."""
            decode = _cached(decoding(job, loaded, decoders), out / ".decoded")
            if not (out / ".decoded").exists():
                radiographs = [it for it in survey.entries if not it.problem]
                deque(counted("Decoding: radiograph", decode(radiographs), len(radiographs)), 0)
            started = time.perf_counter()
            with on_threads(Worker(job, loaded, reference, decode)) as threads:
                yield threads
            seconds[job.run] = time.perf_counter() - started

        seconds: dict[Path, float] = {}
        for settings, name in runs:
            how: dict[str, Any] = {
                "device": device,
                "progress": lambda count, total: progress(count, total * len(runs)),
            }
            run = execute_run(survey, out / name, model_info, settings, executor, **how)
            with open_index(run.path, to_change=True) as index:
                scored = score_run(of_run(index, run.results), truths, ignores)
                index.note(_compared_seconds=index.fact("_compared_seconds") or seconds.get(run.path, 0))
                adapted = {it.scanner for it in run.scanners if it.adapted}
                trials[titles[settings.method]].append(Trial(scored.scores, adapted, index.fact("_compared_seconds")))
            problems = scored.problems
        rows, ledger = method_scores(trials), Ledger(out)
        ledger.write("comparison.csv", as_csv(rows))
        ledger.write("comparison.md", as_markdown(rows))
        ledger.write("label_problems.csv", as_table(LabelProblem, problems))
        ledger.write(
            "comparison.png", plot_dice([(it.method, it.scanner, it.dice, it.dice_low, it.dice_high) for it in rows])
        )
    return Comparison(out, rows, problems)


def _cached(decode: Decode, folder: Path) -> Decode:
    """On disk, so that memory doesn't grow with the folder."""

    def read(entries: Sequence[Entry]) -> Iterator[Radiograph | FileProblem]:
        paths = [folder / digest(entry.file) for entry in entries]
        known = [path.exists() for path in paths]
        fresh = iter(decode([entry for entry, is_known in zip(entries, known, strict=True) if not is_known]))
        for path, is_known in zip(paths, known, strict=True):
            if not is_known:
                write_atomically(path, pickle.dumps(next(fresh)))
            yield pickle.loads(path.read_bytes())

    return read
