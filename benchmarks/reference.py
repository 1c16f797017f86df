"""The reference network: its classes, what it refuses, cut-off lungs, and its speed."""

from collections import Counter
from functools import partial
from timeit import repeat, timeit

import numpy as np
from common import SITES, Bench, row
from torch.nn import functional as F

import medtta
from medtta.adaptation.base import SAMPLE
from medtta.devices import mixed_precision
from medtta.imaging.dice import dice
from medtta.io.labels.reading import read_mask
from medtta.io.radiograph import read_radiograph

CROPPED_FILMS = 10


def anatomy(bench: Bench) -> None:
    model, site, scores = medtta.load_model("anatomy"), bench.data / "sites/wingspan_test", []
    for path in sorted(site.glob("images/*")):
        pixels = read_radiograph(path).pixels
        logits = model.network(model.preprocessing(pixels)[0][None])
        classes = F.interpolate(logits, pixels.shape, mode="bilinear")[0].argmax(0).numpy()
        labels = (read_mask(site / folder / path.name) for folder in ("right_lung", "left_lung", "heart"))
        scores.append([dice(classes == number, label) for number, label in enumerate(labels, 1)])
    row("right lung, left lung, heart: mean", *np.mean(scores, 0), "lowest", *np.min(scores, 0))


def not_frontal(bench: Bench) -> None:
    run = medtta.adapt(bench.data / "not_frontal", bench.work / "runs/not_frontal")
    counts = Counter((it.file.rstrip("0123456789.jpg"), it.status, it.confidence == 0) for it in run.results)
    for (kind, status, is_refused), count in sorted(counts.items()):
        row(kind, "refused by the view check" if is_refused else status, count)
    row("accepted", *(result.file for result in run.results if result.status == "accepted"))


def whole_chests(bench: Bench) -> None:
    results = bench.run("shipped", "auto")[0].results
    refused, cut_off = (
        sum(it.has_mask and not it.is_chest for it in results),
        sum(it.reason_code == "cut_off" for it in results),
    )
    row(
        "of",
        len(results),
        "refused",
        refused,
        "put right",
        sum("put right" in it.note for it in results),
        "cut off",
        cut_off,
    )
    row("heart noted on the wrong side", sum("wrong side" in it.note for it in results))


def cut_off(bench: Bench) -> None:
    """Ten films of each site, cropped by their labels."""
    flagged = Counter[str]()
    for site in SITES:
        for _, (pixels, lungs, _) in zip(range(CROPPED_FILMS), bench.films(site), strict=False):
            (top, bottom), (left, right) = (np.flatnonzero(lungs.any(axis))[[0, -1]] for axis in (1, 0))
            crops = {
                "lower third": pixels[: bottom - (bottom - top) // 3],
                "upper quarter": pixels[top + (bottom - top) // 4 :],
                "outer half of a lung": pixels[:, left + (right - left) // 5 :],
                "a tip at the edge": pixels[:bottom],
            }
            for name, crop in crops.items():
                found = medtta.segment(crop)
                flagged[name, "flagged"] += not found.accepted
                flagged[name, "named"] += "cuts off" in found.reason
            flagged["mirrored", "noted"] += "wrong side" in medtta.segment(np.fliplr(pixels)).note
    for (name, how), count in flagged.items():
        row(name, how, count, f"of {CROPPED_FILMS * len(SITES)}")


def speed(bench: Bench) -> None:
    """On one core: a pass of the reference, and fitting a scanner once the reference has seen its sample."""
    shipped, stock = medtta.load_model(), medtta.load_model(bench.model("stock_batch"))
    sample = bench.tensors("covid", stock)[0][:SAMPLE]
    for precision, mixed in (("bfloat16", True), ("float32", False)):
        with mixed_precision(sample.device, mixed):
            seconds = repeat(lambda: shipped.network(shipped.example), number=1, repeat=40)
        row("ms a picture", precision, 1000 * float(np.median(seconds)))
        auto = medtta.AutoAdapter(stock.network, classes=stock.classes, mixed=mixed)
        row("seconds to fit", precision, timeit(partial(auto.fit, sample, [*map(auto.examine, sample)]), number=1))


if __name__ == "__main__":
    bench = Bench.from_command_line(__doc__)
    parts = {part.__name__: part for part in (anatomy, not_frontal, whole_chests, cut_off, speed)}
    for name in bench.parts(parts):
        parts[name](bench)
