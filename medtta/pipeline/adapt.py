"""`medtta.adapt`: from a folder of radiographs to a run folder."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from medtta.io.decoders import Decoders, Request
from medtta.io.shrink import Shrink
from medtta.pipeline.job import Job
from medtta.pipeline.model_info import ModelInfo, stamp_of
from medtta.pipeline.run import execute_run
from medtta.pipeline.scan import Config, Survey, survey_for_run
from medtta.progress import Progress, tell_of_loading
from medtta.settings import Settings
from medtta.store.results import Run
from medtta.store.state_folder import StateFolder

if TYPE_CHECKING:
    from medtta.models.loading import ModelSource
    from medtta.models.preprocessing import Step
    from medtta.pipeline.scheduling import Executor

USUAL_SHRINK = Shrink.for_model(256)
"""For a model of another size, the early decoding goes unused."""
EARLY_SCANNERS, EARLY_FILES = 3, 48
CHECKED_FILMS = 4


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
    min_confidence: float | None = None,
    classes: str | Sequence[str] | None = None,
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
    chosen = {"method": method, "episode": episode, "format": format, "probabilities": probabilities}
    chosen |= {"classes": classes}
    settings = Settings.load(
        config, **chosen, min_confidence=min_confidence, scanner_tags=scanner_tags, scanner_table=scanner_table
    )
    out, saved = Path(out).resolve(), StateFolder(Path(state)) if state else None
    survey = survey_for_run(Path(input), settings, [out, *([saved.path] if saved else [])])
    has_unknown_parts = (
        trust_model or preprocessing or (isinstance(model, str | Path) and str(model).lower().endswith(".onnx"))
    )
    stamp = "" if has_unknown_parts else stamp_of(model, settings)
    with ExitStack() as stack:
        decoders = stack.enter_context(closing(Decoders(settings.worker_count)))
        if not (scheduler or (out / "run.json").exists()):
            decoders.start_on(_first_files(survey, settings))

        @cache
        def loaded() -> tuple[ModelInfo, Callable[[Job], AbstractContextManager[Executor]]]:
            """PyTorch and MONAI take seconds to load, and decoding goes on meanwhile."""
            tell_of_loading()
            from medtta.adaptation.methods import method_class
            from medtta.anatomy.reference import load_reference
            from medtta.checking.films import sampled_films
            from medtta.checking.quick_check import quick_check
            from medtta.devices import choose_device, threads_per_operation
            from medtta.models.loading import SHIPPED, load_model
            from medtta.pipeline import cluster
            from medtta.pipeline.local import on_threads
            from medtta.pipeline.worker import Worker, decoding

            stack.enter_context(threads_per_operation(1))  # Threads that wait for a busy core would slow the loading.
            method_class(settings.method)  # To fail before a run folder is made
            if not scheduler:
                choose_device(device)
            source = Path(model).absolute() if isinstance(model, str | Path) and model not in SHIPPED else model
            load = partial(
                load_model, source, preprocessing=preprocessing, trust_model=trust_model, settings=settings.model
            )
            own, reference = load(), load_reference(settings.reference, trust_model)
            films = partial(sampled_films, survey.root, survey.entries, settings, reference, CHECKED_FILMS)
            quick_check(own, settings.model, reference, films)
            client = stack.enter_context(cluster.connected(scheduler)) if scheduler else None
            decoders.stop_working_ahead()

            def executor(job: Job) -> AbstractContextManager[Executor]:
                if client:
                    return cluster.on_cluster(client, job, load, own.hash, trust_model)
                return on_threads(Worker(job, own, reference, decoding(job, own, decoders)))

            return ModelInfo.of(own, reference, stamp), executor

        is_unchanged = survey.headers and survey.headers.are_all_known
        model_info = (ModelInfo.remembered(out, stamp) if is_unchanged else None) or loaded()[0]
        how: dict[str, Any] = {"saved": saved, "device": device, "progress": progress}
        return execute_run(survey, out, model_info, settings, lambda job: loaded()[1](job), **how)


def _first_files(survey: Survey, settings: Settings) -> Iterator[Request]:
    """Of the largest scanners, in the order of `tasks.plan`."""
    radiographs = sorted((it for it in survey.entries if not it.problem), key=lambda entry: (entry.key, entry.file))
    for scanner, _ in Counter(entry.scanner for entry in radiographs).most_common(EARLY_SCANNERS):
        for entry in [it for it in radiographs if it.scanner == scanner][:EARLY_FILES]:
            yield survey.root / entry.file, USUAL_SHRINK, settings.is_inverted(scanner)
