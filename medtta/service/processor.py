"""From a received file to its results. A scanner's films go in order, and no scanner waits for another."""

import logging
import threading
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from medtta.errors import MedttaError, NotRadiograph, Unreadable
from medtta.io.inventory import Entry, read_entry
from medtta.io.scanners import assign_scanners, tags_to_read
from medtta.pipeline.recording import Done, recording
from medtta.pipeline.tasks import learn_and_finish
from medtta.pipeline.worker import Opened, Read, Worker, problem_record
from medtta.reasons import because
from medtta.service.intake import Intake
from medtta.service.queues import Film, Outbox
from medtta.store.own_files import Ledger
from medtta.store.results import Result
from medtta.store.scanner_states import load_state
from medtta.store.state_folder import StateFolder, anonymous_name

AHEAD = 500
"""How many waiting films are sorted into their scanners' lines at a time."""
RETRY_SECONDS = 30

log = logging.getLogger("medtta.serve")


class Processor:
    """`watched` is what pictures' folders, and so their scanners, are relative to."""

    def __init__(self, worker: Worker, intake: Intake, state: StateFolder, watched: Path, sends: bool) -> None:
        self.worker, self.intake, self.state, self.watched, self.sends = worker, intake, state, watched, sends
        self.inbox, self.index, self.has_results = intake.inbox, intake.inbox.index, threading.Event()
        self._lines: dict[str, deque[tuple[Film, Entry]]] = {}
        self._running: dict[str, Future] = {}

    def run_until(self, stop: threading.Event) -> None:
        with ThreadPoolExecutor(self.worker.settings.worker_count + 1) as threads:
            while not stop.is_set():
                self.intake.has_news.clear()
                for scanner in [scanner for scanner, future in self._running.items() if future.done()]:
                    self._running.pop(scanner).result()
                    self._lines[scanner].popleft()
                self._line_up()
                for scanner, line in self._lines.items():
                    if line and scanner not in self._running:
                        self._running[scanner] = threads.submit(self._persist, *line[0], stop)
                        self._running[scanner].add_done_callback(lambda _: self.intake.has_news.set())
                self.intake.has_news.wait(0.2)
            threads.shutdown(cancel_futures=True)

    def _line_up(self) -> None:
        known = {film.file for line in self._lines.values() for film, _ in line}
        settings = self.worker.settings
        for film in (it for it in self.inbox.films("waiting", most=AHEAD) if it.file not in known):
            entry = read_entry(self.intake.folder, film.file, tags_to_read(settings.scanner_tags))
            entry.problem = Unreadable(film.problem) if film.problem else entry.problem
            assign_scanners(
                [entry], self.watched, tags_chosen=bool(settings.scanner_tags), table=None, is_known=self._is_known
            )
            self._lines.setdefault(entry.scanner.casefold(), deque()).append((film, entry))

    def _is_known(self, scanner: str) -> bool:
        return self.state.file(scanner).exists()

    def _persist(self, film: Film, entry: Entry, stop: threading.Event) -> None:
        """A film whose results can't be written stays waiting."""
        done = None
        while not stop.is_set():
            try:
                result = self._record(film, done := done or self._process(entry))
            except OSError as error:
                log.error("Film %d has to wait: %s", film.number, error.strerror)
                stop.wait(RETRY_SECONDS)
                continue
            scanner = anonymous_name(entry.scanner) if "folder" in entry.tags else entry.scanner
            figure = f" at confidence {result.confidence:.3f}" if result.has_mask else ""
            log.info("Film %d%s: %s%s", film.number, f" of {scanner}" * bool(scanner), result.status, figure)
            return

    def _process(self, entry: Entry) -> Done:
        tensors = ""
        if entry.scanner:  # It keeps the spelling that it first had.
            scanner = self.index.scanner(entry.scanner) or load_state(self.index, entry.scanner, entry.tags, self.state)
            entry.scanner, tensors = scanner.name, scanner.tensors
        if not isinstance(item := self._read(entry), Opened):
            return Done(item)
        instance = f"{entry.sop_uid}/{item.case.fingerprint}"
        if entry.sop_uid and (first := self.inbox.first_of(instance, entry.file)) != entry.file:
            return Done(problem_record(replace(entry, scanner=""), NotRadiograph(because("repeat", file=first))))
        self.worker.load(tensors)
        try:
            return learn_and_finish(self.worker, item)
        except MedttaError as error:  # Its mask is judged all the same, and one film must not stop the service.
            log.error("A film was not learned from: %s", error)
            self.worker.load(tensors)
            return learn_and_finish(self.worker, item, may_learn=False)

    def _read(self, entry: Entry) -> Read:
        """A failure is tried twice, since its row is final, and a decoder may have been killed from outside."""
        if entry.problem:
            return problem_record(entry, entry.problem)
        (item,) = self.worker.read([entry])
        return item if isinstance(item, Opened) or item.result.status != "failed" else next(self.worker.read([entry]))

    def _record(self, film: Film, done: Done) -> Result:
        """Its result, its scanner's state and both queues change as one."""
        index = self.index
        with index.lock:
            with recording(index, [done] if self.inbox.stage_of(film.file) == "waiting" else []):
                self.inbox.advance(film.file, "waiting", "done")
                if self.sends:
                    Outbox(index).offer(film.file)
            self.has_results.set()
            with suppress(OSError):  # The next publishing writes the whole table.
                Ledger(index.run).append("results.csv", index.first("SELECT line FROM rows WHERE file = ?", film.file))
            return index.result(film.file)
