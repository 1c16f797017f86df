"""`--send-to`: a PACS, by C-STORE or by DICOMweb. No call waits for it longer than the timeout."""

import os
import re
import socket
import ssl
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import urlsplit

import requests
from dicomweb_client import DICOMwebClient
from pydicom import Dataset, uid
from pynetdicom import AE, evt
from pynetdicom.association import Association
from pynetdicom.status import code_to_category

from medtta.errors import MedttaError
from medtta.service.network import check_title, is_loopback, tls_context, tls_problem

TOKEN = "MEDTTA_DICOMWEB_TOKEN"
_KINDS = (uid.SegmentationStorage, uid.SecondaryCaptureImageStorage, uid.KeyObjectSelectionDocumentStorage)
_FOR_NOW = (0x0110, 0x0213, *range(0xA700, 0xA800))  # A processing failure, or no resources: PS3.7 C.5, PS3.4 B.2.3

Certificates = tuple[Path | None, Path | None, Path | None]  # Ours, its key, and the authority to trust


class Outage(Exception):
    """No object would get through now."""


class Refusal(Exception):
    """Of one object."""

    def __init__(self, why: str, is_final: bool) -> None:
        super().__init__(why)
        self.is_final = is_final


class Destination(Protocol):
    def connect(self) -> None:
        """Unless it is connected. Raises `Outage`."""

    def store(self, dataset: Dataset) -> None:
        """Raises `Outage` or `Refusal`."""

    def close(self) -> None: ...


def destination_of(address: str, title: str, certificates: Certificates, uses_tls: bool, seconds: float) -> Destination:
    if "://" in address:
        return Web(address, certificates, uses_tls, seconds)
    return Store(address, title, tls_context(ssl.Purpose.SERVER_AUTH, *certificates) if uses_tls else None, seconds)


class Store:
    def __init__(self, address: str, own_title: str, tls: ssl.SSLContext | None, seconds: float) -> None:
        found = re.fullmatch(r"(.+)@\[?([^@\[\]]+)\]?:(\d{1,5})", address)
        if not found or not 0 < int(found[3]) < 2**16:
            raise MedttaError(f"--send-to must be AE@HOST:PORT, such as PACS@10.0.0.5:104, or a URL; not {address!r}")
        self.title, self.host, self.port, self.tls, self.seconds = (
            check_title(found[1]),
            found[2],
            int(found[3]),
            tls,
            seconds,
        )
        self._entity = AE(own_title)
        self._association: Association | None = None
        self._socket: socket.socket | None = None
        for kind in _KINDS:
            self._entity.add_requested_context(kind, [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian])
        self._entity.connection_timeout = self._entity.acse_timeout = self._entity.dimse_timeout = seconds

    def __str__(self) -> str:
        return f"{self.title}@{self.host}:{self.port}"

    def connect(self) -> None:
        if self._association and self._association.is_established:
            return
        options: dict[str, Any] = {"ae_title": self.title, "tls_args": self.tls and (self.tls, self.host)}
        self._socket = None
        with self._deadline():
            association = self._entity.associate(
                self.host, self.port, evt_handlers=[(evt.EVT_CONN_OPEN, self._opened)], **options
            )
        if association.is_rejected or (association.rejected_contexts and not association.is_established):
            raise Outage("it refuses our AE title, or takes no SEG")
        if not association.is_established:
            raise Outage(self._tls_problem() or "it doesn't answer")
        self._association = association

    def store(self, dataset: Dataset) -> None:
        self.connect()
        assert self._association
        try:
            with self._deadline():
                status = self._association.send_c_store(dataset).get("Status")
        except ValueError:
            raise Refusal(f"it takes no {dataset.SOPClassUID.name}", is_final=True) from None
        except RuntimeError:  # It has ended the association.
            status = None
        if status is None:
            self._association = None
            raise Refusal("it aborted, or stopped answering", is_final=False)
        if code_to_category(status) not in ("Success", "Warning"):
            raise Refusal(f"it answered with status 0x{status:04X}", is_final=status not in _FOR_NOW)

    def close(self) -> None:
        if self._association:
            with self._deadline():
                self._association.release()
        self._association = None

    def _opened(self, event: Any) -> None:
        self._socket = event.assoc.dul.socket.socket

    @contextmanager
    def _deadline(self) -> Iterator[None]:
        """pynetdicom's timeouts wait for its own thread, which a frozen peer blocks for ever in a read or a write."""

        def cut() -> None:
            with suppress(OSError, TypeError):
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)  # type: ignore[arg-type]

        (timer := threading.Timer(self.seconds, cut)).start()
        try:
            yield
        finally:
            timer.cancel()

    def _tls_problem(self) -> str:
        """pynetdicom keeps the cause to itself, so the handshake is tried once more."""
        if self.tls:
            try:
                with socket.create_connection((self.host, self.port), self.seconds) as plain:
                    self.tls.wrap_socket(plain, server_hostname=self.host).close()
            except OSError as error:
                return tls_problem(error) if isinstance(error, ssl.SSLError) else ""
        return ""


