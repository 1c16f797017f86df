"""Driving scanners' lines of tasks, wherever the tasks run."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Protocol

from medtta.pipeline.tasks import Done, Line, Task

Event = Done | Line | BaseException
"""What a task has handed back; its line, once it has ended; or what it raised."""


class Executor(Protocol):
    may_lose_tasks: bool
    """What a lost task had written is left behind."""

    def submit(self, task: Task, line: Line) -> None: ...

    def wait(self) -> list[Event]:
        """All that has happened since the last call, once anything has."""


def run_lines(lines: Iterable[Line], executor: Executor, record: Callable[[list[Done]], object]) -> None:
    running = Counter[Line]()

    def start_round(line: Line) -> None:
        for task in next(filter(None, line), ()):
            executor.submit(task, line)
            running[line] += 1

    for line in lines:
        start_round(line)
    while running.total():
        events = executor.wait()
        record([it for it in events if isinstance(it, Done)])
        for event in events:
            if isinstance(event, BaseException):
                raise event
            if not isinstance(event, Done):
                running[event] -= 1
                if not running[event]:
                    start_round(event)
