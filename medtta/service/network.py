"""Who the service listens to, and whether over TLS. Checked before anything starts."""

import ipaddress
import re
import ssl
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from medtta.errors import MedttaError, one_line


@dataclass(frozen=True)
class Listening:
    host: str
    port: int
    title: str
    allowed: Sequence[str]
    tls: ssl.SSLContext | None

    def __post_init__(self) -> None:
        for title in (self.title, *self.allowed):
            check_title(title)
        if not 0 <= self.port < 2**16:
            raise MedttaError(f"{self.port} is no port")
        if not (self.allowed or is_loopback(self.host)):
            raise MedttaError(f"listening on {self.host!r} needs --allow, with the AE titles that may send")


def check_title(title: str) -> str:
    if not (title.strip() and re.fullmatch(r"[ -\[\]-~]{1,16}", title)):
        raise MedttaError(f"{title!r} is no AE title: that is 1 to 16 ASCII characters, without a backslash")
    return title


def tls_context(
    purpose: ssl.Purpose, certificate: Path | None, key: Path | None, authority: Path | None
) -> ssl.SSLContext:
    """With an `authority`, the peer must show a certificate that it has signed."""
    try:
        context = ssl.create_default_context(purpose, cafile=authority)
        if certificate:
            context.load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise MedttaError(f"the TLS certificate, key or authority can't be used: {one_line(error)}") from None
    if authority:
        context.verify_mode = ssl.CERT_REQUIRED
    return context


def tls_problem(error: ssl.SSLError) -> str:
    why = (
        getattr(error, "verify_message", None)
        or (getattr(error, "reason", None) or "no reason").replace("_", " ").lower()
    )
    return f"the TLS handshake failed ({why})"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
