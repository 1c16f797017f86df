"""The service's tables, page and saved states. Their cost grows with the run, so the pauses between them do too."""

import logging
import threading
import time
from collections.abc import Sequence
from typing import Any

from medtta.errors import MedttaError
from medtta.pipeline.job import Job
from medtta.pipeline.summary import write_summary
from medtta.service.heartbeat import Heartbeat
from medtta.service.intake import Intake
from medtta.store.calibration import thresholds_by_scanner
from medtta.store.deliveries import still_withdrawn
from medtta.store.results import Run
from medtta.store.state_folder import StateFolder, anonymous_name
from medtta.store.views import sync_views, touched_files

SHARE_OF_TIME = 0.02
SHORTEST_PAUSE, LONGEST_IDLE = 1, 3600

log = logging.getLogger("medtta.serve")


class Publisher:
    """The first of `intakes` is this run's. Any others are of earlier runs, whose films must be deleted too."""

    def __init__(
        self,
        job: Job,
        intakes: Sequence[Intake],
        state: StateFolder,
        heartbeat: Heartbeat,
        keep_days: float,
        notes: list[str],
    ) -> None:
        self.job, self.intakes, self.state, self.heartbeat, self.keep_days = job, intakes, state, heartbeat, keep_days
        self.index, self.has_results, self.notes = intakes[0].index, intakes[0].has_results, notes
        self._told, self._withdrawn = set[tuple[str, str]](), set[str]()

    def run_until(self, stop: threading.Event) -> None:
        earliest, last = 0.0, time.monotonic()
        while not stop.wait(SHORTEST_PAUSE):
            started, is_wanted = time.thread_time(), self.has_results.is_set() or time.monotonic() > last + LONGEST_IDLE
            try:
                with self.heartbeat.working("writing tables"):
                    self._delete_old()
                    self._tell_withdrawn()
                    if is_wanted and time.monotonic() >= earliest:
                        self.has_results.clear()
                        self.publish()
                        last = time.monotonic()
                        earliest = last + (time.thread_time() - started) / SHARE_OF_TIME
            except (OSError, MedttaError) as error:
                log.error("The tables can't be written: %s", error.strerror if isinstance(error, OSError) else error)
                self.has_results.set()
                stop.wait(30 * SHORTEST_PAUSE)

    def publish(self, **more: Any) -> Run:
        index, threshold = self.index, self.job.threshold
        self._delete_old()
        for intake in self.intakes:
            intake.inbox.save_clock()
        sync_views(index, touched_files(index))
        with index.lock:  # A film's new state replaces the one before.
            scanners = [it.name for it in index.scanners()]
            lapses = thresholds_by_scanner(index, scanners, self.job.settings, self.state)[1]
        thresholds, notes = dict.fromkeys(scanners, threshold), self.notes + lapses
        run = write_summary(index, index.results(), thresholds, self.state, notes, threshold=threshold, **more)
        self._tell_warnings(run)
        return run

    def _delete_old(self) -> None:
        if count := sum(intake.delete_old(self.keep_days) for intake in self.intakes):
            log.info("Deleted %d received files that were older than %g days", count, self.keep_days)

    def _tell_withdrawn(self) -> None:
        listed = {it.seg_uid: it for intake in self.intakes for it in still_withdrawn(intake.index)}
        for it in (listed[uid] for uid in listed.keys() - self._withdrawn):
            log.warning("%s no longer stands, since %s. Take it out of the PACS", it.seg_uid, it.why)
            self.has_results.set()
        self._withdrawn = set(listed)

    def _tell_warnings(self, run: Run) -> None:
        """Each once, for as long as it holds."""
        warnings = {
            (
                anonymous_name(it.scanner) if "folder" in it.identified_by else it.scanner,
                warning.partition(":")[0],
            ): warning
            for it in run.scanners
            for warning in it.warnings
        }
        for scanner, kind in warnings.keys() - self._told:
            log.warning("%s: %s", scanner, warnings[scanner, kind])
        self._told = set(warnings)
