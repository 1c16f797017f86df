"""Running the same tasks on Dask distributed. Workers read the input, add objects to the run, and return records."""

import queue
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from medtta import __version__
from medtta.anatomy.reference import load_reference
from medtta.devices import threads_per_operation
from medtta.errors import MedttaError, one_line
from medtta.io.decoders import Decoders
from medtta.io.inventory import quiet_pydicom
from medtta.models.loading import Model
from medtta.pipeline.job import Job
from medtta.pipeline.recording import TaskOutput
from medtta.pipeline.scheduling import Event
from medtta.pipeline.tasks import Rounds, Task
from medtta.pipeline.worker import Worker, decoding

CONNECT_SECONDS = 10
WORKER_WAIT_SECONDS = 120
POLL_SECONDS = 1
_GO_ON = "run the same command again to resume"

_workers: dict[str, tuple[Worker, ExitStack]] = {}
_starting = threading.Lock()


@dataclass(frozen=True)
class Remote:
    """Sent once to each worker, which loads the model for itself."""

    name: str
    job: Job
    load: Callable[[], Model]
    model_hash: str
    trusted: bool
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


class Cluster:
    """Dask gives a lost worker's tasks to another."""

    may_lose_tasks = True

    def __init__(self, client: Any, remote: Any) -> None:
        self.client, self.remote = client, remote
        self.finished, self.plans = queue.SimpleQueue[Any](), dict[Any, Rounds]()

    def submit(self, task: Task, rounds: Rounds) -> None:
        future = self.client.submit(_run, task, self.remote, key=f"medtta-{uuid.uuid4().hex}")
        self.plans[future] = rounds
        future.add_done_callback(self.finished.put)

    def wait(self) -> list[Event]:
        future = _next_finished(self.finished, self.client)
        return [*future.result(), self.plans.pop(future)]


@contextmanager
def on_cluster(client: Any, job: Job, load: Callable[[], Model], model_hash: str, trusted: bool) -> Iterator[Cluster]:
    from distributed import KilledWorker

    name = uuid.uuid4().hex
    try:
        yield Cluster(client, client.submit(Remote, name, job, load, model_hash, trusted, __version__, pure=False))
    except KilledWorker as error:
        raise MedttaError(f"workers kept dying ({one_line(error)}); {_GO_ON}") from None
    except Exception as error:  # A closed client raises several kinds, some of them plain Exception.
        if client.status == "running" and not isinstance(error, CancelledError) and not _is_dasks(error):
            raise
        raise MedttaError(f"the Dask scheduler was lost; {_GO_ON}") from None
    finally:
        with suppress(Exception):
            if client.status == "running":
                client.run(_release, name, on_error="ignore")


def _is_dasks(error: Exception) -> bool:
    return type(error).__module__.startswith("distributed")


def _next_finished(finished: queue.SimpleQueue, client: Any) -> Any:
    """Dask itself would wait for ever for a worker to come back."""
    deadline = time.monotonic() + WORKER_WAIT_SECONDS
    while time.monotonic() < deadline:
        with suppress(queue.Empty):
            return finished.get(timeout=POLL_SECONDS)
        if client.status != "running":
            raise CancelledError
        if client.nthreads():
            deadline = time.monotonic() + WORKER_WAIT_SECONDS
    raise MedttaError(f"the cluster has had no worker for {WORKER_WAIT_SECONDS} s; {_GO_ON}")


def _run(task: Task, remote: Remote) -> list[TaskOutput]:
    with threads_per_operation(1):
        with _starting:
            if remote.name not in _workers:
                _workers[remote.name] = _start(remote)
        return list(task(_workers[remote.name][0]))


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
    return Worker(
        job, model, load_reference(job.settings.reference, remote.trusted), decoding(job, model, decoders)
    ), held


def _release(name: str) -> None:
    if name in _workers:
        worker, held = _workers.pop(name)
        worker.stop.set()
        held.close()
