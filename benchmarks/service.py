"""`medtta serve`: the benchmark sent one film at a time with its sites interleaved, then more films to watch memory."""

import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import psutil
import pydicom
from common import SITES, UNSEEN, Bench, row, site_of
from pynetdicom import AE

import medtta

FILMS = 3000
IDLE_SECONDS = 30
AHEAD = 4
"""How many films may wait at once, so that both cores have work."""


class Service:
    def __init__(self, process: psutil.Popen, out: Path) -> None:
        self.process, self.log, self.count = process, out / "log", 0
        while not (found := re.search(r"Listening as \S+ on \S+:(\d+)", self.log.read_text())):
            time.sleep(0.1)
        self.port = int(found[1])

    def send(self, dataset: pydicom.Dataset, ahead: int = 0) -> None:
        sender = AE()
        sender.add_requested_context(dataset.SOPClassUID, dataset.file_meta.TransferSyntaxUID)
        association = sender.associate("127.0.0.1", self.port)
        assert association.send_c_store(dataset).Status == 0
        association.release()
        self.count += 1
        self.wait(ahead)

    def wait(self, ahead: int = 0) -> None:
        while self.log.read_text().count(" INFO Film ") < self.count - ahead:
            time.sleep(0.02)

    def memory(self) -> float:
        return sum(it.memory_info().rss for it in (self.process, *self.process.children())) / 1e9


@contextmanager
def serving(out: Path, *options: object) -> Iterator[Service]:
    command = [
        sys.executable,
        "-P",
        "-m",
        "medtta",
        "serve",
        "--out",
        out / "run",
        "--state",
        out / "state",
        "--port",
        0,
        *options,
    ]
    with (
        (out / "log").open("w") as log,
        psutil.Popen(list(map(str, command)), stderr=log, stdout=subprocess.DEVNULL) as process,
    ):
        try:
            yield Service(process, out)
        finally:
            process.terminate()


def another(dataset: pydicom.Dataset, rng: np.random.Generator) -> pydicom.Dataset:
    pixels = dataset.pixel_array ^ rng.integers(0, 4, dataset.pixel_array.shape, np.uint16)
    dataset.PixelData, dataset.SOPInstanceUID = pixels.tobytes(), pydicom.uid.generate_uid()
    return dataset


if __name__ == "__main__":
    bench, rng = Bench.from_command_line(__doc__), np.random.default_rng(0)
    export, out = bench.export("export", SITES), bench.fresh("service")
    paths = list(rng.permutation(sorted((export / "dicom").iterdir())))
    with serving(out, "--model", bench.model("stock_batch")) as service:
        for path in paths:
            service.send(dataset := pydicom.dcmread(path), AHEAD)
            for folder in (it for it in ("labels", "ignore") if (export / it / f"{path.stem}.png").exists()):
                (out / folder).mkdir(exist_ok=True)
                os.link(export / folder / f"{path.stem}.png", out / folder / f"{dataset.SOPInstanceUID}.png")
        service.wait()
        evaluation, order = (
            medtta.evaluate(out / "run", labels=out / "labels", ignore=out / "ignore"),
            medtta.open_run(out / "run"),
        )
        dice, by_file = (
            {site_of(it.scanner): it.dice for it in evaluation.scanners},
            {it.file: it.dice for it in evaluation.files},
        )
        row("Dice", *SITES, "mean", "coverage")
        row(
            "all films",
            *(dice[site] for site in SITES),
            float(np.mean([dice[site] for site in UNSEEN])),
            evaluation.overall.coverage,
        )
        for count in (1, 5):
            first = ([by_file[it.file] for it in order.results if site in it.scanner][:count] for site in SITES)
            row(f"first {count}", *map(np.mean, first))

        row("share of a core while idle", service.process.cpu_percent(IDLE_SECONDS) / 100)

        row("films", "memory in GB", "seconds a film")
        row(service.count, service.memory())
        started, since = time.perf_counter(), service.count
        for path in islice(cycle(paths), 0 if bench.only else FILMS - len(paths)):
            service.send(another(pydicom.dcmread(path), rng), AHEAD)
            if service.count % 500 == 0:
                row(service.count, service.memory(), (time.perf_counter() - started) / (service.count - since))
                started, since = time.perf_counter(), service.count
