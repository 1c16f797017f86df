"""Starting each scanner's rounds of tasks, wherever the tasks run."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Protocol

from medtta.pipeline.recording import TaskOutput, recording
from medtta.pipeline.tasks import Rounds, Task
from medtta.store.index import Index

Event = TaskOutput | Rounds | BaseException
"""What a task has handed back; its scanner's rounds, once it has ended; or what it raised."""


class Executor(Protocol):
    may_lose_tasks: bool
    """What a lost task had written is left behind."""

    def submit(self, task: Task, rounds: Rounds) -> None: ...

    def wait(self) -> list[Event]:
        """All that has happened since the last call, once anything has."""


def run_plans(index: Index, plans: Iterable[Rounds], executor: Executor, advance: Callable[[int], object]) -> None:
    running = Counter[Rounds]()
    if executor.may_lose_tasks:
        index.note(_has_garbage=True)

    def start_round(rounds: Rounds) -> None:
        for task in next(filter(None, rounds), ()):
            executor.submit(task, rounds)
            running[rounds] += 1

    for rounds in plans:
        start_round(rounds)
    while running.total():
        events = executor.wait()
        with recording(index, done := [it for it in events if isinstance(it, TaskOutput)]):
            count = sum(bool(it.record) for it in done)
        advance(count)
        for event in events:
            if isinstance(event, BaseException):
                raise event
            if not isinstance(event, TaskOutput):
                running[event] -= 1
                if not running[event]:
                    start_round(event)
