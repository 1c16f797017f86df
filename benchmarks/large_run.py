"""A run of 100,000 small films, beside release 0.2, which is taken from this clone's history. Use an idle machine."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from timeit import timeit

import numpy as np
from common import Bench, row
from service import serving
from speed import measure, reviewing

from medtta.imaging.phantoms import chest
from medtta.io.inventory import read_entry
from medtta.io.sources import checksum
from medtta.synthetic.dicom import save, synthetic_dicom

RELEASE, SIZES, FLAGGED, TRIES = "19788ea", (100, 100_000), 25, 9
"""One film in `FLAGGED` is abstained on."""
CLONE = Path(__file__).resolve().parents[1]
MEDTTA = [sys.executable, "-P", "-m", "medtta"]


@contextmanager
def release(folder: Path) -> Iterator[None]:
    os.environ["PYTHONPATH"] = str(folder)
    yield
    del os.environ["PYTHONPATH"]


def write_run(out: Path, count: int) -> None:
    """As 0.2 stores it. Segmenting so many would take hours, so two films' results stand for their variations."""
    for name, picture in (("good", chest(0, (64, 64))[0]), ("cut", chest(0, (128, 64))[0][:64])):
        save(synthetic_dicom(picture, name), out / "in" / f"{name}.dcm")
    subprocess.run([*MEDTTA, "adapt", out / "in", "--out", out / "run"], check=True, capture_output=True)
    lines = {json.loads(it)["result"]["file"]: it for path in out.glob("run/work/*/*.jsonl") for it in path.open()}
    rng = np.random.default_rng(0)
    with (next(out.glob("run/work/*/")) / "more.jsonl").open("w") as journal:
        for number in range(count):
            like, name = "good.dcm" if number % FLAGGED else "cut.dcm", f"{number // 1000}/{number}.dcm"
            content = np.fromfile(out / "in" / like, np.uint8)
            content[-8192::2] ^= rng.integers(0, 2, 4096, np.uint8)
            (out / "in" / name).parent.mkdir(exist_ok=True)
            content.tofile(out / "in" / name)
            record = json.loads(lines[like].replace(like, name))
            record["result"]["study_uid"] = f"1.2.{number}"
            for output in record["outputs"]:
                (out / "run" / output).parent.mkdir(exist_ok=True)
                shutil.copyfile(out / "run" / output.replace(name, like), out / "run" / output)
            known = {"version": read_entry(out / "in", name, ()).version, "checksum": checksum(content.tobytes())}
            journal.write(json.dumps(record | known) + "\n")


def copy_of(run: Path, to: Path, is_served: bool) -> Path:
    def linked(path: str, copy: str) -> None:
        (os.link if path.endswith((".png", ".jpg", ".js")) else shutil.copy)(path, copy)

    shutil.copytree(run, to / "run", copy_function=linked)
    description = json.loads((run / "run.json").read_bytes())
    if is_served:
        description["settings"]["format"].append("seg")
        (to / "run/run.json").write_text(json.dumps(description | {"served": True, "state": str(to / "state")}))
    return to / "run"


def figures(folder: Path, out: Path) -> dict[str, float]:
    run, found = copy_of(folder / "run", out / "folder", is_served=False), {}
    found["the first rerun, which converts it"] = measure(*MEDTTA, "adapt", folder / "in", "--out", run)[0]
    found["an unchanged rerun"], found["its memory, in GB"] = measure(*MEDTTA, "adapt", folder / "in", "--out", run)
    found["medtta decide"] = measure(*MEDTTA, "decide", run, "0/50.dcm", "reject")[0]
    with reviewing(run, MEDTTA) as fetch:

        def reject(file: str) -> None:
            seen = json.loads(fetch(f"study?file={file}"))["revision"]
            fetch("decide", json.dumps({"file": file, "decision": "reject", "seen": seen}).encode())

        found["the review page"] = float(np.median([timeit(partial(fetch, ""), number=1) for _ in range(3)]))
        found["a study and a decision"] = float(
            np.median([timeit(partial(reject, f"0/{it}.dcm"), number=1) for it in range(TRIES)])
        )
    copy_of(folder / "run", out / "served", is_served=True)
    with serving(out / "served") as service:
        films = [synthetic_dicom(chest(seed, (160, 128))[0], str(seed)) for seed in range(TRIES)]
        found["one more film in the service"] = float(
            np.median([timeit(partial(service.send, it), number=1) for it in films])
        )
    return found


if __name__ == "__main__":
    bench = Bench.from_command_line(__doc__)
    archive = subprocess.run(["git", "archive", RELEASE, "medtta"], cwd=CLONE, capture_output=True, check=True)
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=(earlier := bench.fresh("release")), check=True)
    row("films", "seconds", "0.2", "now", "ratio")
    for count in map(int, bench.parts(map(str, SIZES))):
        with release(earlier):
            write_run(folder := bench.fresh("large"), count)
            before = figures(folder, folder / "before")
        with release(CLONE):
            after = figures(folder, folder / "after")
        for name in after:
            row(count, name, before[name], after[name], before[name] / after[name])
