"""`--send-to`: each approved SEG goes to the PACS, however long that is away."""

import logging
import threading
from contextlib import suppress

import pydicom
from pydicom import Dataset, uid
from pynetdicom import AE
from pynetdicom.association import Association
from pynetdicom.status import code_to_category

from medtta.errors import MedttaError
from medtta.io.text import now
from medtta.report.publish import write_sent
from medtta.service.network import Destination
from medtta.service.queues import Offer, Outbox
from medtta.store.index import Index
from medtta.store.layout import SEG, view_name
from medtta.store.views import sync_views

POLL_SECONDS = 0.3
LONGEST_WAIT = 300
TIMEOUT_SECONDS = 15
AT_ONCE = 50

log = logging.getLogger("medtta.serve")


class Outage(Exception):
    pass


class Sender:
    def __init__(self, index: Index, title: str, destination: Destination) -> None:
        self.index, self.outbox, self.destination = index, Outbox(index), destination
        self.entity = AE(title)
        self.entity.add_requested_context(
            uid.SegmentationStorage, [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian]
        )
        self.entity.connection_timeout = self.entity.acse_timeout = self.entity.dimse_timeout = TIMEOUT_SECONDS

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
        association: Association | None = None
        try:
            for offer in self.outbox.due(AT_ONCE):
                association = association or (self._associate() if self._news(offer.file) else None)
                if stop.is_set():
                    return
                if association and (seg := self._news(offer.file)):  # Read again, since associating takes time.
                    self._send(association, offer, seg)
                else:
                    self.outbox.settle(offer)
        finally:
            if association:
                association.release()

    def _news(self, file: str) -> Dataset | None:
        """Its approved SEG, unless the PACS has it. A person's check of a mask that it has is no news."""
        index, sent = self.index, self.outbox.sent(file)
        with index.lock:
            sync_views(index, [file])
            review = index.result(file).review if index.record(file) else ""
            approved = index.first("SELECT content FROM views WHERE name = ?", view_name("masks", file, SEG))
        if review == "rejected" and sent:
            log.warning("A person has rejected a result that was sent as %s. Take it out of the PACS", sent[-1])
        if not approved or (review == "accepted" and sent):
            return None
        seg = pydicom.dcmread(index.run / approved)
        return seg if seg.SOPInstanceUID not in sent else None

    def _associate(self) -> Association:
        to = self.destination
        tls = (to.tls, to.host) if to.tls else None
        association = self.entity.associate(to.host, to.port, ae_title=to.title, tls_args=tls)
        if not association.is_established:
            is_refused = association.is_rejected or association.rejected_contexts
            raise Outage("it refuses our AE title, or takes no SEG" if is_refused else "it doesn't answer")
        return association

    def _send(self, association: Association, offer: Offer, seg: Dataset) -> None:
        status = None
        with suppress(RuntimeError):  # The PACS has ended the association.
            status = association.send_c_store(seg).get("Status")
        if status is None or code_to_category(status) not in ("Success", "Warning"):
            self.outbox.postpone(offer, _back_off(offer.refusals + 1))  # It must not hold up the others.
            if status is None:
                raise Outage("the connection broke")
            log.warning("%s refused %s, with status 0x%04X", self.destination, seg.SOPInstanceUID, status)
            return
        row = now(), offer.file, str(seg.SOPInstanceUID), seg.ContentLabel, str(self.destination)
        with self.index.lock:
            self.outbox.settle(offer, row)
            write_sent(self.index, row)
        log.info("Sent a result to %s", self.destination)


def _back_off(failures: int) -> float:
    return min(2 ** min(failures - 1, 20), LONGEST_WAIT)
