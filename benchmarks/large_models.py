"""The main commands with a large model, on full-size films of one scanner.

Parts are MODEL:FILMS. Use an idle machine.
`stock_models.py` trains the models. The part with 1,000 films needs the state that the one with 60 leaves.
"""

import shutil
import sys
from functools import partial
from pathlib import Path

import pydicom
from common import Bench, row
from service import serving
from speed import MEDTTA, MONAI_LOOP, each, linked, report

import medtta

FILMS = 60
PARTS = [f"{model}:{count}" for model in ("stock_512", "stock_30m") for count in (1, FILMS, 1000)]


def time_commands(bench: Bench, name: str, count: int) -> None:
    """Past 60, films are links to the same pictures. A stream learns nothing from those, and so is not timed there."""
    export, out = bench.export("full-60", ["hannover"], "--full-size", "--limit", str(FILMS)), bench.fresh("large")
    folder, truths = (linked(sorted((export / it).iterdir()), count, out / it) for it in ("dicom", "labels"))
    model, state = bench.work / "models" / name, bench.work / f"{name}-state-{min(count, FILMS)}"
    adapt, labels = ["adapt", folder, "--model", model], ["--labels", truths]
    run = out / ("known" if count > FILMS else "none")

    def timed(label: str, *command: object, writes: str = "") -> None:
        report(f"{name}, {count}, {label}", *MEDTTA, *command, *["--out", out / writes] * bool(writes))

    timed("scan", "scan", folder)
    timed("check", "check", model, folder, writes="checked.yaml")
    timed("none", *adapt, "--method", "none", writes="none")
    if count <= FILMS:
        shutil.rmtree(state, ignore_errors=True)
        for method in ("tent", "input"):
            timed(method, *adapt, "--method", method, writes=method)
        timed("auto, new", *adapt, "--state", state, writes="new")
    timed("auto, known", *adapt, "--state", shutil.copytree(state, out / "state"), writes="known")
    timed("flagged", "flagged", run)
    timed("sample", "sample", run, "--count", 20, writes="sample")
    timed("evaluate", "evaluate", run, *labels)
    if count > 1:
        timed("export", "export", run, "--scanner", "hannover", "--steps", 10, writes="exported")
        timed("calibrate", "calibrate", out / "known", *labels, "--state", out / "state", "--rate", 0.9)
    if count <= FILMS:
        timed("compare", "compare", folder, "--model", model, *labels, "--methods", "adabn", writes="compared")
        report(f"{name}, {count}, MONAI loop with tent and Abstain", sys.executable, "-c", MONAI_LOOP, folder, model)
    if count == FILMS:
        timed("train --from", "train", "--from", model, "--images", folder, *labels, "--steps", 5, writes="tuned")
        time_single_films(model, state, sorted(folder.iterdir())[:6], out / "served")


def time_single_films(model: Path, state: Path, files: list[Path], out: Path) -> None:
    each(f"{model.name}, segment", partial(medtta.segment, model=model, state=state), files)
    out.mkdir()
    with serving(out, "--model", model) as service:
        each(f"{model.name}, serve, a new scanner", lambda path: service.send(pydicom.dcmread(path)), files)


if __name__ == "__main__":
    bench = Bench.from_command_line(__doc__)
    row("model, films, command", "time", "peak memory", "")
    for name, count in (part.split(":") for part in bench.parts(PARTS)):
        time_commands(bench, name, int(count))
