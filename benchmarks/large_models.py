"""Every command with a large model, on full-size films of one scanner. Use an idle machine.

A part is MODEL:FILMS, or MODEL:FILMS:STEP,STEP for only some of the steps in `steps`. One that reads a run or a state
needs `new` before it. `stock_models.py` trains the models.
"""

import json
import shutil
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pydicom
from common import SITES, Bench, row
from service import AHEAD, serving
from speed import MEDTTA, MONAI_LOOP, each, linked, report, reviewing
from stock_models import RECIPES, config_of

import medtta

COUNTS = 1, 60, 1000
PARTS = [f"{model}:{count}" for model in ("stock_512", "stock_30m") for count in COUNTS]
LEFT_OUT = {1: {"export", "calibrate", "train-from", "recipe", "review", "segment"}, 1000: {"train-from"}}
"""The steps for which that many films are too few or too many."""


def exported(bench: Bench, count: int) -> Path:
    """No site has 1,000 films, so there several sites stand for one scanner."""
    if count <= 60:
        return bench.export("full-60", ["hannover"], "--full-size", "--limit", "60")
    pool = bench.fresh("pool") / "pooled"
    films = [it for site in (*SITES, "shenzhen_train") for it in sorted(bench.data.glob(f"sites/{site}/images/*"))]
    for kind in ("images", "masks"):
        (pool / kind).mkdir(parents=True)
        for film in films[:count]:
            (pool / kind / film.name).symlink_to(film.parents[1] / kind / film.name)
    return bench.export(f"full-{count}", [str(pool)], "--full-size")


def steps(bench: Bench, name: str, count: int) -> dict[str, Callable[[str], object]]:
    """Each takes the label of its row."""
    export, out, model = exported(bench, count), bench.work / f"{name}-{count}", bench.work / "models" / name
    inputs, state, run = bench.fresh("large"), out / "state", out / "new"
    folder, truths = (linked(sorted((export / it).iterdir()), count, inputs / it) for it in ("dicom", "labels"))
    adapt, labels, files = ["adapt", folder, "--model", model], ["--labels", truths], sorted(folder.iterdir())
    out.mkdir(exist_ok=True)
    network = config_of(RECIPES[name])["network_def"]
    recipe = {"network": network, "size": RECIPES[name].size, "guide": False, "epochs": 1}
    (out / "recipe.yaml").write_text(json.dumps(recipe))

    def command(*words: object, writes: str = "") -> Callable[[str], object]:
        def timed(label: str) -> None:
            if writes:
                shutil.rmtree(out / writes, ignore_errors=True)
            report(label, *MEDTTA, *words, *["--out", out / writes] * bool(writes))

        return timed

    def new(label: str) -> None:
        shutil.rmtree(state, ignore_errors=True)
        command(*adapt, "--state", state, writes="new")(label)

    def review(label: str) -> None:
        with reviewing(run) as fetch:
            each(f"{label}, outlines", lambda path: fetch(f"study?file={path.name}"), files[:6])
            each(f"{label}, full picture", lambda path: fetch(f"picture?file={path.name}"), files[:6])

    def serve(label: str) -> None:
        """From the start to each count's last result. The sender shares the machine."""
        started = time.perf_counter()
        with serving(bench.fresh("served"), "--model", model) as service:
            for number, path in enumerate(files, 1):
                service.send(pydicom.dcmread(path), ahead=0 if number in COUNTS else AHEAD)
                if number in COUNTS:
                    row(
                        f"{label}, film {number}",
                        f"{time.perf_counter() - started:.1f} s",
                        f"{service.memory():.2f} GB",
                    )

    return {
        "scan": command("scan", folder),
        "check": command("check", model, folder, "--out", inputs / "checked.yaml"),
        **{it: command(*adapt, "--method", it, writes=it) for it in ("none", "tent", "sar", "itta", "input")},
        "new": new,
        "known": command(*adapt, "--state", state, writes="known"),
        "flagged": command("flagged", run),
        "review": review,
        "decide": command("decide", run, files[0], "accept"),
        "sample": command("sample", run, "--count", 20, writes="sample"),
        "evaluate": command("evaluate", run, *labels),
        "export": command("export", run, "--scanner", "Simulated", "--steps", 10, writes="exported"),
        "segment": lambda label: each(label, partial(medtta.segment, model=model, state=state), files[:6]),
        "calibrate": command("calibrate", run, *labels, "--state", state, "--rate", 0.9),
        "compare": command("compare", folder, "--model", model, *labels, "--methods", "adabn", writes="compared"),
        "monai": lambda label: report(label, sys.executable, "-c", MONAI_LOOP, folder, model),
        "train-from": command("train", "--from", model, "--images", folder, *labels, "--steps", 5, writes="tuned"),
        "recipe": command("train", "--config", out / "recipe.yaml", "--images", folder, *labels, writes="trained"),
        "serve": serve,
    }


if __name__ == "__main__":
    bench = Bench.from_command_line(__doc__)
    row("model, films, step", "time", "peak memory", "")
    for name, count, *chosen in (part.split(":") for part in bench.parts(PARTS)):
        known = steps(bench, name, int(count))
        usual = [it for it in known if it not in LEFT_OUT.get(int(count), ())]
        for step in chosen[0].split(",") if chosen else usual:
            known[step](f"{name}, {count}, {step}")
