"""`medtta.demo`: the main job on the synthetic sample."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory

from medtta.evaluation.evaluate import Evaluation, evaluate
from medtta.pipeline.adapt import adapt
from medtta.pipeline.progress import Progress
from medtta.store.results import Run
from medtta.synthetic.sample import write_sample


def demo(out: str | Path = "demo_run", *, progress: Progress = lambda *_: None) -> tuple[Run, Evaluation]:
    """Draw the sample, adapt to it and evaluate. It needs no files, so it works from any install."""
    with TemporaryDirectory() as temporary:
        sample = Path(temporary)
        write_sample(sample)
        for path in sample.rglob("*"):
            os.utime(path, (0, 0))  # So that a second demo finds its files unchanged.
        return adapt(sample / "dicom", out, progress=progress), evaluate(out, labels=sample / "labels")
