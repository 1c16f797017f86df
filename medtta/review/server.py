"""`medtta review`: the run's page, served on loopback, with a viewer that can decide and correct."""

import json
import secrets
import socket
import threading
import webbrowser
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import uvicorn
from pydantic import BaseModel, ValidationError
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Mount, Route

from medtta.errors import MedttaError, one_line
from medtta.io.decoders import Decoders
from medtta.io.inventory import quiet_pydicom
from medtta.io.text import printable
from medtta.report.page import render_page
from medtta.report.publish import write_tables
from medtta.review.decisions import Outdated, revision, take_decision
from medtta.review.spans import Spans, from_spans
from medtta.review.studies import describe_study, full_picture, inside
from medtta.store.corrections import LOST, Correction, as_it_stands
from medtta.store.folders import is_writable
from medtta.store.index import Index
from medtta.store.layout import PREVIEW
from medtta.store.opening import open_index
from medtta.store.records import Record
from medtta.store.views import sync_views, touched_files

HOST = "127.0.0.1"
LARGEST_REQUEST = 32 * 2**20
ROWS_A_SECOND = 5000
"""The tables are written again after a pause that grows with the run, so that they hold no reviewer up."""
HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
OUT_OF_DATE = """<!doctype html><title>medtta</title>
<p>This link is out of date. Open the address that <code>medtta review</code> printed; earlier links then work again.
<script>
const now = localStorage.getItem("address");
if (now && now !== location.pathname) location.replace(now + location.hash);
</script>"""
"""The secret is new at each start. A browser that has been given it finds it again by itself."""


class Posted(BaseModel):
    file: str
    decision: str
    seen: str
    comment: str = ""
    masks: dict[str, Spans] = {}
    """Upright, of the classes that were changed."""
    rejected: list[str] | None = None
    """Where that was changed."""
    is_spot_check: bool = False


def serve_review(
    run: str | Path,
    *,
    port: int = 0,
    browser: bool = True,
    reviewer: str | None = None,
    on_ready: Callable[[str], object] = print,
) -> None:
    """Serve the review page until interrupted. `on_ready` gets its address, which holds a secret. Port 0 is any."""
    with ExitStack() as held, quiet_pydicom():
        index = held.enter_context(open_index(Path(run), to_change=is_writable(Path(run))))
        try:
            listening = held.enter_context(_listen(index, port))
        except (OSError, OverflowError) as error:
            raise MedttaError(f"can't listen on port {port} ({one_line(error)}); choose another --port") from None
        site = Site(index, reviewer, held.enter_context(closing(Decoders(2))), listening.getsockname()[1])
        site.publish(with_edits=True)
        on_ready(site.address)
        if browser:
            door = (
                Path(held.enter_context(TemporaryDirectory())) / "medtta.html"
            )  # Anyone can read a process's arguments.
            door.write_text(f'<meta http-equiv="refresh" content="0; url={site.address}">')
            threading.Thread(target=webbrowser.open, args=[door.as_uri()], daemon=True).start()
        config = uvicorn.Config(
            site.app, log_config=None, access_log=False, lifespan="off", timeout_graceful_shutdown=3
        )
        try:
            with suppress(KeyboardInterrupt):
                uvicorn.Server(config).run([listening])
        finally:
            site.timer.cancel()
            site.publish()


def _listen(index: Index, port: int) -> socket.socket:
    """On the port of last time, if it is free: a browser keeps unsaved work by port, and old links hold it."""
    with suppress(OSError):
        if not port and (earlier := index.fact("_review_port")):
            return socket.create_server((HOST, earlier))
    listening = socket.create_server((HOST, port))
    if is_writable(index.run):
        index.note(_review_port=listening.getsockname()[1])
    return listening


