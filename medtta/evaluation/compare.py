"""`medtta.compare`: several methods on one labelled folder."""

import pickle
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from medtta.adaptation.methods import METHODS
from medtta.anatomy.reference import load_reference
from medtta.errors import FileProblem, MedttaError
from medtta.evaluation.measures import interval
from medtta.evaluation.plot import plot_dice
from medtta.evaluation.scoring import LabelProblem, Score, class_labels, score_run
from medtta.io.atomic import write_atomically
from medtta.io.decoders import Decoders
from medtta.io.inventory import Entry
from medtta.io.radiograph import Radiograph
from medtta.io.text import digest
from medtta.models.loading import ModelSource, load_model
from medtta.models.preprocessing import Step
from medtta.pipeline.job import Job
from medtta.pipeline.local import Threads, on_threads
from medtta.pipeline.maker import Maker
from medtta.pipeline.progress import Progress
from medtta.pipeline.run import execute_run
from medtta.pipeline.scan import Config, survey_for_run
from medtta.pipeline.worker import Decode, Worker, decoding
from medtta.settings import Settings
from medtta.store.folders import claim_folder
from medtta.store.opening import open_index
from medtta.store.own_files import Ledger
from medtta.store.results import Run, as_table

MEAN = "mean of scanners"


@dataclass(frozen=True)
class MethodScore:
    """A row of comparison.csv. `gain` is the paired difference from `none`; the intervals are 95% bootstrap ones."""

    method: str
    scanner: str
    n: int
    adapted: bool
    dice: float
    dice_low: float
    dice_high: float
    gain: float
    gain_low: float
    gain_high: float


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
    model: ModelSource = None,
    preprocessing: Step | None = None,
    trust_model: bool = False,
    config: Config = None,
    device: str | None = None,
    progress: Progress = lambda *_: None,
) -> Comparison:
    """Run `none` and each of `methods` (by default all) into a run folder under `out`, decoding each file once."""
    names = [name.strip() for name in methods.split(",")] if isinstance(methods, str) else methods or METHODS
    each = [Settings.load(config, method=name) for name in dict.fromkeys(["none", *filter(None, names)])]
    out, truths, ignores = Path(out).resolve(), Path(labels), Path(ignore) if ignore else None
    survey = survey_for_run(Path(input), each[0], [out], [it.resolve() for it in (truths, ignores) if it])
    survey = replace(survey, headers=None)  # They are kept for a rerun, and this folder is no run.
    loaded = load_model(model, preprocessing=preprocessing, trust_model=trust_model, settings=each[0].model)
    uids = {entry.file: entry.sop_uid for entry in survey.entries if entry.scanner}
    if not class_labels(truths, uids, {it.name: it.kind for it in loaded.structures}).files:
        raise MedttaError(f"no radiograph of {input} has a label in {labels}")
    reference = load_reference(each[0].reference, trust_model)

    maker = Maker.of(loaded, reference)
    rows, baseline = list[MethodScore](), dict[str, float]()
    with (
        claim_folder(out, marker="comparison.json", kind="comparison"),
        closing(Decoders(each[0].worker_count)) as decoders,
    ):
        write_atomically(out / "comparison.json", '{"format_version": 1}')

        def executor(job: Job) -> AbstractContextManager[Threads]:
            return on_threads(
                Worker(job, loaded, reference, _cached(decoding(job, loaded, decoders), out / ".decoded"))
            )

        shutil.rmtree(out / ".decoded", ignore_errors=True)  # Only what this call wrote is ever unpickled.
        try:
            for settings in each:
                run = execute_run(
                    survey,
                    out / settings.method,
                    maker,
                    settings,
                    executor,
                    device=device,
                    progress=lambda count, total: progress(count, total * len(each)),
                )
                with open_index(run.path) as index:
                    scored = score_run(index, run.results, truths, ignores)
                scores, problems = scored.scores, scored.problems
                baseline = baseline or {score.file: score.dice for score in scores}
                rows += _rows(run, scores, baseline)
        finally:
            shutil.rmtree(out / ".decoded", ignore_errors=True)
        ledger = Ledger(out)
        ledger.write("comparison.csv", as_table(MethodScore, rows))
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


def _rows(run: Run, scores: Sequence[Score], baseline: dict[str, float]) -> Iterator[MethodScore]:
    """A row for each scanner, then one for their mean."""
    dice, gains = defaultdict(list), defaultdict(list)
    for score in scores:
        if score.file in baseline:
            dice[score.scanner].append(score.dice)
            gains[score.scanner].append(score.dice - baseline[score.file])
    adapted = {summary.scanner for summary in run.scanners if summary.adapted}

    def row(name: str, scanners: list[str]) -> MethodScore:
        count = sum(len(dice[scanner]) for scanner in scanners)
        dice_figures = _mean_and_interval([dice[scanner] for scanner in scanners])
        gain_figures = _mean_and_interval([gains[scanner] for scanner in scanners])
        return MethodScore(run.method, name, count, not adapted.isdisjoint(scanners), *dice_figures, *gain_figures)

    yield from (row(scanner, [scanner]) for scanner in sorted(dice))
    yield row(MEAN, sorted(dice))


def _mean_and_interval(groups: list[list[float]]) -> tuple[float, float, float]:
    """Each group counts the same, whatever its size."""
    return float(np.mean([np.mean(group) for group in groups])), *interval(*map(np.array, groups))
