"""`medtta.serve`: the runner, for as long as radiographs keep coming."""

import logging
import ssl
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from medtta.anatomy.reference import load_reference
from medtta.checking.quick_check import quick_check
from medtta.devices import threads_per_operation
from medtta.errors import MedttaError
from medtta.io.decoders import Decoders
from medtta.io.inventory import quiet_pydicom
from medtta.io.scanners import tags_to_read
from medtta.io.text import now
from medtta.models.loading import ModelSource, load_model
from medtta.models.preprocessing import Step
from medtta.pipeline.job import Job
from medtta.pipeline.model_info import ModelInfo
from medtta.pipeline.run import open_folders, start
from medtta.pipeline.scan import Config, check_apart
from medtta.pipeline.worker import Worker, decoding
from medtta.service.heartbeat import Heartbeat
from medtta.service.intake import Intake
from medtta.service.network import Listening, tls_context
from medtta.service.processor import Processor
from medtta.service.publisher import Publisher
from medtta.service.restart import changes_since_last_start, take_over_earlier_runs
from medtta.service.scanner_names import ScannerNames
from medtta.settings import Settings
from medtta.store.calibration import strictest_threshold
from medtta.store.layout import RECEIVED
from medtta.store.opening import collect_garbage
from medtta.store.results import Run
from medtta.store.scanner_states import reload_changed_states
from medtta.store.state_folder import StateFolder

KEEP_DAYS = 30.0

log = logging.getLogger("medtta.serve")


