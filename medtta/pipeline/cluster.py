"""Running the same tasks on Dask distributed. Workers read the input and write the run folder themselves."""

import threading
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch

from medtta import __version__
from medtta.errors import MedttaError, one_line
from medtta.io.decoders import Decoders
from medtta.io.inventory import quiet_pydicom
from medtta.models.loading import Model
from medtta.pipeline.tasks import Done, Task
from medtta.pipeline.worker import Job, Worker, decoding

CONNECT_SECONDS = 10
WORKER_WAIT_SECONDS = 120

_workers: dict[str, tuple[Worker, ExitStack]] = {}
_starting = threading.Lock()


@dataclass(frozen=True)
class Remote:
    """Sent once to each worker, which loads the model for itself."""

    name: str
    job: Job
    load: Callable[[], Model]
    model_hash: str
    version: str


@contextmanager
def connected(address: str) -> Iterator[Any]:
    try:
        from distributed import Client
    except ImportError:
        raise MedttaError("--scheduler needs Dask: install medtta with its `cluster` extra") from None
    try:
        client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise MedttaError(f"no Dask scheduler answers at {address}: {one_line(error)}") from None
    with client:
        try:
            client.wait_for_workers(1, timeout=WORKER_WAIT_SECONDS)
        except TimeoutError:
            raise MedttaError(f"the Dask scheduler at {address} has no workers") from None
        yield client


def run_on_cluster(
    tasks: Iterable[Task],
    client: Any,
    job: Job,
    load: Callable[[], Model],
    model_hash: str,
    advance: Callable[[int], object],
) -> None:
    """Dask gives a lost worker's tasks to another."""
    from distributed import KilledWorker, as_completed

    name = uuid.uuid4().hex
    remote = client.submit(Remote, name, job, load, model_hash, __version__, pure=False)

    def submit(batch: Iterable[Task]) -> list[Any]:
        return [client.submit(_run, task, remote, key=f"medtta-{uuid.uuid4().hex}") for task in batch]

    pending = as_completed(submit(tasks), loop=client.loop)
    try:
        for future in pending:
            done = future.result()
            advance(done.files)
            pending.update(submit(done.then))
    except KilledWorker as error:
        raise MedttaError(f"workers kept dying ({one_line(error)}); the same command goes on from here") from None
    finally:
        with suppress(OSError):
            client.run(_release, name, on_error="ignore")


def _run(task: Task, remote: Remote) -> Done:
    torch.set_num_threads(1)
    with _starting:
        if remote.name not in _workers:
            _workers[remote.name] = _start(remote)
    return task(_workers[remote.name][0])


def _start(remote: Remote) -> tuple[Worker, ExitStack]:
    job = remote.job
    if not (job.root.is_dir() and (job.run / "run.json").is_file()):
        raise MedttaError(f"a worker can't see {job.root} and {job.run}; all machines need them at the same paths")
    model = remote.load()
    if (__version__, model.hash) != (remote.version, remote.model_hash):
        raise MedttaError("a worker has another version of medtta or of the model")
    from distributed import get_worker

    held = ExitStack()
    held.enter_context(quiet_pydicom())
    decoders = held.enter_context(closing(Decoders(get_worker().state.nthreads)))
    return Worker(job, model, decoding(job, model, decoders)), held


def _release(name: str) -> None:
    if name in _workers:
        worker, held = _workers.pop(name)
        worker.stop.set()
        held.close()
