"""The units of work. Each serves one scanner, and is safe to run again after being cut off."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from medtta.adaptation.base import SAMPLE
from medtta.adaptation.methods import METHODS
from medtta.engine.engine import Engine, Snapshot
from medtta.engine.sample import Sample, episode_of
from medtta.io.inventory import Entry
from medtta.io.text import digest
from medtta.pipeline.worker import Opened, Read, Worker
from medtta.settings import Settings
from medtta.store.journal import Journal, Record
from medtta.store.state_file import ScannerState, read_description, read_tensors, write_state

CHUNK = 16
CANDIDATES = 4 * SAMPLE
"""How many files are opened, at most, in search of a scanner's sample."""


@dataclass(frozen=True)
class Done:
    files: int
    then: Sequence[Task] = ()
    """Tasks that had to wait for this one."""


Task = Callable[[Worker], Done]


def plan(entries: Iterable[Entry], done: Collection[str], settings: Settings) -> Iterator[Task]:
    """The first tasks, largest scanner first. Files go in an order that follows from their pixels, not their names."""
    scanners: dict[str, list[Entry]] = defaultdict(list)
    for entry in sorted(entries, key=lambda entry: (entry.key, entry.file)):
        scanners[entry.scanner].append(entry)
    for files in sorted(scanners.values(), key=len, reverse=True):
        if not (todo := [entry for entry in files if entry.file not in done]):
            continue
        if settings.episode in ("image", "study"):
            episodes: dict[Hashable, list[Entry]] = defaultdict(list)
            for entry in files:
                episodes[episode_of(settings.episode, entry.study_uid)].append(entry)
            for episode in episodes.values():
                if wanted := {entry.file for entry in episode if entry.file not in done}:
                    yield partial(run_episode, episode, wanted)
        elif METHODS[settings.method].online:
            yield partial(run_stream, todo)
        else:
            yield partial(fit_scanner, digest("".join(entry.key for entry in files)), todo)


def fit_scanner(input_digest: str, todo: Sequence[Entry], worker: Worker) -> Done:
    """Fit on a sample of the new files, then finish the first that were decoded for it. Memory allows no more.

    The state notes `input_digest`, of all the scanner's files, so that a resumed run doesn't fit a second time.
    """
    engine, journal, opened = worker.engine, _journal(worker, todo), list[Read]()
    state = load_state(engine, journal)
    if engine.wants_sample and state.progress.get("sample") != input_digest:
        sample, candidates, tried = Sample(), todo[:CANDIDATES], 0
        while sample.lacking and tried < len(candidates):
            for item in worker.read(candidates[tried : tried + sample.lacking]):
                tried += 1
                if len(opened) < SAMPLE:
                    opened.append(item)
                if isinstance(item, Opened) and engine.may_learn_from(item.case):
                    sample.offer(item.case, rank=item.entry.key)
        engine.fit(sample.cases)
    save_state(engine, journal, state, sample=input_digest)

    chunks = [partial(apply_chunk, todo[start : start + CHUNK]) for start in range(len(opened), len(todo), CHUNK)]
    return Done(_record(worker, journal, worker.finish(opened)), chunks)


def apply_chunk(entries: Sequence[Entry], worker: Worker) -> Done:
    journal = _journal(worker, entries)
    load_state(worker.engine, journal)
    return Done(_record(worker, journal, worker.finish(worker.read(entries))))


def run_stream(todo: Sequence[Entry], worker: Worker) -> Done:
    """An online method: learn from each picture, then segment it. The state is saved with each picture's record."""
    engine, journal = worker.engine, _journal(worker, todo)
    state = load_state(engine, journal)
    earlier = list(journal.records())  # More than was planned for, if this task is being run again.
    finished = {record.result.file for record in earlier}
    learned = {record.learned for record in earlier}.union(state.progress.get("learned", ())) - {0}
    engine.seen = dict.fromkeys(learned - engine.seen.keys()) | engine.seen  # A state keeps only the latest.

    def records() -> Iterator[Record]:
        yield from journal.carried_by_state()  # A lost worker may not have appended it, and the next state drops it.
        for item in worker.read([entry for entry in todo if entry.file not in finished]):
            used = engine.learn([item.case] if isinstance(item, Opened) else [])
            (record,) = worker.finish([item])
            if used:
                record = replace(record, learned=used[0].fingerprint)
                save_state(engine, journal, state, durable=False, record=asdict(record))
            yield record

    _record(worker, journal, records())
    return Done(len(todo))


def run_episode(episode: Sequence[Entry], wanted: Collection[str], worker: Worker) -> Done:
    """From the source model, through one image or one study. Its finished files are learned from again."""
    engine, journal = worker.engine, _journal(worker, episode)
    engine.load(Snapshot())
    items = list(worker.read(episode))
    if engine.wants_sample:
        engine.fit(item.case for item in items if isinstance(item, Opened))

    def records() -> Iterator[Record]:
        for entry, item in zip(episode, items, strict=True):
            engine.learn([item.case] if isinstance(item, Opened) else [])
            yield from worker.finish([item] if entry.file in wanted else [])
        outcome = engine.outcome()
        if outcome.adapted or not read_description(journal.state_file).adapted:
            account = f"Reset for each {worker.job.settings.episode}. In one of them: {outcome.account}"
            state = ScannerState(episode[0].scanner, adapted=outcome.adapted, account=account)
            write_state(journal.state_file, state, {}, durable=False)

    return Done(_record(worker, journal, records()))


def _journal(worker: Worker, entries: Sequence[Entry]) -> Journal:
    return Journal.of(worker.job.run, entries[0].scanner)


def _record(worker: Worker, journal: Journal, records: Iterable[Record]) -> int:
    count = 0
    with journal.appending() as append:
        for record in records:
            append(record)
            worker.on_result()
            count += 1
    return count


def load_state(engine: Engine, journal: Journal) -> ScannerState:
    engine.load(Snapshot.from_stored(read_tensors(journal.state_file)))
    return read_description(journal.state_file)


def save_state(engine: Engine, journal: Journal, state: ScannerState, *, durable: bool = True, **progress: Any) -> None:
    state = replace(state, progress=state.progress | progress, **asdict(engine.outcome()))
    write_state(journal.state_file, state, engine.snapshot().stored(), durable=durable)