def serve(
    out: str | Path,
    *,
    state: str | Path,
    port: int = 11112,
    host: str = "127.0.0.1",
    ae_title: str = "MEDTTA",
    allow: str | Sequence[str] = (),
    send_to: str | None = None,
    watch: str | Path | None = None,
    keep_days: float = KEEP_DAYS,
    tls_cert: Path | None = None,
    tls_key: Path | None = None,
    tls_ca: Path | None = None,
    send_tls: bool = False,
    rejection_notes: bool = False,
    status_port: int | None = None,
    status_host: str = "127.0.0.1",
    model: ModelSource = None,
    preprocessing: Step | None = None,
    trust_model: bool = False,
    method: str | None = None,
    config: Config = None,
    format: str | Sequence[str] | None = None,
    min_confidence: float | None = None,
    classes: str | Sequence[str] | None = None,
    scanner_tags: str | Sequence[str] | None = None,
    device: str | None = None,
    stop: threading.Event | None = None,
    on_ready: Callable[[int], object] = lambda _: None,
) -> Run:
    """Segment whatever is sent by DICOM, or put into `watch`, until `stop` is set. docs/pacs.md has the options.

    It logs to the logger `medtta.serve`. `on_ready` gets the port once it listens.
    """
    if not all(map(find_spec, ("pynetdicom", "watchfiles", "dicomweb_client", "prometheus_client"))):
        raise MedttaError("medtta serve needs the extra medtta[pacs]")
    from medtta.service.destinations import destination_of
    from medtta.service.receiver import receiving
    from medtta.service.sender import Sender
    from medtta.service.status import serving_status, tell_systemd
    from medtta.service.watcher import Watcher

    if (tls_key and not tls_cert) or (tls_ca and not (tls_cert or send_tls or str(send_to).startswith("https:"))):
        raise MedttaError("--tls-key needs --tls-cert, and --tls-ca needs that, --send-tls or an https URL")
    if rejection_notes and not send_to:
        raise MedttaError("--rejection-notes needs --send-to")
    certificates = tls_cert, tls_key, tls_ca
    allowed = [title.strip() for title in (allow.split(",") if isinstance(allow, str) else allow) if title.strip()]
    listening = Listening(
        host, port, ae_title, allowed, tls_context(ssl.Purpose.CLIENT_AUTH, *certificates) if tls_cert else None
    )
    chosen = {"method": method, "format": format, "min_confidence": min_confidence, "scanner_tags": scanner_tags}
    settings = _checked(Settings.load(config, **chosen, classes=classes), keep_days)
    connect = partial(destination_of, send_to or "", ae_title, certificates, send_tls, settings.service.send_seconds)
    destination, heartbeat = str(connect()) if send_to else "", Heartbeat(settings.service.stall_seconds)
    out, saved, watched = Path(out).resolve(), StateFolder(Path(state)), Path(watch).resolve() if watch else None
    if watched and not watched.is_dir():
        raise MedttaError(f"the folder to watch, {watch}, does not exist")
    check_apart([out, saved.path, *filter(None, [watched])], "--out, --state and --watch")
    loaded = load_model(model, preprocessing=preprocessing, trust_model=trust_model, settings=settings.model)
    reference, stop = load_reference(settings.reference, trust_model), stop or threading.Event()
    quick_check(loaded, settings.model, reference)

    with ExitStack() as held, quiet_pydicom(), threads_per_operation(1):
        index = open_folders(held, out, model_info := ModelInfo.of(loaded, reference), settings, saved)
        if index.fact("input") and not index.fact("served"):
            raise MedttaError(f"{out} holds a run of `medtta adapt`; choose a new --out")
        with index.lock:
            more = {"served": True, "finished": index.fact("scanners") is not None}
            notes = model_info.notes + start(index, out / RECEIVED, model_info, settings, saved, **more)
            changes = changes_since_last_start(index, threshold := strictest_threshold(settings, saved), destination)
            reload_changed_states(index, saved)
            collect_garbage(index)
        intake, decoders = Intake(index), held.enter_context(closing(Decoders(settings.worker_count)))
        intakes = [intake, *take_over_earlier_runs(held, intake, saved)]
        changes += [
            f"The earlier run {it.index.run} still holds films or unsent results, which this service will finish too."
            for it in intakes[1:]
        ]
        for change in changes:
            log.warning("%s", change)
        job = Job(intake.folder, out, settings, threshold, device, is_durable=True)
        names = ScannerNames(index, saved, watched or intake.folder, bool(settings.scanner_tags))
        processor = Processor(
            Worker(job, loaded, reference, decoding(job, loaded, decoders)), intake, names, heartbeat, bool(send_to)
        )
        publisher = Publisher(job, intakes, saved, heartbeat, keep_days, notes + changes)
        publisher.publish()

        loops: list[Callable[[threading.Event], None]] = [processor.run_until, publisher.run_until]
        loops += [Sender(it, connect(), heartbeat, rejection_notes).run_until for it in intakes if send_to]
        loops += [Watcher(watched, intake, heartbeat).run] if watched else []
        if status_port is not None:
            log.info(
                "The status is on %s:%d",
                status_host,
                held.enter_context(serving_status(status_host, status_port, intake, heartbeat)),
            )
        with ThreadPoolExecutor(len(loops)) as threads:
            try:
                with receiving(listening, intake, heartbeat, settings.service.idle_seconds) as port:
                    running = [threads.submit(loop, stop) for loop in loops]
                    log.info("Listening as %s on %s:%d", ae_title, host, port)
                    on_ready(port)
                    tell_systemd("READY=1")
                    _wait(running, stop, lambda: None if heartbeat.hung else tell_systemd("WATCHDOG=1"))
            finally:
                stop.set()
                tell_systemd("STOPPING=1")
        for future in running:
            future.result()
        run = publisher.publish(ended=now())
        log.info("Stopped, with %d films waiting for the next start", len(intake.inbox.films("waiting")))
        return run


def _checked(settings: Settings, keep_days: float) -> Settings:
    if settings.episode != "never" or settings.scanner_table:
        raise MedttaError("the settings episode and scanner_table are for folder runs, and the service takes neither")
    if not keep_days >= 0:
        raise MedttaError(f"--keep-days must be 0 or more, not {keep_days}")
    tags_to_read(settings.scanner_tags)
    return Settings.load(settings, format=(*settings.format, "seg"))


def _wait(running: Sequence[Future], stop: threading.Event, meanwhile: Callable[[], object]) -> None:
    """Until a signal, or until a loop has failed. A signal's handler sets `stop`, so this must not hold its lock."""
    while not (stop.is_set() or any(future.done() for future in running)):
        meanwhile()
        time.sleep(0.2)
