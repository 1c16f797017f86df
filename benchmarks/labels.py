"""The cardiothoracic ratio against the labels' own, and the time of the commands that work with labels."""

from collections.abc import Iterator

import numpy as np
from common import Bench, row
from PIL import Image
from speed import MEDTTA, measure

import medtta
from medtta.imaging.phantoms import chest
from medtta.io.labels.reading import read_mask
from medtta.synthetic.dicom import save, synthetic_dicom


def ratio(bench: Bench) -> None:
    def errors(site: str, run: medtta.Run) -> Iterator[float]:
        for result in (it for it in run.results if it.cardiothoracic_ratio):
            heart, lungs = (
                np.flatnonzero(read_mask(bench.data / "sites" / site / it / result.file).any(0))
                for it in ("heart", "masks")
            )
            yield abs(result.cardiothoracic_ratio - (np.ptp(heart) + 1) / (np.ptp(lungs) + 1))

    for site in ("wingspan_test", "jsrt"):
        run = medtta.adapt(bench.data / "sites" / site / "images", bench.fresh("ratio"), model="anatomy")
        found = [*errors(site, run)]
        row(site, f"{len(found)} of {len(run.results)}", np.mean(found), np.median(found), max(found))


def commands(bench: Bench) -> None:
    for count in (100, 10_000):
        out = bench.fresh("labelled")
        (labels := out / "labels").mkdir()
        for seed in range(count):
            picture, lungs = chest(seed, (160, 128))
            tags = {"ManufacturerModelName": "ABCD"[seed % 4], "PatientAge": f"{seed % 90:03}Y"}
            save(synthetic_dicom(picture, str(seed), **tags), out / f"in/{seed}.dcm")
            Image.fromarray(lungs).save(labels / f"{seed}.png")
        run, scored = out / "run", ["--labels", labels]
        for name, *command in (
            ("adapt", out / "in", "--out", run),
            ("evaluate", run, *scored, "--by", "age", "--require", "dice=0.9"),
            ("evaluate", "--masks", run / "masks", "--images", out / "in", *scored, "--out", out / "scores"),
            ("calibrate", run, *scored, "--state", out / "state"),
            ("sample", run, "--count", 100, "--out", out / "sample"),
            *[("compare", out / "in", *scored, "--methods", "auto", "--out", out / "compared")] * (count < 1000),
        ):
            row(count, name, *measure(*MEDTTA, name, *command))


if __name__ == "__main__":
    bench, parts = Bench.from_command_line(__doc__), {it.__name__: it for it in (ratio, commands)}
    for name in bench.parts(parts):
        parts[name](bench)
