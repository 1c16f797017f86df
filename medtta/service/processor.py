"""From a received file to its results. A scanner's films go in order, and no scanner waits for another."""

import io
import logging
import threading
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from medtta.devices import threads_per_operation
from medtta.errors import MedttaError, NotRadiograph, Unreadable
from medtta.io.derived import filed_under
from medtta.io.dicom_header import read_dicom
from medtta.io.inventory import Entry, read_entry
from medtta.io.scanners import tags_to_read
from medtta.io.sources import read_source
from medtta.pipeline.recording import TaskOutput
from medtta.pipeline.tasks import learn_and_finish
from medtta.pipeline.worker import Opened, Worker, problem_record
from medtta.reasons import because
from medtta.service.heartbeat import Heartbeat
from medtta.service.intake import Intake
from medtta.service.queues import Film, Outbox
from medtta.service.scanner_names import ScannerNames
from medtta.store.layout import SEG
from medtta.store.objects import read_object
from medtta.store.records import Record, without_mask
from medtta.store.scanner_states import load_state
from medtta.store.state_folder import anonymous_name

AHEAD = 500
"""How many waiting films are sorted into their scanners' lines at a time."""
RETRY_SECONDS = 30
SECOND_CHANCES = (2, 20, 200, 2000)
"""The seconds before each further try of a film that has failed. Its cause may pass, as a lack of memory does."""

log = logging.getLogger("medtta.serve")


class Processor:
    def __init__(self, worker: Worker, intake: Intake, names: ScannerNames, heartbeat: Heartbeat, sends: bool) -> None:
        self.worker, self.intake, self.names, self.heartbeat, self.sends = worker, intake, names, heartbeat, sends
        self.inbox, self.index = intake.inbox, intake.index
        self._lines: dict[str, deque[tuple[Film, Entry]]] = {}
        self._running: dict[str, Future] = {}

    def run_until(self, stop: threading.Event) -> None:
        with ThreadPoolExecutor(self.worker.settings.worker_count + 1) as threads:
            while not stop.is_set():
                self.intake.has_news.clear()
                for scanner in [scanner for scanner, future in self._running.items() if future.done()]:
                    self._running.pop(scanner).result()
                    self._lines[scanner].popleft()
                self._lines = {scanner: line for scanner, line in self._lines.items() if line}
                try:
                    with self.heartbeat.working("sorting"):
                        self._line_up()
                except OSError as error:
                    log.error("Films have to wait: %s", error.strerror)
                    stop.wait(RETRY_SECONDS)
                for scanner in self._lines.keys() - self._running.keys():
                    self._running[scanner] = threads.submit(self._persist, *self._lines[scanner][0], stop)
                    self._running[scanner].add_done_callback(lambda _: self.intake.has_news.set())
                self.intake.has_news.wait(0.2)
            threads.shutdown(cancel_futures=True)

    def _line_up(self) -> None:
        known = {film.file for line in self._lines.values() for film, _ in line}
        for film in (it for it in self.inbox.films("waiting", most=AHEAD) if it.file not in known):
            entry = read_entry(self.intake.folder, film.file, tags_to_read(self.worker.settings.scanner_tags))
            entry.problem = Unreadable(film.problem) if film.problem else entry.problem
            self.names.assign(entry)
            self._lines.setdefault(entry.scanner.casefold(), deque()).append((film, entry))
        if self.names.merge_dummies(busy=self._lines):
            self.intake.has_results.set()

    def _persist(self, film: Film, entry: Entry, stop: threading.Event) -> None:
        """A film whose results can't be written stays waiting."""
        while not stop.is_set():
            try:
                with self.heartbeat.working("segmenting"), threads_per_operation(1):
                    self._finish(film, entry)
            except OSError as error:
                log.error("Film %d has to wait: %s", film.number, error.strerror)
                stop.wait(RETRY_SECONDS)
                continue
            result = self.index.result(film.file)
            scanner = anonymous_name(entry.scanner) if "folder" in entry.tags else entry.scanner
            figure = f" at confidence {result.confidence:.3f}" if result.has_mask else ""
            log.info("Film %d%s: %s%s", film.number, f" of {scanner}" * bool(scanner), result.status, figure)
            return

    def _finish(self, film: Film, entry: Entry) -> None:
        """Its result, its scanner's state and both queues change as one."""
        statement = "SELECT 1 FROM results WHERE file = ? AND has_mask AND NOT needs_redoing AND NOT is_removed"
        is_again = bool(self.index.first(statement, film.file))  # It was sent again after its deletion.
        try:
            done = [] if is_again else self._process(entry)
        except OSError:
            raise
        except Exception as error:  # One film must not stop the service. The message could quote its header.
            reason = because(
                "out_of_memory" if isinstance(error, MemoryError) else "model_failed", why=type(error).__name__
            )
            done = [TaskOutput(problem_record(entry, Unreadable(reason)))]
        has_failed = any(it.record and it.record.result.status == "failed" for it in done) and not entry.problem
        with self.intake.recording(film.file, done):
            if has_failed and film.failures < len(SECOND_CHANCES):
                self.inbox.postpone(film, SECOND_CHANCES[film.failures])
            else:
                self.inbox.advance(film.file, "waiting", "done")
            if self.sends and (is_again or any(it.record and it.record.outputs for it in done)):
                Outbox(self.index).offer(film.file, is_again)

    def _process(self, entry: Entry) -> list[TaskOutput]:
        tensors = ""
        if entry.scanner:  # It keeps the spelling that it first had.
            scanner = self.index.scanner(entry.scanner) or load_state(
                self.index, entry.scanner, entry.tags, self.names.state
            )
            entry.scanner, tensors = scanner.name, scanner.tensors
        (item,) = [problem_record(entry, entry.problem)] if entry.problem else self.worker.read([entry])
        if not isinstance(item, Opened):
            return [TaskOutput(item)]
        file = entry.sop_uid and self.inbox.earlier_of(f"{entry.sop_uid}/{item.case.fingerprint}", entry.file)
        earlier = self.index.record(file) if file else None
        if earlier and not self._has_moved(earlier, entry):
            return [TaskOutput(problem_record(replace(entry, scanner=""), NotRadiograph(because("repeat", file=file))))]
        moved = [TaskOutput(without_mask(earlier, NotRadiograph(because("moved", file=entry.file))))] if earlier else []
        self.worker.load(tensors)
        try:
            return [*moved, learn_and_finish(self.worker, item)]
        except MedttaError as error:  # Its mask is judged all the same.
            log.error("A film was not learned from: %s", error)
            self.worker.load(tensors)
            return [*moved, learn_and_finish(self.worker, item, may_learn=False)]

    def _has_moved(self, earlier: Record, entry: Entry) -> bool:
        """To another patient or study. Only its SEG still says whose the earlier one was."""
        if (seg := read_object(self.index.run, earlier.outputs.get(f"masks{SEG}", "none"))) is None:
            return False
        was, now = (
            filed_under(read_dicom(it, pixels=False))
            for it in (io.BytesIO(seg), read_source(self.intake.folder / entry.file))
        )
        return was[:-1] != now[:-1] or earlier.result.study_uid != entry.study_uid
