"""From what tasks hand back to the index."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace

from medtta.adaptation.base import Outcome
from medtta.store.index import Index
from medtta.store.records import Record, Scanner
from medtta.store.views import sync_views


@dataclass(frozen=True)
class Learned:
    scanner: str
    outcome: Outcome
    tensors: str = ""
    sample: str = ""


@dataclass(frozen=True)
class TaskOutput:
    """What a task hands back. The two are recorded as one, so a kill never parts a state from its results."""

    record: Record | None = None
    learned: Learned | None = None


@contextmanager
def recording(index: Index, done: Sequence[TaskOutput]) -> Iterator[None]:
    """In one transaction with whatever the caller adds. Only the process that has claimed the run does this."""
    with index.lock:
        outdated = set[str]()
        with index.transaction():
            for it in done:
                if it.record:
                    index.put(it.record)
                if it.learned and (scanner := index.scanner(it.learned.scanner)):
                    index.put_scanner(_after(scanner, it.learned))
                    outdated = (outdated | {scanner.tensors}) - {it.learned.tensors, ""}
            yield
        for name in outdated:
            (index.run / name).unlink(missing_ok=True)
        sync_views(index)


def _after(scanner: Scanner, learned: Learned) -> Scanner:
    """Episodes keep no tensors. Of their outcomes, one that adapted is the one to tell."""
    is_told = learned.tensors or learned.outcome.adapted or not scanner.state.adapted
    state = replace(scanner.state, **asdict(learned.outcome)) if is_told else scanner.state
    return replace(scanner, state=state, tensors=learned.tensors, sample=learned.sample or scanner.sample)
