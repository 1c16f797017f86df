"""Running tasks on this machine."""

import queue
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from medtta.adaptation.methods import method_class
from medtta.devices import threads_per_operation
from medtta.pipeline.recording import TaskOutput
from medtta.pipeline.scheduling import Event
from medtta.pipeline.tasks import Rounds, Task
from medtta.pipeline.worker import Worker

GATHER_SECONDS = 0.25


class Threads:
    may_lose_tasks = False

    def __init__(self, worker: Worker, pool: ThreadPoolExecutor) -> None:
        self.worker, self.pool, self.events = worker, pool, queue.SimpleQueue[Event]()

    def submit(self, task: Task, rounds: Rounds) -> None:
        self.pool.submit(self._run, task, rounds)

    def wait(self) -> list[Event]:
        """Results are gathered for a moment, since each recording waits for the disk. A task's end is told at once."""
        events, end = [self.events.get()], time.monotonic() + GATHER_SECONDS
        with suppress(queue.Empty):
            while isinstance(events[-1], TaskOutput):
                events.append(self.events.get(timeout=max(end - time.monotonic(), 0)))
        return events

    def _run(self, task: Task, rounds: Rounds) -> None:
        try:
            with threads_per_operation(1):
                for done in task(self.worker):
                    self.events.put(done)
            self.events.put(rounds)
        except BaseException as error:
            self.events.put(error)


@contextmanager
def on_threads(worker: Worker) -> Iterator[Threads]:
    settings = worker.job.settings
    # A stream can't be divided. With one thread more than cores, three of them on two cores end together.
    count = settings.worker_count + method_class(settings.method).online
    with threads_per_operation(1), ThreadPoolExecutor(count) as pool:
        try:
            yield Threads(worker, pool)
        finally:
            worker.stop.set()
            pool.shutdown(cancel_futures=True)
