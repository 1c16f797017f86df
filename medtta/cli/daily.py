"""The commands of daily work: reviewing, and the service."""

import logging
import signal
import threading
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import medtta
from medtta.cli import display
from medtta.cli.options import (
    Classes,
    Config,
    Device,
    Method,
    Model,
    Reviewer,
    RunFolder,
    Tags,
    Trust,
)
from medtta.cli.start_up import stop_collecting_what_is_loaded


def review(
    run: RunFolder,
    port: Annotated[int, Option(help="The port on this machine. By default, any free one.")] = 0,
    no_browser: Annotated[bool, Option("--no-browser", help="Only print the address.")] = False,
    reviewer: Reviewer = None,
) -> None:
    """Accept, reject and correct masks, in a browser on this machine."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    medtta.serve_review(run, port=port, browser=not no_browser, reviewer=reviewer, on_ready=display.show_review_address)


def decide(
    run: RunFolder,
    file: Annotated[str, Argument(help="As in results.csv; or its path, or its SOP Instance UID.")],
    decision: Annotated[str, Argument(help="accept, reject, undo or comment.")],
    mask: Annotated[
        Path | None, Option(help="With accept: a corrected mask, of the lungs or of several classes.")
    ] = None,
    classes: Annotated[str, Option(help="Accept or reject only these, with commas between.")] = "",
    comment: Annotated[str, Option(help="A comment to record with the decision.")] = "",
    reviewer: Reviewer = None,
) -> None:
    """Record a person's decision on one radiograph."""
    result = medtta.decide(run, file, decision, mask=mask, classes=classes, comment=comment, reviewer=reviewer)
    display.line(
        f"{result.file}: {result.review or 'undecided'}." + f" Its mask is {run / result.mask}" * bool(result.mask)
    )


def withdrawn(
    run: RunFolder,
    clear: Annotated[str, Option(help="The UIDs that have been dealt with, with commas between; or all.")] = "",
) -> None:
    """List the results that were sent to the PACS and are no longer approved."""
    if listed := medtta.withdrawn(run, clear=clear):
        rows = [(it.seg_uid, it.to, it.why, "sent" if it.rejection_note else None) for it in listed]
        display.table(["UID", "Sent to", "Why", "Rejection note"], rows)
    display.line(f"Withdrawn results to take out of the PACS: {len(listed)}.")


def serve(
    out: Annotated[Path, Option(help="The run folder. A restart continues in it.")],
    state: Annotated[Path, Option(help="The folder that keeps each scanner's state.")],
    port: Annotated[int, Option(help="The port to listen on.")] = 11112,
    host: Annotated[
        str, Option(help="The address to listen on. Any other than 127.0.0.1 needs --allow.")
    ] = "127.0.0.1",
    ae_title: Annotated[str, Option(help="This service's AE title.")] = "MEDTTA",
    allow: Annotated[str, Option(help="The AE titles that may send, with commas between.")] = "",
    send_to: Annotated[
        str | None, Option(help="AE@HOST:PORT or a DICOMweb URL, which gets each approved result.")
    ] = None,
    watch: Annotated[Path | None, Option(help="Also take files from this folder, once they are complete.")] = None,
    keep_days: Annotated[float, Option(help="How long received files are kept.")] = 30,
    tls_cert: Annotated[Path | None, Option(help="Listen over TLS, with this PEM certificate.")] = None,
    tls_key: Annotated[Path | None, Option(help="The private key of that certificate.")] = None,
    tls_ca: Annotated[Path | None, Option(help="Trust only peers whose certificates this one signed.")] = None,
    send_tls: Annotated[bool, Option("--send-tls", help="Send over TLS.")] = False,
    rejection_notes: Annotated[
        bool, Option("--rejection-notes", help="Ask the PACS to hide what is withdrawn (IHE IOCM).")
    ] = False,
    status_port: Annotated[int | None, Option(help="Serve /health and /metrics on this port.")] = None,
    status_host: Annotated[str, Option(help="The address for /health and /metrics.")] = "127.0.0.1",
    model: Model = "default",
    trust_model: Trust = False,
    method: Method = None,
    config: Config = None,
    format: Annotated[
        str | None, Option(help="Any of png (the default), nifti, overlay and crop. A SEG is always written.")
    ] = None,
    min_confidence: Annotated[float | None, Option(help="The lowest confidence to accept.")] = None,
    classes: Classes = None,
    scanner_tags: Tags = None,
    device: Device = None,
) -> None:
    """Receive radiographs from a PACS, segment them, and send the results back."""
    options: dict[str, Any] = dict(locals())
    stop, log, handler = threading.Event(), logging.getLogger("medtta.serve"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    for ending in (signal.SIGINT, signal.SIGTERM):
        signal.signal(ending, lambda *_: stop.set())
    log.info("Loading the model")
    medtta.serve(**options, stop=stop, on_ready=lambda _: stop_collecting_what_is_loaded())
