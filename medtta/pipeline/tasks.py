"""The units of work. Each serves one scanner, and is safe to run again after being cut off."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, TypeGuard

import torch

from medtta.adaptation.base import SAMPLE, Adapter, fingerprint
from medtta.adaptation.methods import METHODS
from medtta.adaptation.state import ScannerState, read_description, read_tensors, write_state
from medtta.errors import MedttaError, one_line
from medtta.io.inventory import Entry
from medtta.io.text import digest
from medtta.pipeline.journal import Journal, Record
from medtta.pipeline.worker import Case, Read, Worker
from medtta.settings import Settings

CHUNK = 16
CANDIDATES = 4 * SAMPLE
"""How many files are opened, at most, in search of a scanner's sample."""


@dataclass(frozen=True)
class Done:
    files: int
    then: Sequence["Task"] = ()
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
            episodes: dict[str, list[Entry]] = defaultdict(list)
            for entry in files:
                episodes[(settings.episode == "study" and entry.study_uid) or f"/{entry.file}"].append(entry)
            for episode in episodes.values():
                if wanted := {entry.file for entry in episode if entry.file not in done}:
                    yield partial(run_episode, episode, wanted)
        elif METHODS[settings.method].online:
            yield partial(run_stream, todo)
        else:
            yield partial(fit_scanner, files[:CANDIDATES], todo)


def fit_scanner(candidates: Sequence[Entry], todo: Sequence[Entry], worker: Worker) -> Done:
    """Fit on a sample, then finish the files that were decoded for it, so that none is decoded twice."""
    journal = _journal(worker, todo)
    state, opened = _load(worker.adapter, journal), list[Read]()
    sample_name = digest("".join(entry.key for entry in candidates))
    if worker.adapter.wants_more and state.progress.get("sample") != sample_name:
        sample: dict[int, torch.Tensor] = {}
        while len(sample) < SAMPLE and len(opened) < len(candidates):
            more = list(worker.read(candidates[len(opened) : len(opened) + SAMPLE - len(sample)]))
            sample |= {fingerprint(item.image): item.image for item in more if _can_teach(item)}
            opened += more
        _fit(worker.adapter, sample.values())
    _save(worker.adapter, journal, state, sample=sample_name)

    wanted, decoded = {entry.file for entry in todo}, {entry.file for entry in candidates[: len(opened)]}
    ready = [item for entry, item in zip(candidates, opened, strict=False) if entry.file in wanted]
    rest = [entry for entry in todo if entry.file not in decoded]
    chunks = [partial(apply_chunk, rest[start : start + CHUNK]) for start in range(0, len(rest), CHUNK)]
    return Done(_record(worker, journal, worker.finish(ready)), chunks)


def apply_chunk(entries: Sequence[Entry], worker: Worker) -> Done:
    journal = _journal(worker, entries)
    _load(worker.adapter, journal)
    return Done(_record(worker, journal, worker.finish(worker.read(entries))))


def run_stream(todo: Sequence[Entry], worker: Worker) -> Done:
    """An online method: learn from each picture, then segment it. The state is saved with each picture's record."""
    journal = _journal(worker, todo)
    state = _load(worker.adapter, journal)
    earlier = list(journal.records())  # More than was planned for, if this task is being run again.
    finished = {record.result.file for record in earlier}
    taught = {record.taught for record in earlier}.union(state.progress.get("taught", ()))

    def records() -> Iterator[Record]:
        for item in worker.read([entry for entry in todo if entry.file not in finished]):
            lesson = _teach(worker.adapter, item, taught)
            (record,) = worker.finish([item])
            record = replace(record, taught=lesson)
            if lesson:
                _save(worker.adapter, journal, state, durable=False, record=asdict(record))
            yield record

    _record(worker, journal, records())
    return Done(len(todo))


def run_episode(episode: Sequence[Entry], wanted: Collection[str], worker: Worker) -> Done:
    """From the source model, through one image or one study. Finished files of the episode teach again."""
    adapter, journal, taught = worker.adapter, _journal(worker, episode), set[int]()
    adapter.reset()
    items = list(worker.read(episode))
    if not adapter.online:
        _fit(adapter, [item.image for item in items if _can_teach(item)])

    def records() -> Iterator[Record]:
        for entry, item in zip(episode, items, strict=True):
            if adapter.online:
                _teach(adapter, item, taught)
            yield from worker.finish([item] if entry.file in wanted else [])
        if adapter.outcome().adapted or not read_description(journal.state_file).adapted:
            account = f"Reset for each {worker.job.settings.episode}. In one of them: {adapter.outcome().account}"
            write_state(
                journal.state_file,
                ScannerState(episode[0].scanner, 0, adapter.outcome().adapted, account),
                {},
                durable=False,
            )

    return Done(_record(worker, journal, records()))


def _fit(adapter: Adapter, sample: Iterable[torch.Tensor]) -> None:
    try:
        adapter.fit(sample)
    except (RuntimeError, ValueError) as error:
        raise MedttaError(f"this model can't be adapted ({one_line(error)}); try another --method") from error


def _can_teach(item: Read) -> TypeGuard[Case]:
    return isinstance(item, Case) and not item.objection


def _teach(adapter: Adapter, item: Read, taught: set[int]) -> int:
    """Returns the picture's fingerprint, or 0 if it may not teach or already has."""
    if not _can_teach(item) or (lesson := fingerprint(item.image)) in taught:
        return 0
    taught.add(lesson)
    # A picture that the network can't take gets its row when it is segmented. The outcome counts only real steps.
    with suppress(RuntimeError, ValueError):
        adapter.learn(item.image[None])
    return lesson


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


def _load(adapter: Adapter, journal: Journal) -> ScannerState:
    adapter.load_state({name: torch.from_numpy(value) for name, value in read_tensors(journal.state_file).items()})
    return read_description(journal.state_file)


def _save(adapter: Adapter, journal: Journal, state: ScannerState, *, durable: bool = True, **progress: Any) -> None:
    state = replace(
        state, radiographs=int(adapter.pictures), progress=state.progress | progress, **asdict(adapter.outcome())
    )
    write_state(
        journal.state_file, state, {name: value.numpy() for name, value in adapter.state().items()}, durable=durable
    )
