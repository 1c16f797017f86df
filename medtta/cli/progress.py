"""Showing that a command is at work: in a terminal a bar or a spinner, and in a log a line now and then."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from medtta.io.text import printable
from medtta.progress import Progress, Tally, progress_log


class _Passing(logging.Handler):
    def __init__(self, show: Callable[[str], object]) -> None:
        super().__init__()
        self.show = show

    def emit(self, record: logging.LogRecord) -> None:
        self.show(printable(record.getMessage()))


@contextmanager
def counting(what: str = "Segmenting: radiograph") -> Iterator[Progress]:
    from rich import progress
    from rich.console import Console

    is_terminal = sys.stderr.isatty()
    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
    title = progress.SpinnerColumn(), progress.TextColumn("{task.description}", markup=False)
    with progress.Progress(
        *title, *columns, console=Console(stderr=True), transient=True, disable=not is_terminal
    ) as bar:
        task = bar.add_task("Starting", total=None)

        def advance(count: int, total: int) -> None:
            bar.update(task, advance=count, total=total, description=what)

        with _telling(lambda it: bar.update(task, description=it)):
            yield advance if is_terminal else Tally(what).advance


@contextmanager
def working(what: str) -> Iterator[None]:
    from rich.console import Console
    from rich.text import Text

    with Console(stderr=True).status(what) as status, _telling(lambda it: status.update(Text(it))):
        yield


@contextmanager
def _telling(in_terminal: Callable[[str], object]) -> Iterator[None]:
    progress_log.setLevel(logging.INFO)
    progress_log.addHandler(handler := _Passing(in_terminal if sys.stderr.isatty() else _log))
    try:
        yield
    finally:
        progress_log.removeHandler(handler)


def _log(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
