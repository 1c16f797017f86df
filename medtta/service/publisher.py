"""The service's tables, page and saved states. Their cost grows with the run, so the pauses between them do too."""

import logging
import threading
import time
from typing import Any

from medtta.errors import MedttaError
from medtta.pipeline.run import conclude
from medtta.pipeline.scanner_states import drop_if_outdated
from medtta.pipeline.thresholds import thresholds_by_scanner
from medtta.report.publish import publish
from medtta.service.processor import Processor
from medtta.store.approved import Approvals
from medtta.store.folders import tables_lock
from medtta.store.journal import all_records
from medtta.store.results import Run, needs_review
from medtta.store.reviews import Reviews
from medtta.store.run_folder import RunFolder
from medtta.store.state_folder import anonymous_name

SHARE_OF_TIME = 0.02
SHORTEST_PAUSE, LONGEST_IDLE = 1, 3600

log = logging.getLogger("medtta.serve")


class Publisher:
    def __init__(self, folder: RunFolder, processor: Processor, keep_days: float, notes: list[str]) -> None:
        self.folder, self.processor, self.keep_days, self.notes = folder, processor, keep_days, notes
        self.queues, self._told = processor.queues, set[tuple[str, str]]()

    def recover(self) -> None:
        """Finish what a kill cut short, and take up states that were changed or reset while the service was stopped."""
        records = all_records(self.folder.path)
        for film in self.queues.films("waiting"):
            if film.file in records:
                self.processor.finish(records[film.file])
        for scanner in self.queues.scanners():
            drop_if_outdated(scanner, self.folder.path, self.processor.state)
        self.publish()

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
        out, worker, state = self.folder.path, self.processor.worker, self.processor.state
        with tables_lock(out):
            records, scanners = all_records(out), self.queues.scanners()
            approvals = Approvals(out, self.folder.description, Reviews(out))
            results = [
                approvals.bring_about(it.result, it) if it.result.file in approvals.files else it.result
                for it in sorted(records.values(), key=lambda record: record.time)
            ]
            thresholds = dict.fromkeys(scanners, worker.job.threshold)
            lapses = thresholds_by_scanner(
                self.folder, scanners, worker.settings, state.description().get("calibration")
            )[1]
            summaries, notes = conclude(scanners, results, records, thresholds, out, state)
            about = worker.settings.method, worker.model.name, worker.model.hash, worker.job.threshold
            publish(run := Run(out, *about, results, summaries, self.notes + notes + lapses), **more)
            needed = {it.file for it in results if needs_review(it) or it.review == "corrected"}
            if count := self.processor.intake.delete_old(self.keep_days, needed):
                log.info("Deleted %d received files that were older than %g days", count, self.keep_days)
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