class Site:
    def __init__(self, index: Index, reviewer: str | None, decoders: Decoders, port: int) -> None:
        self.index, self.reviewer, self.decoders, self.secret = index, reviewer, decoders, secrets.token_urlsafe(24)
        self.hosts, self.address = (f"{HOST}:{port}", f"localhost:{port}"), f"http://{HOST}:{port}/{self.secret}/"
        self.timer = threading.Timer(0, self.publish)
        self.pause = sum(index.counts().values()) / ROWS_A_SECOND + 0.2
        routes = [
            Route("/", self.page),
            Route("/study", self.study),
            Route("/picture", self.picture),
            Route("/previews/{name:path}", self.preview),
            Route("/decide", self.decide, methods=["POST"]),
        ]
        guard = Middleware(BaseHTTPMiddleware, dispatch=self.guard)
        self.app = Starlette(routes=[Mount(f"/{self.secret}", routes=routes)], middleware=[guard])

    def publish(self, with_edits: bool = False) -> None:
        """Finish whatever a crash left undone, and write the tables. A rerun under way does both."""
        if is_writable(self.index.run):
            with self.index.lock:
                if self.index.fact("finished"):
                    sync_views(self.index, touched_files(self.index) if with_edits else ())
                    write_tables(self.index)

    async def guard(self, request: Request, answer: Callable[[Request], Awaitable[Response]]) -> Response:
        """Another site's page can reach loopback, also by a name of its own that resolves to it."""
        host, origin = request.headers.get("host"), request.headers.get("origin")
        is_ours = host in self.hosts and (origin == f"http://{host}" or (origin is None and request.method == "GET"))
        given = request.scope["path"].removeprefix("/").partition("/")[0]
        if not (is_ours and secrets.compare_digest(given.encode(errors="replace"), self.secret.encode())):
            return HTMLResponse(OUT_OF_DATE, 403, HEADERS)
        try:
            response = await answer(request)
        except (MedttaError, OSError, ValidationError) as error:
            response = _json({"error": one_line(error)}, 409 if isinstance(error, Outdated) else 400)
        response.headers.update(HEADERS)
        return response

    def page(self, _: Request) -> Response:
        self.index.check_finished()
        return HTMLResponse(render_page(self.index, served=True).encode(errors="backslashreplace"))

    def study(self, request: Request) -> Response:
        return _json(describe_study(self.index, self._known(request.query_params.get("file", ""))))

    def picture(self, request: Request) -> Response:
        record = self._known(request.query_params.get("file", ""))
        return Response(full_picture(self.index, record, self.decoders), media_type="image/png")

    def preview(self, request: Request) -> Response:
        path = inside(self.index.run / "previews", request.path_params["name"])
        if not (
            path.name.endswith(PREVIEW) and path.is_file() and path.resolve().is_relative_to(self.index.run.resolve())
        ):
            return Response(status_code=404)
        return Response(path.read_bytes(), media_type="image/jpeg")

    async def decide(self, request: Request) -> Response:
        if not 0 < int(request.headers.get("content-length", 0)) <= LARGEST_REQUEST:
            raise MedttaError("that correction is too large to save")
        return await run_in_threadpool(self._decide, Posted.model_validate_json(await request.body()))

    def _decide(self, posted: Posted) -> Response:
        def correct(record: Record) -> Correction:
            if (present := as_it_stands(self.index, record)) is None:
                raise MedttaError(LOST)
            rejected = present.rejected if posted.rejected is None else posted.rejected
            if not present.classes.keys() >= {*posted.masks, *rejected}:
                raise MedttaError("the run has no such class; reload the page")
            shape = record.turn.apply(next(iter(present.classes.values()))).shape
            changed = {
                name: np.ascontiguousarray(record.turn.undo(from_spans(it, shape))) for name, it in posted.masks.items()
            }
            return Correction(present.classes | changed, rejected)

        record, is_edited = self._known(posted.file), posted.masks or posted.rejected is not None
        how = posted.comment, correct if is_edited else None, posted.seen, posted.is_spot_check
        result = take_decision(self.index, record.file, posted.decision, self.reviewer, *how)
        self.timer.cancel()
        self.timer = threading.Timer(self.pause, self.publish)
        self.timer.start()
        return _json({"review": result.review, "note": result.note, "revision": revision(self.index, record)})

    def _known(self, name: str) -> Record:
        """The page knows each file by its printable name."""
        if record := self.index.record(name):
            return record
        spelt_out = (file for file in self.index.column("SELECT file FROM rows") if printable(file) == name)
        if (record := self.index.record(next(spelt_out, name))) is None:
            raise MedttaError("the run has no such file; reload the page")
        return record


def _json(content: object, status: int = 200) -> Response:
    return Response(json.dumps(content), status, media_type="application/json")
