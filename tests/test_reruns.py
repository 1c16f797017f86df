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
from functools import partial
from pathlib import Path

import numpy as np
import pydicom
import pytest
from helpers import by_file, edit, outputs, rows, write_chest, write_export
from PIL import Image

import medtta
from medtta.store import objects, views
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


@pytest.mark.stress
def test_killed_runs_finish_as_an_unbroken_one(tmp_path):
    kill_and_finish(tmp_path, "tent", kills=2, each=6)


@pytest.mark.stress
@pytest.mark.parametrize("method", ["auto", "tent"])
def test_twenty_kills(tmp_path, method):
    kill_and_finish(tmp_path, method, kills=20, each=60)


@pytest.mark.parametrize(
    "options",
    [
        {"method": "auto"},
        {"method": "sar"},
        pytest.param({"method": "tent", "episode": "image"}, marks=pytest.mark.stress),
    ],
)
def test_a_full_disk_stops_the_run_and_the_same_call_finishes_it(export, tmp_path, monkeypatch, options):
    write, room = objects.write_atomically, iter(range(14))

    def until_full(path, content, **options):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, content, **options)

    with monkeypatch.context() as patch, pytest.raises(medtta.MedttaError, match=r"No space.*same command"):
        patch.setattr(objects, "write_atomically", until_full)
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

    write_chest(folder / "A0.dcm", 0, np.zeros_like, ManufacturerModelName="A")
    write_chest(folder / "A1.dcm", 1, Modality="CT")
    write_chest(folder / "new.dcm", 5, ManufacturerModelName="A")
    (folder / "A2.dcm").unlink()
    (out / "uncertain/B0.dcm.png").unlink()
    run = medtta.adapt(folder, out, method=method)
    assert processed(run) == 2 and by_file(run)["A0.dcm"].status == "abstained"
    assert (out / "uncertain/B0.dcm.png").exists()
    assert sorted(path.name[:-8] for path in (out / "masks").iterdir()) == ["B0", "B1", "B2", "new"]
    assert stamps(out / "masks")[out / "masks/B1.dcm.png"] == before[out / "masks/B1.dcm.png"]
    assert sorted(path.name for path in (out / "removed/masks").iterdir()) == ["A1.dcm.png", "A2.dcm.png"]
    assert not (out / "evaluation.csv").exists() and "medtta evaluate" in run.notes[0]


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