class Web:
    """STOW-RS. It uses no proxy and follows no redirect, so results go only where they were told to."""

    def __init__(self, url: str, certificates: Certificates, shows_certificate: bool, seconds: float) -> None:
        self.url, token, (certificate, key, authority) = (
            url.rstrip("/").removesuffix("/studies"),
            os.environ.get(TOKEN, "").strip(),
            certificates,
        )
        if not re.fullmatch(r"https?://[^/@?#\s]+(/[^?#\s]*)?", url):
            raise MedttaError(
                f"--send-to must be a plain URL, such as https://pacs.example/dicom-web. A token goes in {TOKEN}"
            )
        if token and not (url.startswith("https") or is_loopback(urlsplit(url).hostname or "")):
            raise MedttaError(f"the token in {TOKEN} would cross the network in the clear; use https")
        if not (token.isascii() and token.isprintable()):
            raise MedttaError(f"the token in {TOKEN} has characters that no token has")
        tls_context(ssl.Purpose.SERVER_AUTH, *certificates)  # To say now what is wrong with them
        system = ssl.get_default_verify_paths()
        session = requests.Session()
        session.trust_env, session.max_redirects, session.verify = (
            False,
            0,
            str(authority or system.cafile or "") or True,
        )
        if shows_certificate and certificate:
            session.cert = (str(certificate), str(key)) if key else str(certificate)
        headers = {"Accept": "application/dicom+json"} | ({"Authorization": f"Bearer {token}"} if token else {})
        self._client = DICOMwebClient(
            self.url, session, headers=headers, callback=_check_answer, chunk_size=2**40, timeout=seconds
        )
        self._client.set_http_retry_params(retry=False)

    def __str__(self) -> str:
        return self.url

    def connect(self) -> None:
        pass

    def store(self, dataset: Dataset) -> None:
        try:
            self._client.store_instances([dataset])
        except requests.exceptions.SSLError as error:
            why = re.search(r"\[SSL: (\w+)", str(error))
            raise Outage(
                f"the TLS handshake failed ({why[1].replace('_', ' ').lower() if why else 'no reason'})"
            ) from None
        except requests.RequestException as error:
            if isinstance(error, requests.ConnectTimeout) or "NewConnectionError" in repr(error):
                raise Outage("it doesn't answer") from None
            raise Refusal("it broke the connection, or stopped answering", is_final=False) from None
        except ValueError, LookupError, SyntaxError:  # Its answer said success, in a form that can't be parsed.
            pass

    def close(self) -> None:
        pass


def _check_answer(answer: requests.Response, **_: Any) -> None:
    """PS3.18 10.5.3. A login page that says 200 has stored nothing."""
    status, why = answer.status_code, f"it answered with HTTP status {answer.status_code}"
    if status in (401, 403, 404, 405, 407, 429, 502, 503) or 300 <= status < 400:
        raise Outage(why)
    if status < 300 and "html" in answer.headers.get("Content-Type", ""):
        raise Outage("it answered with a web page, and not as DICOMweb")
    if status >= 400 or b"00081197" in answer.content:  # FailureReason
        raise Refusal(why, is_final=status < 500 and status != 408)
