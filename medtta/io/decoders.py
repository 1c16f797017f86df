"""Decoding in child processes: it runs beside the network, and a crash or a hang costs one file.

They are plain subprocesses because multiprocessing needs a main guard in the user's script, and can't start from a
Dask worker.
"""

import atexit
import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

from medtta.errors import FileProblem, MedttaError, Unreadable
from medtta.io.limits import MAX_DECODE_SECONDS
from medtta.io.memory import keep_freed_memory
from medtta.io.radiograph import Radiograph, read_radiograph
from medtta.io.shrink import Shrink

Request = tuple[Path, Shrink, bool | None]  # The arguments of read_radiograph
MOST_WAITING, WAITING_PIXELS = 16, 2**22


class Decoders:
    """Decodes up to `count` files at a time."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._threads, self._ahead = ThreadPoolExecutor(count), ThreadPoolExecutor(1)
        self._early: dict[Request, Future] = {}

    def start_on(self, requests: Iterable[Request]) -> None:
        """Decode these now, one after the other, in case they are read later."""
        self._early |= {request: self._ahead.submit(_call, read_radiograph, *request) for request in requests}

    def stop_working_ahead(self) -> None:
        self._early = {request: future for request, future in self._early.items() if not future.cancel()}

    def read(self, requests: Iterable[Request]) -> Iterator[Radiograph | FileProblem]:
        """Each radiograph or its error, in order, working a few files ahead."""
        pending: deque[Future] = deque()
        for request in requests:
            early = self._early.pop(request, None)
            pending.append(early or self._threads.submit(_call, read_radiograph, *request))
            if len(pending) > max(self.count, _how_many_may_wait(request[1].min_side)):
                yield pending.popleft().result()
        yield from (future.result() for future in pending)

    def close(self) -> None:
        for threads in (self._ahead, self._threads):
            threads.shutdown(cancel_futures=True)


def in_child_process[T](function: Callable[..., T], *arguments: Any) -> T:
    """One decoding. Paths must be absolute, since a child's working folder stays as it was."""
    if isinstance(result := _call(function, *arguments), MedttaError):
        raise result
    return result


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    """What it returns in a child, or its `MedttaError`."""
    request, idle = pickle.dumps((function, arguments), pickle.HIGHEST_PROTOCOL), _idle_children(os.getpid())
    try:
        while (child := idle.pop()).poll() is not None:
            _stop(child)
    except IndexError:
        child = _start()
    assert child.stdin and child.stdout
    watchdog = threading.Timer(MAX_DECODE_SECONDS, child.kill)
    watchdog.start()
    try:
        child.stdin.write(request)
        child.stdin.flush()
        result = pickle.load(child.stdout)
    except BaseException as error:  # After Ctrl+C too, its answer would go to the next caller.
        _stop(child)
        if not isinstance(error, EOFError | OSError | pickle.UnpicklingError):
            raise
        return Unreadable(f"the decoder crashed on this file, or took over {MAX_DECODE_SECONDS} s")
    finally:
        watchdog.cancel()
    idle.append(child)
    return result


@cache
def _idle_children(process: int) -> list[subprocess.Popen]:
    """They last as long as the process, since each takes a third of a second to start. A fork gets its own."""
    children: list[subprocess.Popen] = []

    @atexit.register
    def stop_all() -> None:
        for child in children if process == os.getpid() else ():
            _stop(child)

    return children


def _how_many_may_wait(min_side: int | None) -> int:
    """A long queue keeps the cores busy, but full-size pictures would fill the memory."""
    return min(WAITING_PIXELS // min_side**2, MOST_WAITING) if min_side else 0


def _start() -> subprocess.Popen:
    # -P keeps the working folder, which may be the hospital's export, off the import path.
    paths = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,  # Warnings quote header values.
        env=os.environ | {"PYTHONPATH": paths, "OPENBLAS_NUM_THREADS": "1"},
    )


def _stop(child: subprocess.Popen) -> None:
    with contextlib.suppress(BrokenPipeError), child:
        child.kill()


def _serve() -> None:
    """Answer requests until the parent closes the pipe or dies."""
    for ending in (signal.SIGINT, signal.SIGTERM):  # A terminal and systemd send them to children too.
        signal.signal(ending, signal.SIG_IGN)
    warnings.simplefilter("ignore")
    keep_freed_memory(64)
    if os.name == "posix":
        os.nice(5)  # A parent's thread that is kept from its core while it holds the GIL stops all the others.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # A codec that prints must not write into the answers.
    with contextlib.suppress(EOFError):
        while True:
            try:
                function, arguments = pickle.load(sys.stdin.buffer)
                pickle.dump(function(*arguments), answers, pickle.HIGHEST_PROTOCOL)
            except MedttaError as error:
                pickle.dump(error, answers)
            answers.flush()


if __name__ == "__main__":
    _serve()
