"""What one process needs to turn files into results: the model, decoders, and the steps for one radiograph."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from medtta.abstention.trust import Rule
from medtta.anatomy.reference import Reference
from medtta.devices import threads_per_operation
from medtta.engine.case import Case
from medtta.engine.masks import Masks
from medtta.engine.runner import Runner, Segmentation, Snapshot
from medtta.errors import FileProblem, Unreadable
from medtta.io.decoders import Decoders
from medtta.io.inventory import Entry
from medtta.io.radiograph import Radiograph
from medtta.models.loading import Model
from medtta.pipeline.job import Job
from medtta.pipeline.outputs import encoded
from medtta.pipeline.segmenter import Segmenter, class_results
from medtta.progress import Tally
from medtta.reasons import because
from medtta.store.layout import DICOM
from medtta.store.objects import add_object
from medtta.store.records import Record, left_out, result_for
from medtta.store.scanner_states import tensors_of

GPU_BATCH = 16


@dataclass(frozen=True)
class Opened:
    """A file that is ready for the runner."""

    entry: Entry
    shape: tuple[int, int]
    """Of the file's own pixel grid."""
    checksum: str
    identity: str
    case: Case


Decode = Callable[[Sequence[Entry]], Iterable[Radiograph | FileProblem]]
Read = Opened | Record  # A file with nothing to segment has its record at once.


class Worker(Segmenter):
    def __init__(self, job: Job, model: Model, reference: Reference, decode: Decode) -> None:
        super().__init__(model, reference, job.settings, job.device)
        self.job, self.decode = job, decode
        self.stop = threading.Event()
        self.batch_size = job.settings.batch_size or (GPU_BATCH if self.device.type == "cuda" else 1)

    def load(self, tensors: str) -> Runner:
        """This thread's runner, in the state that an object holds."""
        self.runner.load(Snapshot.from_stored(tensors_of(self.job.run, tensors)))
        return self.runner

    def read(self, entries: Sequence[Entry]) -> Iterator[Read]:
        for entry, decoded in zip(entries, self.decode(entries), strict=True):
            if self.stop.is_set():
                raise InterruptedError
            yield problem_record(entry, decoded) if isinstance(decoded, FileProblem) else self._open(entry, decoded)

    def fit(self, scanner: str, sample: Sequence[Case]) -> None:
        """It may take minutes, so it says how far it is, and can be stopped at any step."""
        steps = Tally(f"Adapting to {scanner}: step")

        def on_step(count: int, total: int) -> None:
            if self.stop.is_set():
                raise InterruptedError
            steps.advance(count, total)

        self.runner.adapter.on_step = on_step
        with threads_per_operation(self.model.threads):
            self.runner.fit(sample)

    def finish(self, items: Iterable[Read]) -> Iterator[Record]:
        """Segment with the state frozen, and store each file's outputs."""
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
            return Opened(
                entry, radiograph.shape, radiograph.checksum, radiograph.identity, self.case(entry, radiograph)
            )
        except FileProblem as problem:
            return problem_record(entry, problem)

    def _finish_batch(self, batch: list[Opened]) -> Iterator[Record]:
        for item, made in zip(batch, self.runner.segment([it.case for it in batch], self.job.threshold), strict=True):
            yield problem_record(item.entry, made) if isinstance(made, FileProblem) else self._write(item, made)

    def _write(self, item: Opened, made: Segmentation) -> Record:
        entry, case, job, after = item.entry, item.case, self.job, made.after
        masks = Masks(after.layers, self.model.structures, item.shape, case.correction.turn)
        try:
            contents = encoded(entry, job.root / entry.file, case, made, masks, job.settings)
        except MemoryError:
            return problem_record(entry, Unreadable(because("out_of_memory")))
        except Exception as error:  # A SEG needs more of the header than a mask does. The message could quote it.
            return problem_record(entry, Unreadable(because("unfit_for_format", why=type(error).__name__)))
        outputs = {
            name: add_object(job.run, it, durable=job.is_durable, private=name.endswith(DICOM))
            for name, it in contents.items()
        }
        result = result_for(
            entry,
            "accepted" if after.verdict.accepted else "abstained",
            expected_dice_before=round(made.before.assessed.expected_dice, 6),
            expected_dice_after=round(after.assessed.expected_dice, 6),
            classes=class_results(made) if masks.structures else {},
            mean_entropy=round(after.mean_entropy, 6),
            reliable_ratio=round(after.reliable_ratio, 6),
            note=made.note(case),
        )
        about = entry.version, job.time or time.time(), item.checksum, item.identity
        return Record(
            result,
            *about,
            outputs,
            after.trusts,
            entry.grid,
            masks.turn,
            Rule(job.threshold, self.runner.needed),
            entry.acquired,
            masks.measured(),
            after.assessed.examination.completeness.has_both_walls,
            job.settings.episode in ("never", "run") and self.runner.was_fitted_on(case),
        )


def decoding(job: Job, model: Model, decoders: Decoders) -> Decode:
    shrink = model.preprocessing.shrink
    return lambda entries: decoders.read(
        (job.root / it.file, shrink, job.settings.is_inverted(it.scanner)) for it in entries
    )


def problem_record(entry: Entry, problem: FileProblem) -> Record:
    return Record(left_out(entry, problem), entry.version, time.time())
