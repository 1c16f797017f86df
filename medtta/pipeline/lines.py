"""Driving scanners' lines of tasks, wherever the tasks run."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Protocol

from medtta.pipeline.recording import Done, recording
from medtta.pipeline.tasks import Line, Task
from medtta.store.index import Index

Event = Done | Line | BaseException
"""What a task has handed back; its line, once it has ended; or what it raised."""


class Executor(Protocol):
    may_lose_tasks: bool
    """What a lost task had written is left behind."""

    def submit(self, task: Task, line: Line) -> None: ...

    def wait(self) -> list[Event]:
        """All that has happened since the last call, once anything has."""


def run_lines(index: Index, lines: Iterable[Line], executor: Executor, advance: Callable[[int], object]) -> None:
    running = Counter[Line]()
    if executor.may_lose_tasks:
        index.note(_has_garbage=True)

    def start_round(line: Line) -> None:
        for task in next(filter(None, line), ()):
            executor.submit(task, line)
            running[line] += 1

    for line in lines:
        start_round(line)
    while running.total():
        events = executor.wait()
        with recording(index, done := [it for it in events if isinstance(it, Done)]):
            count = sum(bool(it.record) for it in done)
        advance(count)
        for event in events:
            if isinstance(event, BaseException):
                raise event
            if not isinstance(event, Done):
                running[event] -= 1
                if not running[event]:
                    start_round(event)
