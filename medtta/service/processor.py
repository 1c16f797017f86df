"""From a received file to its results. A scanner's films go in order, and no scanner waits for another."""

import logging
import os
import threading
import uuid
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from medtta.errors import MedttaError, NotRadiograph, Unreadable
from medtta.io.inventory import Entry, read_entry
from medtta.io.scanners import assign_scanners, tags_to_read
from medtta.pipeline.scanner_states import check_out
from medtta.pipeline.tasks import load_state, save_state
from medtta.pipeline.worker import Opened, Read, Worker, problem_record
from medtta.service.intake import Intake
from medtta.service.queues import Film
from medtta.store.folders import tables_lock
from medtta.store.journal import Journal, Record
from medtta.store.own_files import Ledger
from medtta.store.results import results_table
from medtta.store.state_file import read_description
from medtta.store.state_folder import StateFolder, anonymous_name

AHEAD = 500
"""How many waiting films are sorted into their scanners' lines at a time."""
RETRY_SECONDS = 30

log = logging.getLogger("medtta.serve")


class Processor:
    """`watched` is what pictures' folders, and so their scanners, are relative to."""

    def __init__(self, worker: Worker, intake: Intake, state: StateFolder, watched: Path, sends: bool) -> None:
        self.worker, self.intake, self.state, self.watched, self.sends = worker, intake, state, watched, sends
        self.run, self.queues = worker.job.run, intake.queues
        self.has_results, self._journal_name = threading.Event(), uuid.uuid4().hex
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

    def finish(self, record: Record) -> None:
        self.queues.finish(record.result.file, send=self.sends and record.result.status == "accepted")

    def _line_up(self) -> None:
        known = {film.file for line in self._lines.values() for film, _ in line}
        settings = self.worker.settings
        for film in (it for it in self.queues.films("waiting", most=AHEAD) if it.file not in known):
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
        record = None
        while not stop.is_set():
            try:
                record = record or self._record(self._process(entry))
                self.finish(record)
            except OSError as error:
                log.error("Film %d has to wait: %s", film.number, error.strerror)
                stop.wait(RETRY_SECONDS)
                continue
            scanner = anonymous_name(entry.scanner) if "folder" in entry.tags else entry.scanner
            figure = f" at confidence {record.result.confidence:.3f}" if record.masks else ""
            log.info("Film %d%s: %s%s", film.number, f" of {scanner}" * bool(scanner), record.result.status, figure)
            return

    def _process(self, entry: Entry) -> Record:
        """The state is saved first, with the film's fingerprint, so doing this again gives the same result."""
        if entry.scanner:
            entry.scanner = self.queues.scanner(entry.scanner, entry.tags)
        if isinstance(item := self._read(entry), Record):
            return item
        instance = f"{entry.sop_uid}/{item.case.fingerprint}"
        if entry.sop_uid and (first := self.queues.first_of(instance, entry.file)) != entry.file:
            return problem_record(replace(entry, scanner=""), NotRadiograph(f"a repeat of {first}"))
        engine, journal = self.worker.engine, Journal.of(self.run, entry.scanner)
        with tables_lock(self.run):  # Publishing reads and marks the state file too.
            check_out([entry.scanner], self.run, self.state)
        load_state(engine, journal)
        try:
            learned = engine.learn([item.case])
        except MedttaError as error:  # Its mask is judged all the same, and one film must not stop the service.
            log.error("A film was not learned from: %s", error)
            learned = []
            load_state(engine, journal)
        if learned:
            with tables_lock(self.run):
                save_state(engine, journal, read_description(journal.state_file))
        (record,) = self.worker.finish([item])
        for name in record.outputs:
            with (self.run / name).open("rb+") as file:
                os.fsync(file.fileno())
        return record

    def _read(self, entry: Entry) -> Read:
        """A failure is tried twice, since its row is final, and a decoder may have been killed from outside."""
        if entry.problem:
            return problem_record(entry, entry.problem)
        (item,) = self.worker.read([entry])
        return item if isinstance(item, Opened) or item.result.status != "failed" else next(self.worker.read([entry]))

    def _record(self, record: Record) -> Record:
        journal = Journal.of(self.run, record.result.scanner)
        with tables_lock(self.run):
            with journal.appending(self._journal_name) as append:
                append(record)
            self.has_results.set()
            with suppress(OSError):  # The next publishing writes the whole table from the journals.
                names = [it.name for it in self.worker.model.structures]
                Ledger(self.run).append("results.csv", results_table([record.result], names, header=False))
        return record
