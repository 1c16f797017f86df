"""`medtta review`: the run's page, served on loopback, with a viewer that can decide and correct."""

import json
import secrets
import socket
import threading
import webbrowser
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from pathlib import Path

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
from medtta.imaging.turns import Turn
from medtta.io.decoders import Decoders
from medtta.io.inventory import quiet_pydicom
from medtta.io.text import printable
from medtta.report.page import render_page
from medtta.review.brush import Stroke, painted
from medtta.review.desk import Desk, Outdated
from medtta.review.studies import describe_study, full_picture, inside
from medtta.store.journal import Record
from medtta.store.layout import SUFFIXES

HOST = "127.0.0.1"
LARGEST_REQUEST = 4 * 2**20
ROWS_A_SECOND = 1000
"""The tables are written again after a pause that grows with the run, so that they hold no reviewer up."""
HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class Posted(BaseModel):
    file: str
    decision: str
    seen: str
    comment: str = ""
    strokes: list[Stroke] = []


def serve_review(
    run: str | Path,
    *,
    port: int = 0,
    browser: bool = True,
    reviewer: str | None = None,
    on_ready: Callable[[str], object] = print,
) -> None:
    """Serve the review page until interrupted. `on_ready` gets its address, which holds a secret. Port 0 is any."""
    desk = Desk(Path(run), reviewer)
    desk.publish()
    try:
        listening = socket.create_server((HOST, port))
    except (OSError, OverflowError) as error:
        raise MedttaError(f"can't listen on port {port} ({one_line(error)}); choose another --port") from None
    with listening, quiet_pydicom(), closing(Decoders(2)) as decoders:
        site = Site(desk, decoders, listening.getsockname()[1])
        on_ready(site.address)
        if browser:
            threading.Thread(target=webbrowser.open, args=[site.address], daemon=True).start()
        config = uvicorn.Config(
            site.app, log_config=None, access_log=False, lifespan="off", timeout_graceful_shutdown=3
        )
        try:
            with suppress(KeyboardInterrupt):
                uvicorn.Server(config).run([listening])
        finally:
            site.timer.cancel()
            desk.publish()


class Site:
    def __init__(self, desk: Desk, decoders: Decoders, port: int) -> None:
        self.desk, self.decoders, self.secret = desk, decoders, secrets.token_urlsafe(24)
        self.hosts, self.address = (f"{HOST}:{port}", f"localhost:{port}"), f"http://{HOST}:{port}/{self.secret}/"
        self.timer = threading.Timer(0, desk.publish)
        routes = [
            Route("/", self.page),
            Route("/study", self.study),
            Route("/picture", self.picture),
            Route("/previews/{name:path}", self.preview),
            Route("/decide", self.decide, methods=["POST"]),
        ]
        guard = Middleware(BaseHTTPMiddleware, dispatch=self.guard)
        self.app = Starlette(routes=[Mount(f"/{self.secret}", routes=routes)], middleware=[guard])

    async def guard(self, request: Request, answer: Callable[[Request], Awaitable[Response]]) -> Response:
        """Another site's page can reach loopback, also by a name of its own that resolves to it."""
        host, origin = request.headers.get("host"), request.headers.get("origin")
        is_ours = host in self.hosts and (origin == f"http://{host}" or (origin is None and request.method == "GET"))
        given = request.scope["path"].removeprefix("/").partition("/")[0]
        if not (is_ours and secrets.compare_digest(given.encode(errors="replace"), self.secret.encode())):
            return Response("Use the address that `medtta review` printed.", 403, HEADERS, "text/plain")
        try:
            response = await answer(request)
        except (MedttaError, OSError, ValidationError) as error:
            response = _json({"error": one_line(error)}, 409 if isinstance(error, Outdated) else 400)
        response.headers.update(HEADERS)
        return response

    def page(self, _: Request) -> Response:
        return HTMLResponse(render_page(self.desk.reload(), served=True).encode(errors="backslashreplace"))

    def study(self, request: Request) -> Response:
        return _json(describe_study(self.desk, self._known(request.query_params.get("file", ""))))

    def picture(self, request: Request) -> Response:
        file = self._known(request.query_params.get("file", ""))
        return Response(full_picture(self.desk, file, self.decoders), media_type="image/png")

    def preview(self, request: Request) -> Response:
        path = inside(self.desk.path / "previews", request.path_params["name"])
        if not (
            path.name.endswith(SUFFIXES["preview"])
            and path.is_file()
            and path.resolve().is_relative_to(self.desk.path.resolve())
        ):
            return Response(status_code=404)
        return Response(path.read_bytes(), media_type="image/jpeg")

    async def decide(self, request: Request) -> Response:
        if not 0 < int(request.headers.get("content-length", 0)) <= LARGEST_REQUEST:
            raise MedttaError("that is too many strokes for one correction; save, and then go on")
        return await run_in_threadpool(self._decide, Posted.model_validate_json(await request.body()))

    def _decide(self, posted: Posted) -> Response:
        def correct(record: Record) -> np.ndarray:
            if (mask := self.desk.present_mask(record)) is None:
                raise MedttaError("its mask was edited or taken out; give the one to accept to `medtta decide --mask`")
            return painted(mask, posted.strokes, record.turn or Turn())

        file = self._known(posted.file)
        result = self.desk.decide(
            file, posted.decision, posted.comment, correct if posted.strokes else None, posted.seen
        )
        self.timer.cancel()
        self.timer = threading.Timer(len(self.desk.results) / ROWS_A_SECOND + 0.2, self.desk.publish)
        self.timer.start()
        revision = self.desk.approvals().reviews.revision(file, self.desk.records.get(file))
        return _json({"review": result.review, "note": result.note, "revision": revision})

    def _known(self, name: str) -> str:
        """The page knows each file by its printable name."""
        found = (file for file in self.desk.results if printable(file) == name)
        if (file := name if name in self.desk.results else next(found, None)) is None:
            raise MedttaError("the run has no such file; reload the page")
        return file


def _json(content: object, status: int = 200) -> Response:
    return Response(json.dumps(content), status, media_type="application/json")
