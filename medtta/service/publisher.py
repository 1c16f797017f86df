"""The service's tables, page and saved states. Their cost grows with the run, so the pauses between them do too."""

import logging
import threading
import time
from typing import Any

from medtta.errors import MedttaError
from medtta.pipeline.summary import write_summary
from medtta.service.processor import Processor
from medtta.store.calibration import thresholds_by_scanner
from medtta.store.results import Run, needs_review
from medtta.store.state_folder import anonymous_name
from medtta.store.views import sync_views, touched_files

SHARE_OF_TIME = 0.02
SHORTEST_PAUSE, LONGEST_IDLE = 1, 3600

log = logging.getLogger("medtta.serve")


class Publisher:
    def __init__(self, processor: Processor, keep_days: float, notes: list[str]) -> None:
        self.processor, self.keep_days, self.notes, self._told = processor, keep_days, notes, set[tuple[str, str]]()

    def run_until(self, stop: threading.Event) -> None:
        pause, last = float(SHORTEST_PAUSE), time.monotonic()
        while not stop.wait(pause):
            pause = SHORTEST_PAUSE
            if self.processor.has_results.is_set() or time.monotonic() > last + LONGEST_IDLE:
                self.processor.has_results.clear()
                started = time.thread_time()
                try:
                    self.publish()
                except (OSError, MedttaError) as error:
                    log.error(
                        "The tables can't be written: %s", error.strerror if isinstance(error, OSError) else error
                    )
                    self.processor.has_results.set()
                pause, last = max((time.thread_time() - started) / SHARE_OF_TIME, SHORTEST_PAUSE), time.monotonic()

    def publish(self, **more: Any) -> Run:
        index, worker, state = self.processor.index, self.processor.worker, self.processor.state
        sync_views(index, touched_files(index))
        with index.lock:  # A film's new state replaces the one before.
            scanners = [it.name for it in index.scanners()]
            lapses = thresholds_by_scanner(index, scanners, worker.settings, state)[1]
        threshold = worker.job.threshold
        thresholds, notes = dict.fromkeys(scanners, threshold), self.notes + lapses
        run = write_summary(index, index.results(), thresholds, state, notes, threshold=threshold, **more)
        with index.lock:
            sync_views(index)
            old = map(index.result, self.processor.intake.older_than(self.keep_days))
            unneeded = [it.file for it in old if not (needs_review(it) or it.review == "corrected")]
            self.processor.intake.delete(unneeded)
        if unneeded:
            log.info("Deleted %d received files that were older than %g days", len(unneeded), self.keep_days)
        self._tell_warnings(run)
        return run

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
