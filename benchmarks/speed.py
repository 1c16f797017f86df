"""Whole commands beside the stock MONAI pipeline, in one run. Use an idle machine. Needs psutil and pylibjpeg."""

import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from common import FIRST_THREE, Bench, row

from medtta.imaging.phantoms import chest
from medtta.synthetic.dicom import save, synthetic_dicom

MEDTTA = [Path(sys.executable).with_name("medtta")]
MONAI_LOOP = """
import sys, pathlib, medtta
from monai import data, transforms as T
model = medtta.load_model(sys.argv[2])
steps = T.Compose([medtta.LoadRadiograph(min_side=384), T.Resize((256, 256), mode="area"), T.ScaleIntensity()])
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


def report(label: str, *command: object, stock: float | None = None) -> float:
    seconds, memory = measure(*command)
    row(label, f"{seconds:.1f} s", f"{memory:.2f} GB", f"{stock / seconds:.2f}" if stock else "")
    return seconds


def against_stock(bench: Bench, out: Path) -> None:
    folder = bench.export("full", FIRST_THREE, "--full-size") / "dicom"
    stock = report(
        "stock pipeline", sys.executable, bench.data / "tools/stock_pipeline.py", folder, "--out", out / "stock"
    )
    adapt = [*MEDTTA, "adapt", folder, "--model", bench.model("stock_batch"), "--out"]
    report("tent", *adapt, out / "tent", "--method", "tent", stock=stock)
    report("auto, new scanners", *adapt, out / "new", "--state", out / "state", stock=stock)
    report("auto, known scanners", *adapt, out / "known", "--state", out / "state", stock=stock)
    report("auto, shipped model", *MEDTTA, "adapt", folder, "--out", out / "shipped", stock=stock)


def other_commands(bench: Bench, out: Path) -> None:
    export, model = bench.export("full", FIRST_THREE, "--full-size"), bench.model("stock_batch")
    folder, labels = export / "dicom", ["--labels", export / "labels", "--ignore", export / "ignore"]
    report("--help", *MEDTTA, "--help")
    report("demo", *MEDTTA, "demo", "--out", out / "demo")
    report("one radiograph", *MEDTTA, "adapt", min(folder.iterdir()), "--out", out / "one")
    adapt = [*MEDTTA, "adapt", folder, "--method", "none", "--out"]
    report("none", *adapt, out / "none")
    report("none again: tables and report only", *adapt, out / "none")
    report("none, as SEG", *adapt, out / "seg", "--format", "seg")
    report("evaluate", *MEDTTA, "evaluate", out / "none", *labels)
    report(
        "compare none and adabn", *MEDTTA, "compare", folder, *labels, "--methods", "adabn", "--out", out / "compare"
    )
    report("MONAI loop with tent and Abstain", sys.executable, "-c", MONAI_LOOP, folder, model)


def growth(bench: Bench, out: Path) -> None:
    rng, pictures = np.random.default_rng(0), [chest(seed, (512, 448))[0] for seed in range(30)]
    for count, scanners in ((300, 3), (3000, 3), (600, 200)):
        folder = out / f"phantoms-{count}"
        for index in range(count):
            picture = pictures[index % 30] + rng.normal(0, 0.01, (512, 448))
            save(synthetic_dicom(picture, str(index), ManufacturerModelName=str(index % scanners)), folder / str(index))
        report(f"scan, {count} files", *MEDTTA, "scan", folder)
        report(f"adapt, {count} files of {scanners} scanners", *MEDTTA, "adapt", folder, "--out", out / f"run-{count}")


if __name__ == "__main__":
    bench = Bench.from_command_line(__doc__)
    parts = {part.__name__: part for part in (against_stock, other_commands, growth)}
    row("command", "time", "peak memory", "times as fast as stock")
    for name in bench.parts(parts):
        shutil.rmtree(bench.work / "speed", ignore_errors=True)
        parts[name](bench, bench.work / "speed")