def everything(folder):
    return {path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_what_a_person_did_to_the_outputs_survives_every_rerun(export, tmp_path):
    folder, out = export / "dicom", tmp_path / "run"
    write_chest(folder / "cut.dcm", 7, lambda it: it[:80], ManufacturerModelName="A")
    medtta.adapt(folder, out, method="none")
    scores = medtta.evaluate(out, labels=export / "labels").files
    corrected, replaced = edit(out / "masks/A0.dcm.png"), (out / "masks/A1.dcm.png").read_bytes()
    (out / "masks/A1.dcm.nii.gz").write_bytes(b"added")
    (out / "masks/notes.partial").write_bytes(b"notes")
    (out / "abstained/cut.dcm.png").rename(out / "masks/cut.dcm.png")
    (out / "masks/B0.dcm.png").unlink()
    (out / "previews/A0.dcm.jpg").unlink()
    (out / "previews/A1.dcm.jpg").write_bytes(b"drawn on")
    (out / "flagged.csv").write_bytes(b"annotated")
    before = {path.name: path.read_bytes() for path in (out / "masks").iterdir()}
    (out / "masks/B1.dcm.png").write_bytes(b"no mask")
    del before["B1.dcm.png"]
    for path in folder.iterdir():
        os.utime(path, (5, 5))  # As a sync does

    for _ in range(2):
        run = medtta.adapt(folder, out, method="none", min_confidence=0.9)
        assert processed(run) == 0 and {path.name: path.read_bytes() for path in (out / "masks").iterdir()} == before
        reviews = {it.file: it.review for it in run.results if it.review}
        assert reviews == {"A0.dcm": "corrected", "B0.dcm": "rejected", "B1.dcm": "rejected", "cut.dcm": "accepted"}
    assert by_file(run)["B0.dcm"].mask == "" and "took its mask out" in by_file(run)["B0.dcm"].note
    assert (out / "set_aside/flagged.csv").read_bytes() == b"annotated" and "set_aside" in run.notes[-1]
    assert (out / "previews/A1.dcm.jpg").read_bytes() == b"drawn on" and (out / "previews/A0.dcm.jpg").exists()
    assert len(rows(out / "reviews.csv")) == 4 and medtta.evaluate(out, labels=export / "labels").files == scores

    for index, name in enumerate(("A0", "A1", "cut")):
        write_chest(folder / f"{name}.dcm", 20 + index, ManufacturerModelName="A")
    assert processed(medtta.adapt(folder, out, method="none")) == 3
    assert everything(out) >= {corrected, b"added", b"notes", b"annotated", b"drawn on", b"no mask"}
    assert replaced not in everything(out)


LOSSES = {
    "emptied": lambda path: path.write_bytes(b""),
    "gone": lambda path: path.unlink(),
    "unmounted behind a link": lambda path: (path.unlink(), path.symlink_to(path.with_name("away") / path.name)),
    "half copied": lambda path: path.write_bytes(path.read_bytes()[:9000]),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_results_return_with_their_files_and_a_run_that_lost_most_is_refused(export, tmp_path, loss):
    folder, out = export / "dicom", tmp_path / "run"
    (folder / "export.log").write_text("kept")
    originals = {path: path.read_bytes() for path in sorted(folder.glob("*.dcm"))}
    medtta.adapt(folder, out, method="none")
    edit(out / "masks/A0.dcm.png")
    medtta.adapt(folder, out, method="none")
    shutil.copytree(out / "masks", out / "abstained", ignore=shutil.ignore_patterns("B*"))
    before = outputs(out)

    def restore():
        for path, content in originals.items():
            path.unlink(missing_ok=True)
            path.write_bytes(content)

    for path in originals:
        LOSSES[loss](path)
    with pytest.raises(medtta.MedttaError, match="6 of the 6 radiographs"):
        medtta.adapt(folder, out, method="none")
    assert outputs(out) == before

    restore()
    for path in list(originals)[:2]:
        LOSSES[loss](path)
    for _ in range(2):
        assert medtta.adapt(folder, out, method="none").counts["accepted"] == len(list(out.glob("masks/*"))) == 4
    restore()
    assert processed(medtta.adapt(folder, out, method="none")) == 0 and outputs(out) == before


def test_an_unchanged_rerun_keeps_the_evaluation_even_with_a_failing_file(export, tmp_path):
    write_chest(export / "dicom/broken.dcm", 8, PixelData=b"")
    for _ in range(2):
        run = medtta.adapt(export / "dicom", tmp_path / "run", method="none")
        if not (run.path / "evaluation.csv").exists():
            medtta.evaluate(run.path, labels=export / "labels")
    assert run.notes == [] and 'id="dice"' in (run.path / "report.html").read_text()


def test_a_new_threshold_moves_the_masks_without_segmenting_again(export, tmp_path):
    options = {"format": "png,seg", "probabilities": True}
    first = medtta.adapt(export / "dicom", tmp_path / "run", **options)
    middle = float(np.median([result.confidence for result in first.results]))
    before = {name: content for name, content in outputs(first.path).items() if not name.endswith(".seg.dcm")}

    strict = medtta.adapt(export / "dicom", tmp_path / "run", min_confidence=middle, **options)
    fresh = medtta.adapt(export / "dicom", tmp_path / "fresh", min_confidence=middle, **options)
    assert processed(strict) == 0 and strict.counts["abstained"] == 3 and strict.results == fresh.results
    assert outputs(strict.path).keys() == outputs(fresh.path).keys()
    assert {pydicom.dcmread(path).ContentLabel for path in strict.path.glob("abstained/*.seg.dcm")} == {"ABSTAINED"}

    again = medtta.adapt(export / "dicom", tmp_path / "run", **options)
    assert before.items() <= outputs(again.path).items() and not list(again.path.glob("abstained*/*"))
    assert strict.notes == [f"Masks moved to abstained/, since the threshold is {middle:g}, and was 0.91: 3."]
    assert again.notes == [f"Masks moved to masks/, since the threshold is 0.91, and was {middle:g}: 3."]
    assert medtta.adapt(export / "dicom", tmp_path / "run", **options).notes == []
    assert not (again.path / "removed").exists()


@pytest.mark.parametrize("earlier", [None, 0.99])
def test_a_kill_and_then_a_higher_threshold_leave_no_abstained_mask_in_masks(export, tmp_path, monkeypatch, earlier):
    def killed(*_, **__):
        raise KeyboardInterrupt

    adapt = partial(medtta.adapt, export / "dicom", tmp_path / "run", method="none", state=tmp_path / "state")
    if earlier:
        adapt(min_confidence=earlier)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("medtta.pipeline.run.write_summary", killed)
        adapt()
    assert any(tmp_path.glob("run/masks/*"))
    (tmp_path / f"state/.{'0' * 32}.partial").touch()
    assert adapt(min_confidence=0.99).counts["abstained"] == 6
    assert not any(tmp_path.glob("run/masks/*")) and not any(tmp_path.rglob("*.partial"))


def test_a_path_too_long_for_the_system_costs_one_row(export, tmp_path, monkeypatch):
    write = views.write_atomically

    def as_on_windows(path, content, **options):
        if path.name.startswith("A1"):
            raise FileNotFoundError(errno.ENOENT, "No such file or directory")
        write(path, content, **options)

    monkeypatch.setattr(views, "write_atomically", as_on_windows)
    run = medtta.adapt(export / "dicom", tmp_path / "run", method="none")
    assert run.counts["accepted"] == 5 and "too long" in by_file(run)["A1.dcm"].reason


def test_a_table_that_excel_holds_open_on_windows_stops_no_run(export, tmp_path, monkeypatch, caplog):
    def replace(partial, path, real=Path.replace):
        if path.name == "results.csv":
            error = PermissionError(13, "Access is denied")
            error.winerror = 5
            raise error
        return real(partial, path)

    medtta.adapt(export / "dicom", tmp_path / "run", method="none")
    write_chest(export / "dicom/new.dcm", 99)
    with monkeypatch.context() as windows:
        windows.setattr(Path, "replace", replace)
        run = medtta.adapt(export / "dicom", tmp_path / "run", method="none")
    assert len(run.results) == 7 and len(rows(run.path / "results.csv")) == 6
    assert "results.csv is open in another program" in caplog.text
    medtta.adapt(export / "dicom", tmp_path / "run", method="none")
    assert len(rows(run.path / "results.csv")) == 7 and not (run.path / "set_aside").exists()
