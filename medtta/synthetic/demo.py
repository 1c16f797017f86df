"""`medtta.demo`: the main job on the synthetic sample."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory

from medtta.evaluation.evaluate import Evaluation, evaluate
from medtta.io.atomic import write_atomically
from medtta.pipeline.adapt import adapt
from medtta.progress import Progress
from medtta.store.results import Run
from medtta.synthetic.sample import write_sample


def demo(out: str | Path = "demo_run", *, progress: Progress = lambda *_: None) -> tuple[Run, Evaluation]:
    """Draw the sample in a folder beside `out`, where `medtta review` finds it, then adapt to it and evaluate."""
    sample = Path(out).resolve().with_name(f"{Path(out).resolve().name}_input")
    with TemporaryDirectory() as temporary:
        write_sample(drawn := Path(temporary))
        for path in (it for it in drawn.rglob("*") if it.is_file()):
            if not (kept := sample / path.relative_to(drawn)).exists():
                write_atomically(kept, path.read_bytes())
                os.utime(kept, (0, 0))  # So that a run of an earlier demo finds its files unchanged.
    return adapt(sample / "dicom", out, progress=progress), evaluate(out, labels=sample / "labels")
