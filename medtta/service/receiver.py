"""The storage and verification SCP."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pynetdicom import AE, _config, evt
from pynetdicom.sop_class import Verification  # type: ignore[attr-defined]

from medtta.errors import MedttaError
from medtta.io.text import printable
from medtta.service.intake import Intake
from medtta.service.network import Listening

MOST_ASSOCIATIONS = 8
LARGEST_OBJECT = 256 * 2**20
IDLE_SECONDS = 60
SUCCESS, OUT_OF_RESOURCES = 0x0000, 0xA700  # PS3.4, table B.2-1

log = logging.getLogger("medtta.serve")


@contextmanager
def receiving(listening: Listening, intake: Intake) -> Iterator[int]:
    """Yields the port."""
    # pynetdicom's documented switches: take any kind of object, as its sender has it, and log no identifiers.
    _config.UNRESTRICTED_STORAGE_SERVICE, _config.LOG_HANDLER_LEVEL = True, "none"
    entity = AE(listening.title)
    entity.add_supported_context(Verification)
    entity.maximum_associations, entity.maximum_pdu_size = MOST_ASSOCIATIONS, 2**20
    entity.network_timeout, entity.require_calling_aet = IDLE_SECONDS, list(listening.allowed)
    handlers: list[Any] = [
        (evt.EVT_CONN_OPEN, _limit_size),
        (evt.EVT_C_STORE, _store, [intake]),
        (evt.EVT_REJECTED, _note_refusal),
    ]
    try:
        address = listening.host, listening.port
        server: Any = entity.start_server(address, block=False, ssl_context=listening.tls, evt_handlers=handlers)
    except OSError as error:
        raise MedttaError(f"can't listen on {listening.host}:{listening.port}: {error.strerror or error}") from None
    try:
        yield server.server_address[1]
    finally:
        entity.shutdown()


def _store(event: Any, intake: Intake) -> int:
    sender = printable(event.assoc.requestor.ae_title)
    try:
        is_new = intake.take_instance(event.encoded_dataset())
    except OSError as error:
        log.error("Refused an object from %s: %s", sender, error.strerror)
        return OUT_OF_RESOURCES
    log.info("Received %s from %s", "an object" if is_new else "a repeat", sender)
    return SUCCESS


def _limit_size(event: Any) -> None:
    """pynetdicom would hold whatever a peer sends in memory, so the connection is closed at the limit."""
    connection, count = event.assoc.dul.socket, 0
    receive = connection.recv

    def limited(size: int) -> bytearray:
        nonlocal count
        if (count := count + size) > LARGEST_OBJECT:
            log.error("Closed a connection: its object is past the limit of %d MB", LARGEST_OBJECT // 2**20)
            raise OSError("past the limit")
        return receive(size)

    def start_again(_: Any) -> None:
        nonlocal count
        count = 0

    connection.recv = limited
    event.assoc.bind(evt.EVT_DIMSE_RECV, start_again)


def _note_refusal(event: Any) -> None:
    title, why = printable(event.assoc.requestor.ae_title), event.assoc.acceptor.primitive.reason_str
    log.warning("Refused an association from %s: %s", title, why)
