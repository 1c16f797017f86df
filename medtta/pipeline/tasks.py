"""The units of work. Each serves one scanner, changes nothing but adding objects, and so can be run again."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import batched

from medtta.adaptation.base import SAMPLE, Outcome
from medtta.adaptation.methods import method_class
from medtta.devices import threads_per_operation
from medtta.engine.sample import Sample, episode_of
from medtta.io.inventory import Entry
from medtta.io.text import digest
from medtta.pipeline.recording import Learned, TaskOutput
from medtta.pipeline.worker import Opened, Read, Worker
from medtta.settings import Settings
from medtta.store.index import Index
from medtta.store.records import Scanner
from medtta.store.scanner_states import add_tensors

CHUNK, STREAM_CHUNK = 16, 64
CANDIDATES = 4 * SAMPLE
"""How many files are opened, at most, in search of a scanner's sample."""


Task = Callable[[Worker], Iterator[TaskOutput]]
Rounds = Iterator[list[Task]]
"""One scanner's tasks, in rounds. Each round is asked for once the one before is recorded."""


def plan(
    index: Index,
    entries: Iterable[Entry],
    todo: Collection[str],
    repeats: Collection[tuple[str, str]],
    settings: Settings,
) -> Iterator[Rounds]:
    """Largest scanner first. Files go in an order that follows from their pixels, not their names."""
    scanners: dict[str, list[Entry]] = defaultdict(list)
    for entry in sorted(entries, key=lambda entry: (entry.key, entry.file)):
        scanners[entry.scanner].append(entry)
    for name, files in sorted(scanners.items(), key=lambda it: -len(it[1])):
        if not (left := [entry for entry in files if entry.file in todo]):
            continue
        if settings.episode in ("image", "study"):
            yield _episodes(files, todo, settings)
        elif method_class(settings.method).online:
            yield _stream(index, left, {key for scanner, key in repeats if scanner == name.casefold()})
        else:
            yield _fit_then_apply(index, left, digest("".join(entry.key for entry in files)))


def _fit_then_apply(index: Index, todo: list[Entry], sample: str) -> Rounds:
    """`sample` stands for all of the scanner's files, so that a resumed run doesn't fit a second time."""
    if (scanner := _scanner(index, todo)).sample != sample:
        yield [partial(fit_scanner, scanner.tensors, sample, todo[:CANDIDATES])]
    left = [entry for entry in todo[:SAMPLE] if not index.record(entry.file)] + todo[SAMPLE:]
    tensors = _scanner(index, todo).tensors
    yield [partial(apply_chunk, tensors, chunk) for chunk in batched(left, CHUNK, strict=False)]


def _stream(index: Index, todo: list[Entry], repeats: set[str]) -> Rounds:
    for chunk in batched(todo, STREAM_CHUNK, strict=False):
        yield [partial(run_stream, _scanner(index, todo).tensors, chunk, repeats & {entry.key for entry in chunk})]


def _episodes(files: list[Entry], todo: Collection[str], settings: Settings) -> Rounds:
    episodes: dict[Hashable, list[Entry]] = defaultdict(list)
    for entry in files:
        episodes[episode_of(settings.episode, entry.study_uid)].append(entry)
    wanted = ((episode, {entry.file for entry in episode if entry.file in todo}) for episode in episodes.values())
    yield [partial(run_episode, episode, files) for episode, files in wanted if files]


def _scanner(index: Index, entries: Sequence[Entry]) -> Scanner:
    scanner = index.scanner(entries[0].scanner)
    assert scanner
    return scanner


def fit_scanner(tensors: str, sample_digest: str, candidates: Sequence[Entry], worker: Worker) -> Iterator[TaskOutput]:
    """Fit on a sample of the new files, then finish the first that were decoded for it. Memory allows no more."""
    runner, sample, opened, tried = worker.load(tensors), Sample(), list[Read](), 0
    while runner.wants_sample and sample.lacking and tried < len(candidates):
        for item in worker.read(candidates[tried : tried + sample.lacking]):
            tried += 1
            if len(opened) < SAMPLE:
                opened.append(item)
            if isinstance(item, Opened) and runner.may_learn_from(item.case):
                sample.offer(item.case, rank=item.entry.key)
    worker.fit(candidates[0].scanner, sample.cases)
    yield TaskOutput(learned=replace(_learned(worker, candidates[0].scanner), sample=sample_digest))
    yield from map(TaskOutput, worker.finish(opened))


def apply_chunk(tensors: str, entries: Sequence[Entry], worker: Worker) -> Iterator[TaskOutput]:
    worker.load(tensors)
    yield from map(TaskOutput, worker.finish(worker.read(entries)))


def run_stream(
    tensors: str, entries: Sequence[Entry], repeats: Collection[str], worker: Worker
) -> Iterator[TaskOutput]:
    """`repeats` are the keys of pictures that were learned from too long ago for the state to know them."""
    worker.load(tensors)
    for entry, item in zip(entries, worker.read(entries), strict=True):
        yield learn_and_finish(worker, item, may_learn=entry.key not in repeats)


def learn_and_finish(worker: Worker, item: Read, may_learn: bool = True) -> TaskOutput:
    """One picture as it arrives, with its scanner's state loaded."""
    with threads_per_operation(worker.model.threads):
        has_learned = isinstance(item, Opened) and may_learn and worker.runner.learn([item.case])
        (record,) = worker.finish([item])
    return TaskOutput(record, _learned(worker, record.result.scanner) if has_learned else None)


def run_episode(episode: Sequence[Entry], wanted: Collection[str], worker: Worker) -> Iterator[TaskOutput]:
    """From the source model, through one image or one study. Its finished files are learned from again."""
    runner, items = worker.load(""), list(worker.read(episode))
    if runner.wants_sample:
        runner.fit(item.case for item in items if isinstance(item, Opened))
    for entry, item in zip(episode, items, strict=True):
        runner.learn([item.case] if isinstance(item, Opened) else [])
        outcome = runner.outcome()
        told = Outcome(
            outcome.adapted, f"Reset for each {worker.job.settings.episode}. In one of them: {outcome.account}"
        )
        for record in worker.finish([item] if entry.file in wanted else []):
            yield TaskOutput(record, Learned(entry.scanner, told))


def _learned(worker: Worker, scanner: str) -> Learned:
    tensors = add_tensors(worker.job.run, scanner, worker.runner.snapshot().stored())
    return Learned(scanner, worker.runner.outcome(), tensors)
