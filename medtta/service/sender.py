"""`--send-to`: each approved SEG goes to the PACS, however long that is away."""

import logging
import threading
from contextlib import suppress
from pathlib import Path

import pydicom
from pydicom import Dataset, uid
from pydicom.errors import InvalidDicomError
from pynetdicom import AE
from pynetdicom.association import Association
from pynetdicom.status import code_to_category

from medtta.errors import MedttaError
from medtta.io.tables import table_text
from medtta.io.text import now
from medtta.service.network import Destination
from medtta.service.queues import Queues
from medtta.store.folders import tables_lock
from medtta.store.layout import output_name
from medtta.store.reviews import REVIEWS, Reviews

POLL_SECONDS = 0.3
LONGEST_WAIT = 300
TIMEOUT_SECONDS = 15
AT_ONCE = 50
SENT = "sent.csv"

log = logging.getLogger("medtta.serve")


class Outage(Exception):
    pass


class Sender:
    def __init__(self, run: Path, queues: Queues, title: str, destination: Destination) -> None:
        self.run, self.queues, self.destination = run, queues, destination
        self.entity = AE(title)
        self.entity.add_requested_context(
            uid.SegmentationStorage, [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian]
        )
        self.entity.connection_timeout = self.entity.acse_timeout = self.entity.dimse_timeout = TIMEOUT_SECONDS
        self._reviews, self._reviews_version, self._offered = Reviews(run), 0, dict[str, int]()

    def run_until(self, stop: threading.Event) -> None:
        failures = 0
        while not stop.wait(_back_off(failures) if failures else POLL_SECONDS):
            try:
                self._send_what_is_due(stop)
                failures = 0
            except (Outage, OSError, MedttaError) as error:
                failures += 1
                why = error.strerror if isinstance(error, OSError) else error
                log.warning("Can't send to %s: %s. Trying again in %d s", self.destination, why, _back_off(failures))

    def _send_what_is_due(self, stop: threading.Event) -> None:
        self._follow_reviews()
        association: Association | None = None
        try:
            for file, refusals in self.queues.due(AT_ONCE):
                association = association or (self._associate() if self._approved(file) else None)
                if stop.is_set():
                    return
                if association and (seg := self._approved(file)):  # Read again, since associating takes time.
                    self._send(association, file, seg, refusals)
                else:
                    self.queues.settle(file)
        finally:
            if association:
                association.release()

    def _follow_reviews(self) -> None:
        path = self.run / REVIEWS
        if (version := path.stat().st_mtime_ns if path.exists() else 0) != self._reviews_version:
            self._reviews = Reviews(self.run)
            counts = {file: len(rows) for file, rows in self._reviews.by_file.items()}
            self.queues.offer([file for file, count in counts.items() if self._offered.get(file) != count])
            self._reviews_version, self._offered = version, counts

    def _approved(self, file: str) -> Dataset | None:
        """The SEG in masks/, unless the PACS has it. A person's check of a mask that it has is no news."""
        with tables_lock(self.run):
            self._follow_reviews()
            decision, path = self._reviews.latest(file), self.run / output_name("masks", file, "seg")
            seg = Dataset()
            with suppress(FileNotFoundError, InvalidDicomError, EOFError):  # Taken out or overwritten by a person
                seg = pydicom.dcmread(path)
        standing, sent = seg.get("ContentLabel"), self.queues.sent(file)
        expected = {"accepted": "CHECKED", "corrected": "CORRECTED"}.get(decision.decision) if decision else "LUNGS"
        if decision and decision.decision == "rejected" and sent:
            log.warning("A person has rejected a result that was sent as %s. Take it out of the PACS", sent[-1])
        is_news = seg.get("SOPInstanceUID") not in sent and not (standing == "CHECKED" and sent)
        return seg if standing and standing == expected and is_news else None

    def _associate(self) -> Association:
        to = self.destination
        tls = (to.tls, to.host) if to.tls else None
        association = self.entity.associate(to.host, to.port, ae_title=to.title, tls_args=tls)
        if not association.is_established:
            is_refused = association.is_rejected or association.rejected_contexts
            raise Outage("it refuses our AE title, or takes no SEG" if is_refused else "it doesn't answer")
        return association

    def _send(self, association: Association, file: str, seg: Dataset, refusals: int) -> None:
        status = None
        with suppress(RuntimeError):  # The PACS has ended the association.
            status = association.send_c_store(seg).get("Status")
        if status is None or code_to_category(status) not in ("Success", "Warning"):
            self.queues.postpone(file, _back_off(refusals + 1))  # One that it never takes must not hold up the others.
            if status is None:
                raise Outage("the connection broke")
            log.warning("%s refused %s, with status 0x%04X", self.destination, seg.SOPInstanceUID, status)
            return
        row = {
            "time": now(),
            "file": file,
            "seg_uid": seg.SOPInstanceUID,
            "label": seg.ContentLabel,
            "to": str(self.destination),
        }
        with (self.run / SENT).open("a", newline="", encoding="utf-8") as table:
            table.write(table_text(list(row), [row], header=not table.tell()))
        self.queues.settle(file, seg.SOPInstanceUID)
        log.info("Sent a result to %s", self.destination)


def _back_off(failures: int) -> float:
    return min(2 ** min(failures - 1, 20), LONGEST_WAIT)
