"""The storage and verification SCP. Each peer has its own thread from its first byte on, and a timeout."""

import logging
import select
import socket
import socketserver
import ssl
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakSet

from pydicom import uid
from pynetdicom import AE, _config, evt
from pynetdicom.pdu_primitives import SOPClassCommonExtendedNegotiation
from pynetdicom.presentation import PresentationContext, build_context
from pynetdicom.sop_class import Verification  # type: ignore[attr-defined]
from pynetdicom.transport import RequestHandler, ThreadedAssociationServer

from medtta.errors import MedttaError
from medtta.io.codecs import can_decode, is_lossless
from medtta.io.text import printable
from medtta.service.heartbeat import Heartbeat
from medtta.service.intake import Intake
from medtta.service.network import Listening, tls_problem

MOST_ASSOCIATIONS = 16
LARGEST_OBJECT = 256 * 2**20
REQUEST_SECONDS = 10
"""From a peer's first byte to its whole request for an association."""
NO_TITLE = "ANY-SCP"
"""What DCMTK and pynetdicom call a peer whose title they weren't given."""
STORAGE_SERVICE = "1.2.840.10008.4.2"
SUCCESS, OUT_OF_RESOURCES = 0x0000, 0xA700  # PS3.4, table B.2-1

log = logging.getLogger("medtta.serve")


@contextmanager
def receiving(listening: Listening, intake: Intake, heartbeat: Heartbeat, idle_seconds: float) -> Iterator[int]:
    """Yields the port."""
    _config.LOG_HANDLER_LEVEL = "none"  # Its log would name patients.
    entity, connections, is_closing = AE(listening.title), WeakSet[socket.socket](), threading.Event()
    entity.add_supported_context(Verification)
    entity.maximum_associations, entity.maximum_pdu_size = MOST_ASSOCIATIONS, 2**20
    entity.network_timeout, entity.acse_timeout = idle_seconds, min(idle_seconds, REQUEST_SECONDS)
    entity.require_calling_aet, entity.require_called_aet = list(listening.allowed), True

    class Peer(RequestHandler):
        def handle(self) -> None:
            """Only a peer that has spoken counts among the associations."""
            self.request.settimeout(idle_seconds)
            connections.add(self.request)
            try:
                if is_closing.is_set():
                    raise ConnectionAbortedError
                if listening.tls:
                    self.request = listening.tls.wrap_socket(
                        self.request, server_side=True, do_handshake_on_connect=False
                    )
                    connections.add(self.request)
                    self.request.do_handshake()
                if _starts_an_association(self.request, idle_seconds):
                    return super().handle()
            except OSError as error:
                if isinstance(error, ssl.SSLError) and not isinstance(error, ssl.SSLEOFError):
                    log.warning("Refused a connection from %s: %s", self.client_address[0], tls_problem(error))
            self.request.close()

    handlers: list[Any] = [
        (evt.EVT_CONN_OPEN, _limit_size),
        (evt.EVT_REQUESTED, _negotiate),
        (evt.EVT_SOP_COMMON, _as_storage),
        (evt.EVT_C_STORE, _store, [intake, heartbeat]),
        (evt.EVT_REJECTED, _note_refusal),
    ]
    try:
        address = listening.host, listening.port
        server = entity.make_server(
            address, evt_handlers=handlers, server_class=ThreadedAssociationServer, request_handler=Peer
        )
    except OSError as error:
        raise MedttaError(f"can't listen on {listening.host}:{listening.port}: {error.strerror or error}") from None
    server.socket.listen(socket.SOMAXCONN)  # type: ignore[union-attr]
    threading.Thread(target=server.serve_forever, args=[0.1], daemon=True).start()
    try:
        yield server.server_address[1]
    finally:
        is_closing.set()
        socketserver.BaseServer.shutdown(server)
        for connection in list(connections):  # An abort would wait for a peer that has stalled.
            with suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)
        server.server_close()
        for association in entity.active_associations:
            if association.is_established:  # It may be storing an object.
                association.join(idle_seconds)
            association.dul.kill_dul()


def _starts_an_association(connection: socket.socket, seconds: float) -> bool:
    """A monitor's probe opens the port and closes it, and pynetdicom would keep its place until the timeout."""
    if isinstance(connection, ssl.SSLSocket):
        return bool(connection.pending() or select.select([connection], [], [], seconds)[0])
    return connection.recv(1, socket.MSG_PEEK) == b"\x01"  # A-ASSOCIATE-RQ


def _negotiate(event: Any) -> None:
    request, acceptor = event.assoc.requestor.primitive, event.assoc.acceptor
    if request.called_ae_title == NO_TITLE:
        acceptor.ae_title = NO_TITLE
    acceptor.supported_contexts = [
        build_context(Verification),
        *_storage_contexts(request.presentation_context_definition_list),
    ]


def _storage_contexts(offered: Sequence[PresentationContext]) -> list[PresentationContext]:
    """For any kind of object: a lossless syntax first, and one that we can't decode only if no other is offered."""
    syntaxes: dict[uid.UID, list[uid.UID]] = defaultdict(list)
    for context in offered:
        if (kind := context.abstract_syntax) and (
            not kind.keyword or ("Storage" in kind.keyword and "Commitment" not in kind.keyword)
        ):
            syntaxes[kind] += context.transfer_syntax
    usable = {kind: [*filter(can_decode, found)] or found for kind, found in syntaxes.items()}
    return [
        build_context(kind, sorted(found, key=lambda it: not is_lossless(uid.UID(it))))
        for kind, found in usable.items()
    ]


def _as_storage(event: Any) -> dict[uid.UID, SOPClassCommonExtendedNegotiation]:
    """pynetdicom would not know what to do with a vendor's private class."""
    items = {}
    for kind in {it.abstract_syntax for it in event.assoc.acceptor.supported_contexts} - {Verification}:
        items[kind] = SOPClassCommonExtendedNegotiation()
        items[kind].sop_class_uid, items[kind].service_class_uid = kind, STORAGE_SERVICE
    return items


def _store(event: Any, intake: Intake, heartbeat: Heartbeat) -> int:
    sender = printable(event.assoc.requestor.ae_title)
    try:
        with heartbeat.working("receiving"):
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
