"""`--status-port`: /health and /metrics; and systemd's watchdog. Nothing here names a patient."""

import json
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from medtta.errors import MedttaError
from medtta.service.heartbeat import Heartbeat
from medtta.service.intake import Intake
from medtta.service.queues import Outbox
from medtta.store.deliveries import still_withdrawn
from medtta.store.state_folder import anonymous_name


class Figures(Collector):
    def __init__(self, intake: Intake, heartbeat: Heartbeat) -> None:
        self.intake, self.heartbeat = intake, heartbeat

    def collect(self) -> Iterator[Metric]:
        index = self.intake.index
        (films, films_age), (results, results_age, given_up) = self.intake.inbox.backlog(), Outbox(index).backlog()
        yield _gauge("films", "Received objects, by their status", "status", index.counts())
        yield _gauge("queue_length", "What is waiting", "queue", {"segmenting": films, "sending": results})
        yield _gauge(
            "queue_age_seconds", "The longest wait", "queue", {"segmenting": films_age, "sending": results_age}
        )
        yield CounterMetricFamily(
            "medtta_sent", "Objects that the PACS has taken", index.first("SELECT count(*) FROM sent")
        )
        for name, meaning, value in (
            (
                "to_review",
                "Flagged films that are undecided",
                index.first("SELECT count(*) FROM rows WHERE is_flagged = 1"),
            ),
            ("undelivered", "Results that the PACS would not take", given_up),
            ("withdrawn", "Sent objects that no longer stand, and aren't cleared", len(still_withdrawn(index))),
            ("healthy", "1 while /health succeeds", not (self.heartbeat.hung or self.heartbeat.blocked)),
        ):
            yield GaugeMetricFamily(f"medtta_{name}", meaning, value)
        is_folder = {it["scanner"]: "folder" in it["identified_by"] for it in index.fact("scanners", ())}
        trends = {
            anonymous_name(name) if is_folder.get(name, True) else name: it
            for name, it in index.fact("_trends", {}).items()
        }
        meanings = {
            "baseline_confidence": "Of its first chests",
            "confidence": "Of its last 25",
            "drift": "1 if it has fallen",
        }
        for place, (name, meaning) in enumerate(meanings.items()):
            yield _gauge(f"scanner_{name}", meaning, "scanner", {scanner: it[place] for scanner, it in trends.items()})


def _gauge(name: str, meaning: str, label: str, values: dict[str, Any]) -> Metric:
    family = GaugeMetricFamily(f"medtta_{name}", meaning, labels=[label])
    for key, value in values.items():
        if value is not None:
            family.add_metric([key], value)
    return family


@contextmanager
def serving_status(host: str, port: int, intake: Intake, heartbeat: Heartbeat) -> Iterator[int]:
    """Yields the port."""
    (registry := CollectorRegistry()).register(Figures(intake, heartbeat))

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            if (path := self.path.partition("?")[0]) == "/metrics":
                self._answer(200, CONTENT_TYPE_LATEST, generate_latest(registry))
            elif path == "/health":
                troubles = {"hung": sorted(heartbeat.hung), "blocked": sorted(heartbeat.blocked)}
                self._answer(503 if any(troubles.values()) else 200, "application/json", json.dumps(troubles).encode())
            else:
                self.send_error(404)

        def _answer(self, status: int, kind: str, content: bytes) -> None:
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.end_headers()
            with suppress(ConnectionError):
                self.wfile.write(content)

        def log_message(self, *_: Any) -> None:
            pass

    try:
        server = ThreadingHTTPServer((host, port), Handler)
    except (OSError, OverflowError) as error:
        raise MedttaError(f"can't serve the status on {host}:{port}: {error}") from None
    with server:
        threading.Thread(target=server.serve_forever, args=[0.1], daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


def tell_systemd(message: str) -> None:
    """As sd_notify(3), where systemd has asked for it."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.sendto(message.encode(), socket.MSG_DONTWAIT, f"\0{address[1:]}" if address[0] == "@" else address)
