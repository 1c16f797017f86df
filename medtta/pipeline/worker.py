"""What one process needs to turn files into results: the model, decoders, and the steps for one radiograph."""

import errno
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from medtta.anatomy.reference import Reference
from medtta.devices import choose_device
from medtta.engine.case import Case
from medtta.engine.engine import Engine, Segmentation, precision_is_safe
from medtta.errors import MedttaError, NotRadiograph, Unreadable, one_line
from medtta.imaging.turns import Turn
from medtta.io.decoders import Decoders
from medtta.io.inventory import Entry
from medtta.io.radiograph import Radiograph
from medtta.models.loading import Model
from medtta.pipeline.outputs import Outputs
from medtta.pipeline.scan import left_out, result_for
from medtta.report.preview import preview
from medtta.settings import Settings
from medtta.store.journal import Record
from medtta.store.own_files import write_own
from medtta.transforms.load import decoded_spacing

GPU_BATCH = 16
# Windows reports a path that is too long as missing, and a name that it forbids as invalid.
_ONE_FILES_FAULT = (errno.ENAMETOOLONG, errno.EEXIST, errno.ENOTDIR, errno.EISDIR, errno.ENOENT, errno.EINVAL)


@dataclass(frozen=True)
class Job:
    """A run, as a worker needs to know it."""

    root: Path
    run: Path
    settings: Settings
    threshold: float
    device: str | None


@dataclass(frozen=True)
class Opened:
    """A file that is ready for the engine."""

    entry: Entry
    shape: tuple[int, int]
    """Of the file's own pixel grid."""
    checksum: str
    case: Case


Decode = Callable[[Sequence[Entry]], Iterable[Radiograph | MedttaError]]
Read = Opened | Record  # A file with nothing to segment has its record at once.


class Worker:
    """Shared by a process's threads. Each has an engine of its own."""

    def __init__(self, job: Job, model: Model, reference: Reference, decode: Decode) -> None:
        self.job, self.model, self.decode = job, model, decode
        self.device = choose_device(job.device)
        self.on_result: Callable[[], object] = lambda: None
        self.stop = threading.Event()
        self._local = threading.local()
        self.batch_size = job.settings.batch_size or (GPU_BATCH if self.device.type == "cuda" else 1)
        network, example = model.network.to(self.device), model.example.to(self.device)
        wanted = self.device.type == "cuda" if job.settings.mixed_precision is None else job.settings.mixed_precision
        self.mixed = wanted and precision_is_safe(network, model.classes, example)
        self.reference = reference.on(self.device, mixed=job.settings.mixed_precision is not False)

    @property
    def engine(self) -> Engine:
        """This thread's. A task loads its scanner's state into it first."""
        if not hasattr(self._local, "engine"):
            self._local.engine = Engine(
                self.model.network, self.model.classes, self.job.settings, self.reference, mixed=self.mixed
            )
        return self._local.engine

    def read(self, entries: Sequence[Entry]) -> Iterator[Read]:
        for entry, decoded in zip(entries, self.decode(entries), strict=True):
            if self.stop.is_set():
                raise InterruptedError
            yield _problem(entry, decoded) if isinstance(decoded, MedttaError) else self._open(entry, decoded)

    def finish(self, items: Iterable[Read]) -> Iterator[Record]:
        """Segment with the state frozen, and write each file's outputs."""
        batch: list[Opened] = []
        for item in items:
            if isinstance(item, Record):
                yield item
            elif len(batch := [*batch, item]) == self.batch_size:
                yield from self._finish_batch(batch)
                batch = []
        yield from self._finish_batch(batch)

    def _open(self, entry: Entry, radiograph: Radiograph) -> Read:
        try:
            case = Case.of_radiograph(
                radiograph.pixels,
                self.model.preprocessing,
                self.reference,
                decoded_spacing(entry, radiograph),
                may_correct=not entry.other_view,
            )
        except Exception as error:  # Whatever the model's own transforms raise.
            return _problem(entry, Unreadable(f"the model's preprocessing failed: {one_line(error)}"))
        if entry.other_view and case.findings.view.refusal(header_disagrees=True):
            reason = f"{entry.other_view} by its header, and no frontal chest by its pixels"
            return _problem(entry, NotRadiograph(reason))
        return Opened(entry, radiograph.shape, radiograph.checksum, case)

    def _finish_batch(self, batch: list[Opened]) -> Iterator[Record]:
        for item, made in zip(batch, self.engine.segment([it.case for it in batch], self.job.threshold), strict=True):
            yield _problem(item.entry, made) if isinstance(made, MedttaError) else self._write(item, made)

    def _write(self, item: Opened, segmentation: Segmentation) -> Record:
        entry, case, verdict = item.entry, item.case, segmentation.verdict
        turn = case.correction.turn if case.correction.turn != Turn() else None
        on_file = case.correction.turn.undo(segmentation.lung_logit)
        outputs = Outputs(entry, self.job.root / entry.file, on_file, item.shape, self.job.settings, turn)
        try:
            columns = outputs.encode(verdict.accepted)
        except Exception as error:  # A SEG needs more of the header than a mask does. The message could quote it.
            return _problem(entry, Unreadable(f"its mask can't be put in the chosen format ({type(error).__name__})"))
        before = None if verdict.accepted else segmentation.lung_logit_before
        picture = preview(case.picture[0].numpy(), segmentation.lung_logit, before)
        columns["preview"] = outputs.add("previews", "preview", picture)
        try:
            # The mask goes last.
            written = {name: write_own(self.job.run, name, it) for name, it in reversed(outputs.files.items())}
        except OSError as error:
            if error.errno not in _ONE_FILES_FAULT or not (self.job.run / "run.json").exists():
                raise
            cause = "its path is too long" if error.errno == errno.ENOENT else error.strerror
            return _problem(entry, Unreadable(f"its mask can't be written: {cause}"))
        result = result_for(
            entry,
            "accepted" if verdict.accepted else "abstained",
            reason=verdict.reason,
            confidence=verdict.confidence,
            expected_dice_before=segmentation.expected_dice_before,
            expected_dice_after=verdict.expected_dice,
            mean_entropy=verdict.mean_entropy,
            reliable_ratio=verdict.reliable_ratio,
            note=case.correction.note,
            **columns,
        )
        outputs_in_order = {name: written[name] for name in outputs.files}
        return Record(
            result, entry.version, outputs_in_order, item.checksum, doubts=verdict.doubts, grid=entry.grid, turn=turn
        )


def decoding(job: Job, model: Model, decoders: Decoders) -> Decode:
    inverted = {scanner.casefold(): polarity == "MONOCHROME1" for scanner, polarity in job.settings.polarity.items()}
    return lambda entries: decoders.read(
        (job.root / entry.file, model.preprocessing.min_side, inverted.get(entry.scanner.casefold()))
        for entry in entries
    )


def _problem(entry: Entry, problem: MedttaError) -> Record:
    return Record(left_out(entry, problem), entry.version)
