"""Whole commands beside the stock MONAI pipeline, in one run. Use an idle machine. Needs psutil and pylibjpeg."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import cycle
from pathlib import Path
from timeit import timeit
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np
import psutil
import pydicom
import torch
from common import FIRST_THREE, TOOLS, Bench, row
from service import serving

import medtta

MEDTTA = [Path(sys.executable).with_name("medtta")]
MONAI_LOOP = """
import sys, pathlib, medtta
from monai import data, transforms as T
model = medtta.load_model(sys.argv[2])
side = model.example.shape[-1]
load = medtta.LoadRadiograph(min_side=3 * side // 2)
steps = T.Compose([load, T.Resize((side, side), mode="area"), T.ScaleIntensity()])
inferer, abstain = medtta.AdaptiveInferer("tent"), medtta.Abstain()
for batch in data.DataLoader(data.Dataset(sorted(pathlib.Path(sys.argv[1]).iterdir()), steps), num_workers=1):
    abstain(data.decollate_batch(inferer(batch, model.network))[0], batch[0])
"""


def measure(*command: object) -> tuple[float, float]:
    """Seconds, and the peak of resident memory summed over all processes, in GB."""
    started, peak = time.perf_counter(), 0
    process = psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while True:
        with suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(it.memory_info().rss for it in (process, *process.children(recursive=True))))
        with suppress(psutil.TimeoutExpired):
            if process.wait(0.2):
                raise RuntimeError(f"failed: {command}")
            return time.perf_counter() - started, peak / 1e9


def report(label: str, *command: object, baseline: float | None = None) -> float:
    seconds, memory = measure(*command)
    row(label, f"{seconds:.1f} s", f"{memory:.2f} GB", f"{baseline / seconds:.2f}" if baseline else "")
    return seconds


def against_stock(bench: Bench, out: Path) -> None:
    folder = bench.export("full", FIRST_THREE, "--full-size") / "dicom"
    pipeline = [sys.executable, TOOLS / "stock_pipeline.py", folder, "--model", bench.model("stock_batch")]
    stock = report("stock pipeline", *pipeline, "--out", out / "stock")
    precisions = {"default": "{}"}
    if torch.cpu.get_capabilities().get("avx512_bf16"):  # Without it, the default is float32 already.
        precisions["float32"] = "mixed_precision: false"
    for precision, settings in precisions.items():
        (config := out / f"{precision}.yaml").write_text(settings)
        model, state = ["--model", bench.model("stock_batch")], ["--state", out / f"state-{precision}"]
        runs = {"tent": [*model, "--method", "tent"], "new": model + state, "known": model + state, "shipped": []}
        for name, options in runs.items():
            command = [*MEDTTA, "adapt", folder, "--config", config, "--out", out / f"{name}-{precision}", *options]
            report(f"{name}, {precision}", *command, baseline=stock)


def other_commands(bench: Bench, out: Path) -> None:
    export, model = bench.export("full-90", FIRST_THREE, "--full-size", "--limit", "30"), bench.model("stock_batch")
    folder, labels = export / "dicom", ["--labels", export / "labels", "--ignore", export / "ignore"]
    report("--help", *MEDTTA, "--help")
    report("one radiograph", *MEDTTA, "adapt", min(folder.iterdir()), "--out", out / "one")
    report("90 radiographs", *MEDTTA, "adapt", folder, "--out", out / "png")
    report("again: tables and page only", *MEDTTA, "adapt", folder, "--out", out / "png")
    report("as SEG", *MEDTTA, "adapt", folder, "--out", out / "seg", "--format", "seg")
    report("evaluate", *MEDTTA, "evaluate", out / "png", *labels)
    report("decide, with a SEG", *MEDTTA, "decide", out / "seg", min(folder.iterdir()), "accept")
    report("MONAI loop with tent and Abstain", sys.executable, "-c", MONAI_LOOP, folder, model)

    files = sorted(folder.iterdir())[::6]
    each("segment, warm", medtta.segment, files)
    with serving(out) as service:
        each("serve, warm: from sending to the result", lambda path: service.send(pydicom.dcmread(path)), files)
    with reviewing(out / "png") as fetch:
        each("review: a study's outlines and preview", lambda path: fetch(f"study?file={path.name}"), files)
        each("review: its full picture", lambda path: fetch(f"picture?file={path.name}"), files)


def each(label: str, call: Callable[[Any], object], items: Sequence[Any]) -> None:
    """The median and the longest, without the first."""
    seconds = [timeit(partial(call, item), number=1) for item in items][1:]
    row(label, f"{np.median(seconds):.2f} s", f"at most {max(seconds):.2f} s", "")


@contextmanager
def reviewing(run: Path, command: Sequence[Any] = MEDTTA) -> Iterator[Callable[..., bytes]]:
    with subprocess.Popen([*command, "review", run, "--no-browser"], stdout=subprocess.PIPE, text=True) as process:
        address, opener = process.stdout.readline().strip(), build_opener(ProxyHandler({}))
        headers = {"Origin": address.rsplit("/", 2)[0]}
        try:
            yield lambda path, body=None: opener.open(Request(address + path, body, headers)).read()
        finally:
            process.kill()


def growth(bench: Bench, out: Path) -> None:
    """Full-size files, each linked many times, with the outputs that take most memory."""
    files = sorted((bench.export("full-90", FIRST_THREE, "--full-size", "--limit", "30") / "dicom").iterdir())
    for count in (90, 900):
        command = [*MEDTTA, "adapt", linked(files, count, out / f"in-{count}"), "--model", bench.model("stock_batch")]
        report(f"adapt, {count} files", *command, "--format", "png,seg", "--out", out / f"run-{count}")


def linked(files: Sequence[Path], count: int, folder: Path) -> Path:
    """Each link is segmented anew."""
    folder.mkdir(parents=True)
    for number, path in zip(range(count), cycle(files), strict=False):
        (folder / f"{number}-{path.name}").hardlink_to(path)
    return folder


def under_load(bench: Bench, out: Path) -> None:
    """Idle, and then beside a process that keeps one core busy. `stock_models.py` trains the large model."""
    export = bench.export("twelve", ["hannover"], "--limit", "12")
    folder, labels, model = export / "dicom", ["--labels", export / "labels"], bench.model("stock_batch")
    medtta.adapt(folder, out / "run", model=model, method="none")
    commands = {
        "adapt": ["adapt", folder, "--model", model],
        "tent, large": ["adapt", folder, "--model", bench.work / "models/stock_30m", "--method", "tent"],
        "check": ["check", model, folder],
        "evaluate": ["evaluate", out / "run", *labels],
        "export": ["export", out / "run", "--scanner", "hannover", "--steps", 20],
        "train --from": ["train", "--from", model, "--images", folder, *labels, "--steps", 10],
    }
    for number, (label, command) in enumerate(commands.items()):
        name = f"{number}.yaml" if label == "check" else str(number)
        idle = report(f"{label}, idle", *MEDTTA, *command, "--out", out / f"idle-{name}")
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
            try:
                report(f"{label}, under load", *MEDTTA, *command, "--out", out / f"busy-{name}", baseline=idle)
            finally:
                busy.kill()


if __name__ == "__main__":
    bench = Bench.from_command_line(__doc__)
    all_parts = against_stock, other_commands, growth, under_load
    parts = {part.__name__: part for part in all_parts}
    row("command", "time", "peak memory", "times as fast as stock, or as when idle")
    for name in bench.parts(parts):
        parts[name](bench, bench.fresh("speed"))
