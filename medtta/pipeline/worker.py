"""What one process needs to turn files into results: the model, decoders, and the steps for one radiograph."""

import errno
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from medtta.abstention.evidence import gather_evidence
from medtta.abstention.second_opinion import second_opinion
from medtta.abstention.verdict import judge
from medtta.abstention.view import check_view
from medtta.adaptation.base import Adapter
from medtta.adaptation.methods import make_adapter
from medtta.devices import choose_device, mixed_precision, precision_is_safe
from medtta.errors import MedttaError, NotRadiograph, Unreadable, one_line
from medtta.io.atomic import write_atomically
from medtta.io.decoders import Decoders
from medtta.io.inventory import Entry
from medtta.io.radiograph import Radiograph
from medtta.networks.geometry import put_back
from medtta.networks.loading import Model
from medtta.pipeline.journal import Record
from medtta.pipeline.outputs import Outputs
from medtta.pipeline.scan import left_out, result_for
from medtta.report.preview import preview
from medtta.settings import Settings

GPU_BATCH = 16
_ONE_FILES_FAULT = (errno.ENAMETOOLONG, errno.EEXIST, errno.ENOTDIR, errno.EISDIR)


@dataclass(frozen=True)
class Job:
    """A run, as a worker needs to know it."""

    root: Path
    run: Path
    settings: Settings
    threshold: float
    device: str | None


@dataclass(frozen=True)
class Case:
    """A decoded radiograph, ready for the network."""

    entry: Entry
    radiograph: Radiograph
    image: Tensor
    placement: np.ndarray
    objection: str
    """Why it is no upright frontal chest. Such a picture teaches nothing."""


Decode = Callable[[Sequence[Entry]], Iterable[Radiograph | MedttaError]]
Read = Case | Record  # A file with nothing to segment has its record at once.


class Worker:
    """Shared by a process's threads. Each has adapters of its own."""

    def __init__(self, job: Job, model: Model, decode: Decode) -> None:
        self.job, self.model, self.decode = job, model, decode
        self.device = choose_device(job.device)
        self.on_result: Callable[[], object] = lambda: None
        self.stop = threading.Event()
        self._local = threading.local()
        self._source = Adapter(model.network.to(self.device), head=model.head)
        self.batch_size = job.settings.batch_size or (GPU_BATCH if self.device.type == "cuda" else 1)
        wanted = self.device.type == "cuda" if job.settings.mixed_precision is None else job.settings.mixed_precision
        self.mixed = wanted and precision_is_safe(self._source.predict, model.head, model.example.to(self.device))
        second_opinion(model.example[0], self.device)  # Loads it once, before the threads start.

    @property
    def adapter(self) -> Adapter:
        """This thread's. A task loads its scanner's state into it first."""
        if not hasattr(self._local, "adapter"):
            self._local.adapter = make_adapter(self.model.network, self.model.head, self.job.settings)
        return self._local.adapter

    def read(self, entries: Sequence[Entry]) -> Iterator[Read]:
        for entry, decoded in zip(entries, self.decode(entries), strict=True):
            if self.stop.is_set():
                raise InterruptedError
            try:
                yield _problem(entry, decoded) if isinstance(decoded, MedttaError) else self._prepare(entry, decoded)
            except Exception as error:  # Whatever the model's own transforms raise.
                yield _problem(entry, Unreadable(f"the model's preprocessing failed: {one_line(error)}"))

    def finish(self, items: Iterable[Read]) -> Iterator[Record]:
        """Segment with the adapter frozen, and write each case's outputs."""
        batch: list[Case] = []
        for item in items:
            if isinstance(item, Record):
                yield item
            elif len(batch := [*batch, item]) == self.batch_size:
                yield from self._finish_batch(batch)
                batch = []
        yield from self._finish_batch(batch)

    def _prepare(self, entry: Entry, radiograph: Radiograph) -> Read:
        objection = check_view(torch.from_numpy(radiograph.pixels)[None]).objection(bool(entry.other_view))
        if objection and entry.other_view:
            return _problem(
                entry, NotRadiograph(f"{entry.other_view} by its header, and no frontal chest by its pixels")
            )
        image, placement = self.model.preprocessing(radiograph.pixels)
        return Case(entry, radiograph, image.nan_to_num().to(self.device), placement, objection)

    def _finish_batch(self, batch: list[Case]) -> Iterator[Record]:
        for _, alike in groupby(batch, lambda case: case.image.shape):
            cases = list(alike)
            try:
                with mixed_precision(self.device, self.mixed):
                    logits = self.adapter.predict(torch.stack([case.image for case in cases]))
            except (RuntimeError, ValueError) as error:
                yield from (_problem(case.entry, Unreadable(f"the model failed: {one_line(error)}")) for case in cases)
                continue
            for case, logit in zip(cases, self.model.head.lung_logit(logits).cpu(), strict=True):
                yield self._write(case, logit)

    def _write(self, case: Case, logit: Tensor) -> Record:
        entry, pixels = case.entry, case.radiograph.pixels
        if logit.isnan().any():
            return _problem(entry, Unreadable("the model's output is not a number"))
        logit = put_back(logit[None], case.placement, pixels.shape)[0]
        image = torch.from_numpy(pixels)[None]
        with mixed_precision(self.device, self.job.settings.mixed_precision is not False):  # It is no mask.
            opinion = second_opinion(image, self.device)
        verdict = judge(gather_evidence(logit, image, opinion), case.objection, self.job.threshold)
        outputs = Outputs(entry, self.job.root / entry.file, logit, case.radiograph.shape, self.job.settings)
        try:
            columns = outputs.encode(verdict.accepted)
        except Exception as error:  # A SEG needs more of the header than a mask does. The message could quote it.
            return _problem(entry, Unreadable(f"its mask can't be put in the chosen format ({type(error).__name__})"))
        before = None if verdict.accepted else self._unadapted(case)
        columns["preview"] = outputs.add("previews", "preview", preview(pixels, logit, before))
        try:
            for name, content in reversed(outputs.files.items()):  # The mask goes last.
                write_atomically(self.job.run / name, content)
        except OSError as error:
            if error.errno not in _ONE_FILES_FAULT:
                raise
            return _problem(entry, Unreadable(f"its mask can't be written: {error.strerror}"))
        measured = {name: getattr(verdict, name) for name in ("reason", "confidence", "mean_entropy", "reliable_ratio")}
        result = result_for(entry, "accepted" if verdict.accepted else "abstained", **measured, **columns)
        return Record(result, entry.version, tuple(outputs.files))

    def _unadapted(self, case: Case) -> Tensor:
        logit = self.model.head.lung_logit(self._source.predict(case.image[None])).cpu()
        return put_back(logit, case.placement, case.radiograph.pixels.shape)[0]


def decoding(job: Job, model: Model, decoders: Decoders) -> Decode:
    inverted = {scanner.casefold(): polarity == "MONOCHROME1" for scanner, polarity in job.settings.polarity.items()}
    return lambda entries: decoders.read(
        (job.root / entry.file, model.preprocessing.min_side, inverted.get(entry.scanner.casefold()))
        for entry in entries
    )


def _problem(entry: Entry, problem: MedttaError) -> Record:
    return Record(left_out(entry, problem), entry.version)
