"""What one process needs to turn files into results: the model, decoders, and the steps for one radiograph."""

import errno
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from medtta.anatomy.reference import Reference
from medtta.engine.case import Case
from medtta.engine.engine import Segmentation
from medtta.engine.masks import Masks
from medtta.errors import MedttaError, Unreadable
from medtta.imaging.turns import Turn
from medtta.io.decoders import Decoders
from medtta.io.inventory import Entry
from medtta.io.radiograph import Radiograph
from medtta.models.loading import Model
from medtta.pipeline.outputs import Outputs
from medtta.pipeline.scan import left_out, result_for
from medtta.pipeline.segmenter import Segmenter, class_results
from medtta.settings import Settings
from medtta.store.journal import Record
from medtta.store.own_files import set_aside_counterpart, write_own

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
    time: float = 0.0
    """When a folder run was started. Its radiographs count as one batch."""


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


class Worker(Segmenter):
    def __init__(self, job: Job, model: Model, reference: Reference, decode: Decode) -> None:
        super().__init__(model, reference, job.settings, job.device)
        self.job, self.decode = job, decode
        self.on_result: Callable[[], object] = lambda: None
        self.stop = threading.Event()
        self.batch_size = job.settings.batch_size or (GPU_BATCH if self.device.type == "cuda" else 1)

    def read(self, entries: Sequence[Entry]) -> Iterator[Read]:
        for entry, decoded in zip(entries, self.decode(entries), strict=True):
            if self.stop.is_set():
                raise InterruptedError
            yield problem_record(entry, decoded) if isinstance(decoded, MedttaError) else self._open(entry, decoded)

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
            return Opened(entry, radiograph.shape, radiograph.checksum, self.case(entry, radiograph))
        except MedttaError as problem:
            return problem_record(entry, problem)

    def _finish_batch(self, batch: list[Opened]) -> Iterator[Record]:
        for item, made in zip(batch, self.engine.segment([it.case for it in batch], self.job.threshold), strict=True):
            yield problem_record(item.entry, made) if isinstance(made, MedttaError) else self._write(item, made)

    def _write(self, item: Opened, segmentation: Segmentation) -> Record:
        entry, case, verdict = item.entry, item.case, segmentation.verdict
        masks = Masks(segmentation, self.model.structures, item.shape, case.correction.turn)
        try:
            outputs = Outputs(entry, self.job.root / entry.file, case, masks, self.job.settings)
        except Exception as error:  # A SEG needs more of the header than a mask does. The message could quote it.
            return problem_record(
                entry, Unreadable(f"its mask can't be put in the chosen format ({type(error).__name__})")
            )
        try:
            for name in outputs.files:
                set_aside_counterpart(self.job.run, name)
            # The mask goes last.
            written = {name: write_own(self.job.run, name, it) for name, it in reversed(outputs.files.items())}
        except OSError as error:
            if error.errno not in _ONE_FILES_FAULT or not (self.job.run / "run.json").exists():
                raise
            cause = "its path is too long" if error.errno == errno.ENOENT else error.strerror
            return problem_record(entry, Unreadable(f"its mask can't be written: {cause}"))
        result = result_for(
            entry,
            "accepted" if verdict.accepted else "abstained",
            reason=verdict.reason,
            confidence=verdict.confidence,
            expected_dice_before=round(segmentation.before.expected_dice, 6),
            expected_dice_after=round(verdict.assessed.expected_dice, 6),
            classes=class_results(segmentation) if masks.structures else {},
            mean_entropy=verdict.mean_entropy,
            reliable_ratio=verdict.reliable_ratio,
            note=segmentation.note(case),
            **outputs.columns,
        )
        outputs_in_order = {name: written[name] for name in outputs.files}
        doubts = {name: it.doubts for name, it in verdict.classes.items()}
        about: dict[str, Any] = {
            "doubts": "; ".join(dict.fromkeys(doubts.values())),
            "class_doubts": doubts if masks.structures else {},
            "grid": entry.grid,
            "turn": masks.turn if masks.turn != Turn() else None,
        }
        return Record(
            result, entry.version, outputs_in_order, item.checksum, time=self.job.time or time.time(), **about
        )


def decoding(job: Job, model: Model, decoders: Decoders) -> Decode:
    min_side = model.preprocessing.min_side
    return lambda entries: decoders.read(
        (job.root / it.file, min_side, job.settings.is_inverted(it.scanner)) for it in entries
    )


def problem_record(entry: Entry, problem: MedttaError) -> Record:
    return Record(left_out(entry, problem), entry.version, time=time.time())
