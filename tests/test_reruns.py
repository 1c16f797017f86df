"""Nothing is lost, nothing is redone, and nothing stale survives."""

import errno
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from helpers import by_file, outputs, write_chest, write_export
from PIL import Image

import medtta
from medtta.pipeline import worker
from medtta.store.folders import claim_folder


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


def processed(run):
    return json.loads((run.path / "run.json").read_text())["counts"]["processed_last_time"]


def kill_and_finish(tmp_path, method, kills, each):
    export = write_export(tmp_path / "export", ["A", "B"], each)
    unbroken = medtta.adapt(export / "dicom", tmp_path / "unbroken", method=method, state=tmp_path / "unbroken state")
    run, state, rng = tmp_path / "run", tmp_path / "state", random.Random(0)
    command = [
        sys.executable,
        "-m",
        "medtta",
        "adapt",
        export / "dicom",
        "--out",
        run,
        "--method",
        method,
        "--state",
        state,
    ]
    for _ in range(kills):
        started = time.time_ns()
        with subprocess.Popen(
            command, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL, start_new_session=True
        ) as process:
            wanted = len(list(run.glob("masks/*.png"))) + rng.randrange(2 * each // kills)
            while process.poll() is None and not (
                (run / "run.json").exists()
                and (run / "run.json").stat().st_mtime_ns > started
                and len(list(run.glob("masks/*.png"))) >= wanted
            ):
                time.sleep(0.005)
            time.sleep(rng.random() / 20)
            os.killpg(process.pid, signal.SIGKILL)
        for path in run.glob("masks/*.png"):
            Image.open(path).load()

    written = len(list(run.glob("masks/*.png")))
    finished = medtta.adapt(export / "dicom", run, method=method, state=state)
    assert 0 < processed(finished) <= 2 * each - written + 3  # Each thread may have had a record still to write.
    assert outputs(run) == outputs(unbroken.path)
    assert [path.read_bytes() for path in sorted(state.glob("scanners/*"))] == [
        path.read_bytes() for path in sorted(tmp_path.glob("unbroken state/scanners/*"))
    ]


def test_killed_runs_finish_as_an_unbroken_one(tmp_path):
    kill_and_finish(tmp_path, "tent", kills=2, each=10)


@pytest.mark.stress
@pytest.mark.parametrize("method", ["auto", "tent"])
def test_twenty_kills(tmp_path, method):
    kill_and_finish(tmp_path, method, kills=20, each=60)


@pytest.mark.parametrize("options", [{"method": "auto"}, {"method": "sar"}, {"method": "tent", "episode": "image"}])
def test_a_full_disk_stops_the_run_and_the_same_call_finishes_it(export, tmp_path, monkeypatch, options):
    write, room = worker.write_atomically, iter(range(10))

    def until_full(path, content):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, content)

    with monkeypatch.context() as patch, pytest.raises(medtta.MedttaError, match=r"No space.*same command"):
        patch.setattr(worker, "write_atomically", until_full)
        medtta.adapt(export / "dicom", tmp_path / "run", **options)
    with pytest.raises(medtta.MedttaError, match="has not finished"):
        medtta.flagged(tmp_path / "run")
    run = medtta.adapt(export / "dicom", tmp_path / "run", **options)
    assert processed(run) < 6
    assert outputs(run.path) == outputs(medtta.adapt(export / "dicom", tmp_path / "unbroken", **options).path)


@pytest.mark.parametrize("method", ["auto", "tent"])
def test_a_rerun_processes_only_what_changed(export, tmp_path, method):
    folder, out = export / "dicom", tmp_path / "run"
    inputs = stamps(folder)
    medtta.adapt(folder, out, method=method)
    medtta.evaluate(out, labels=export / "labels")
    before = stamps(out / "masks")
    assert processed(medtta.adapt(folder, out, method=method)) == 0
    assert (out / "evaluation.csv").exists() and stamps(folder) == inputs

    write_chest(folder / "A0.dcm", 0, np.flipud, ManufacturerModelName="A")
    write_chest(folder / "A1.dcm", 1, Modality="CT")
    write_chest(folder / "new.dcm", 5, ManufacturerModelName="A")
    (folder / "A2.dcm").unlink()
    (out / "uncertain/B0.dcm.png").unlink()
    run = medtta.adapt(folder, out, method=method)
    assert processed(run) == 3 and by_file(run)["A0.dcm"].status == "abstained"
    assert sorted(path.name[:-8] for path in (out / "masks").iterdir()) == ["B0", "B1", "B2", "new"]
    assert stamps(out / "masks")[out / "masks/B1.dcm.png"] == before[out / "masks/B1.dcm.png"]
    assert (out / "removed/masks/A2.dcm.png").exists() and not (out / "evaluation.csv").exists()


def test_refusals_overwrite_nothing(export, tmp_path):
    folder, out = export / "dicom", tmp_path / "run"
    medtta.adapt(folder, out)
    write_chest(tmp_path / "another/A0.dcm", 9)
    (tmp_path / "foreign").mkdir()
    (tmp_path / "foreign/run.json").write_text("{}")
    before = {path: path.read_bytes() for path in stamps(tmp_path)}
    for source, target, options, message in [
        (folder, out, {"method": "tent"}, r"other settings \(method"),
        (folder, out, {"config": {"auto": {"steps": 1}}}, r"other settings \(steps"),
        (tmp_path / "another", out, {}, "another input"),
        (folder, export / "labels", {}, "neither empty nor"),
        (folder, tmp_path / "foreign", {}, "another program's"),
        (folder, export, {}, "holds, the input"),
        (folder, tmp_path / "new", {"state": export / "labels"}, "neither empty nor"),
    ]:
        with pytest.raises(medtta.MedttaError, match=message):
            medtta.adapt(source, target, **options)
    with claim_folder(out, marker="run.json", kind="run"), pytest.raises(medtta.MedttaError, match="another process"):
        medtta.adapt(folder, out)
    assert {path: path.read_bytes() for path in stamps(tmp_path)} == before


def test_outputs_inside_the_input_are_not_input_and_the_input_may_move(export, tmp_path):
    folder = export / "dicom"
    for name in ("first", "first", "second"):
        assert len(medtta.adapt(folder, folder / name, state=folder / "state").results) == 6
    medtta.adapt(folder, tmp_path / "run")
    assert processed(medtta.adapt(shutil.move(folder, tmp_path / "moved"), tmp_path / "run")) == 0
