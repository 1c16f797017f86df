"""Running tasks on this machine."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager

import torch

from medtta.adaptation.methods import METHODS
from medtta.pipeline.tasks import Done, Task
from medtta.pipeline.worker import Worker


@contextmanager
def one_thread_an_operation() -> Iterator[None]:
    """Whole radiographs share cores better than small convolutions do, and results then don't depend on the cores."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def run_locally(tasks: Iterable[Task], worker: Worker, advance: Callable[[int], object]) -> None:
    worker.on_result = lambda: advance(1)
    settings = worker.job.settings
    # A stream can't be divided. With one thread more than cores, three of them on two cores end together.
    count = settings.worker_count + METHODS[settings.method].online
    with one_thread_an_operation(), ThreadPoolExecutor(count) as threads:
        try:
            pending: set[Future[Done]] = {threads.submit(task, worker) for task in tasks}
            while pending:
                finished, pending = wait(pending, return_when=FIRST_COMPLETED)
                pending |= {threads.submit(task, worker) for future in finished for task in future.result().then}
        finally:
            worker.stop.set()
            threads.shutdown(cancel_futures=True)
