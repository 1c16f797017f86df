"""Each approved result goes to the PACS, however long that is away. One that it won't take holds up no other."""

import logging
import threading
import time
from collections.abc import Iterator
from dataclasses import replace

import pydicom
from pydicom import Dataset

from medtta.errors import MedttaError
from medtta.io.derived import as_bytes, reissued
from medtta.io.rejection_note import rejection_note
from medtta.io.text import now
from medtta.report.publish import write_sent
from medtta.service.destinations import Destination, Outage, Refusal
from medtta.service.heartbeat import Heartbeat
from medtta.service.intake import Intake
from medtta.service.queues import Offer, Outbox
from medtta.store.deliveries import MOVED, Delivery, add_delivery, deliveries, still_withdrawn
from medtta.store.layout import SENT_OUTPUTS, folder_of, suffix_of, view_name
from medtta.store.objects import add_object, has_object
from medtta.store.views import sync_views

POLL_SECONDS = 0.1
LONGEST_WAIT = 300
AT_ONCE = 20
MOST_TRIES = 5
"""Of one result, while others get through."""

log = logging.getLogger("medtta.serve")


class Sender:
    def __init__(self, intake: Intake, destination: Destination, heartbeat: Heartbeat, sends_notes: bool) -> None:
        self.intake, self.index, self.outbox = intake, intake.index, Outbox(intake.index)
        self.destination, self.heartbeat, self.sends_notes = destination, heartbeat, sends_notes
        self._count, self._count_at_failure = 0, dict[int, int]()
        """How many objects have got through: so far, and when each offer last failed."""
        self._notes_due: dict[str, float] = {}
        self.part = f"sending from {self.index.run.name}"
        self.outbox.start_again()

    def run_until(self, stop: threading.Event) -> None:
        outages = 0
        while not stop.wait(_back_off(outages) if outages else POLL_SECONDS):
            try:
                while (offers := self.outbox.due(AT_ONCE)) and not stop.is_set():
                    self._send_some(offers, stop)
                self._send_notes(stop)
                outages = 0
                if not self.outbox.backlog()[0]:
                    self.heartbeat.rest(self.part)
            except (Outage, OSError, MedttaError) as error:
                outages += 1
                why = error.strerror if isinstance(error, OSError) else error
                log.warning("Can't send to %s: %s. Trying again in %d s", self.destination, why, _back_off(outages))
            finally:
                self.destination.close()

    def _send_some(self, offers: list[Offer], stop: threading.Event) -> None:
        """After a refusal the queue is looked at again, so that new results go before old troubles."""
        for offer in offers:
            if stop.is_set():
                return
            try:
                self._send(offer)
            except Refusal as refusal:
                self._put_off(offer, refusal)
                return
            self.outbox.settle(offer)
            self._count_at_failure.pop(offer.number, None)

    def _send(self, offer: Offer) -> None:
        if not any(self._news(offer)):
            return
        with self.heartbeat.working(self.part):
            self.destination.connect()
            refusals = []
            for delivery in list(self._news(offer)):  # Asked again, since connecting takes time
                try:
                    self._deliver(delivery)
                except Refusal as refusal:
                    refusals.append(refusal)
            if passing := [it for it in refusals if not it.is_final]:
                raise passing[0]
        if refusals:
            raise refusals[0]

    def _deliver(self, delivery: Delivery) -> None:
        self.destination.store(dataset := self._read(delivery))
        label = dataset.get("ContentLabel", "OVERLAY")
        delivery = replace(
            delivery, time=now(), seg_uid=str(dataset.SOPInstanceUID), label=label, to=str(self.destination)
        )
        with self.index.lock:
            add_delivery(self.index, delivery)
            sync_views(self.index, [delivery.file])  # A person may have rejected it meanwhile.
            write_sent(self.index, delivery)
        self._count += 1
        log.info("Sent a result to %s", self.destination)

    def _put_off(self, offer: Offer, refusal: Refusal) -> None:
        is_alone = self._count > self._count_at_failure.get(offer.number, self._count)
        self._count_at_failure[offer.number] = self._count
        if refusal.is_final or (is_alone and offer.failures + 1 >= MOST_TRIES):
            self.outbox.give_up(offer, str(refusal))
            self.intake.has_results.set()
            log.error("Gave up on a result for %s: %s. undelivered.csv lists it", self.destination, refusal)
        else:
            self.outbox.postpone(offer, wait := _back_off(offer.failures + 1))
            log.warning("%s didn't take a result: %s. Trying again in %d s", self.destination, refusal, wait)

    def _news(self, offer: Offer) -> Iterator[Delivery]:
        """Its approved objects, unless the PACS has that mask. A person's check of a mask that it has is no news."""
        index, file = self.index, offer.file
        with index.lock:
            sync_views(index, [file])
            if (record := index.record(file)) is None:
                return
            correction, statement = index.approval(record).edition, "SELECT content FROM views WHERE name = ?"
            approved = {
                it: index.first(statement, view_name(folder_of(it), file, suffix_of(it))) for it in SENT_OUTPUTS
            }
        for output, content in ((output, it) for output, it in approved.items() if it):
            earlier = deliveries(index, "file = ? AND output = ? AND correction = ?", file, output, correction)
            new = Delivery("", file, "", "", "", output, correction, content)
            if held := [it for it in earlier if not it.withdrawn]:
                yield from [replace(new, content=held[-1].content)] * bool(offer.is_again and held[-1].content)
            elif count := sum(bool(it.rejection_note) for it in earlier):
                yield replace(
                    new, content=add_object(index.run, as_bytes(reissued(self._read(new), count)), private=True)
                )
            else:
                yield new

    def _send_notes(self, stop: threading.Event) -> None:
        for it in still_withdrawn(self.index) if self.sends_notes else ():
            is_due = self._notes_due.get(it.seg_uid, 0) <= time.monotonic() and not stop.is_set()
            if it.rejection_note or it.to != str(self.destination) or not (is_due and it.content):
                continue
            try:
                with self.heartbeat.working(self.part):
                    self.destination.connect()
                self.destination.store(note := rejection_note(self._read(it), is_of_wrong_patient=it.why == MOVED))
            except Refusal as refusal:
                self._notes_due[it.seg_uid] = float("inf") if refusal.is_final else time.monotonic() + LONGEST_WAIT
                log.error("%s didn't take the rejection note for %s: %s", self.destination, it.seg_uid, refusal)
                continue
            statement = "UPDATE sent SET rejection_note = ? WHERE file = ? AND seg_uid = ?"
            self.index.query(statement, str(note.SOPInstanceUID), it.file, it.seg_uid)
            self.intake.has_results.set()
            log.info("Sent a rejection note to %s", self.destination)

    def _read(self, delivery: Delivery) -> Dataset:
        if not has_object(self.index.run, delivery.content):
            raise Refusal("the run has lost it", is_final=True)
        return pydicom.dcmread(self.index.run / delivery.content)


def _back_off(failures: int) -> float:
    return min(2 ** min(failures - 1, 20), LONGEST_WAIT)
