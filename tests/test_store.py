"""A run folder as others meet it: moved, read-only, under sudo, or after a power cut."""

import json
import os
import shutil
import sqlite3
import stat
import subprocess
import sys
from contextlib import closing

import pytest
import torch
from helpers import SMALL, contents, outputs, program, rows, write_chest
from pacs import in_process, storescu, until
from phantom_models import elsewhere

import medtta
from medtta.imaging.phantoms import lateral_chest

READING = """
import sys, medtta
from urllib.request import ProxyHandler, build_opener
from threading import Thread
from queue import Queue
run, labels, out = sys.argv[1:]
print(len(medtta.open_run(run).results), medtta.evaluate(run, labels=labels, out=out).overall.n)
print(len(medtta.flagged(run)))
addresses = Queue()
Thread(target=lambda: medtta.serve_review(run, browser=False, on_ready=addresses.put), daemon=True).start()
print(b"outlines" in build_opener(ProxyHandler({})).open(addresses.get(timeout=60) + "study?file=A0.dcm").read())
for refused in (lambda: medtta.decide(run, "A0.dcm", "reject"), lambda: medtta.evaluate(run, labels=labels)):
    try:
        refused()
    except medtta.MedttaError as error:
        print("read-only" in str(error))
"""


def processed(run):
    return json.loads((run.path / "run.json").read_text())["counts"]["processed_last_time"]


@pytest.mark.parametrize("how", [shutil.move, shutil.copytree])
def test_folders_that_move_together_go_on(export, tmp_path, how):
    medtta.adapt(export / "dicom", export / "run", state=export / "state", method="tent")
    moved = tmp_path / "elsewhere"
    how(export, moved)
    write_chest(moved / "dicom/A0.dcm", 9, ManufacturerModelName="A")
    with pytest.raises(medtta.MedttaError, match="has changed"):  # So it is the moved input that it looks at.
        medtta.decide(moved / "run", "A0.dcm", "accept")
    run = medtta.adapt(moved / "dicom", moved / "run", state=moved / "state", method="tent")
    assert processed(run) == 1 and run.notes == []
    assert [it.radiographs for it in medtta.list_state(moved / "state")] == [4, 3]


def test_an_unchanged_rerun_loads_no_model_but_still_sees_that_it_is_another(export, bundle, tmp_path):
    model = shutil.copytree(bundle, tmp_path / "model")
    first = medtta.adapt(export / "dicom", tmp_path / "run", model=model, method="none")
    again = "import sys, medtta; print(medtta.adapt(*sys.argv[1:3], model=sys.argv[3], method='none'), end=' ')\n"
    again += "print('torch' in sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", again, export / "dicom", first.path, model], capture_output=True, text=True
    )
    assert done.stdout == f"{first} False\n", done.stderr
    torch.save({name: 2 * it for name, it in torch.load(model / "models/model.pt").items()}, model / "models/model.pt")
    with pytest.raises(medtta.MedttaError, match=r"other settings \(model"):
        medtta.adapt(export / "dicom", first.path, model=model, method="none")


def test_renamed_files_keep_their_results(export, tmp_path):
    first = medtta.adapt(export / "dicom", tmp_path / "run", method="tent")
    masks = contents(first.path / "masks")
    for path in list((export / "dicom").iterdir()):
        path.rename(path.with_name(f"new {path.name}"))
    assert processed(medtta.adapt(export / "dicom", first.path, method="tent")) == 0
    assert contents(first.path / "masks") == {f"new {name}": it for name, it in masks.items()}
    assert not (first.path / "removed").exists()


def test_a_read_only_run_can_be_viewed_listed_and_evaluated_elsewhere(export, tmp_path):
    run = medtta.adapt(export / "dicom", tmp_path / "run", method="none").path
    for path in (run, *run.rglob("*")):
        path.chmod(path.stat().st_mode & 0o555)
    unprivileged = [program("setpriv"), "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    command = [*unprivileged, sys.executable, "-c", READING, run, export / "labels", tmp_path / "scores"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.stdout.split() == ["6", "6", "0", "True", "True", "True"], done.stderr
    assert len(rows(tmp_path / "scores/evaluation.csv")) == 3


@pytest.mark.skipif(os.geteuid() != 0, reason="it takes root")
def test_what_root_adds_to_a_run_belongs_to_the_runs_owner(export, tmp_path):
    run = medtta.adapt(export / "dicom", tmp_path / "run", method="none", format="png,seg").path
    for path in (run, *run.rglob("*")):
        os.chown(path, 1234, 1234)
    (run / ".medtta.tables").unlink()
    medtta.decide(run, "A0.dcm", "accept", mask=export / "labels/A0.png")
    medtta.evaluate(run, labels=export / "labels")
    assert {(it.stat().st_uid, it.stat().st_gid) for it in run.rglob("*")} == {(1234, 1234)}


def test_every_file_that_names_the_patient_is_for_its_owner_alone(tmp_path):
    write_chest(tmp_path / "a.dcm", 1, PatientName="Zyxwv^Qponm")
    with in_process(tmp_path) as port:
        storescu(port, tmp_path / "a.dcm")
        until(lambda: medtta.open_run(tmp_path / "run").results)
        medtta.decide(tmp_path / "run", medtta.open_run(tmp_path / "run").results[0].file, "accept")
    naming = [it for it in (tmp_path / "run").rglob("*") if it.is_file() and b"Zyxwv" in it.read_bytes()]
    assert len(naming) == 5 and {stat.S_IMODE(it.stat().st_mode) for it in naming} == {0o600}


def test_what_a_power_cut_emptied_is_made_again_and_is_no_decision(export, tmp_path):
    run = medtta.adapt(export / "dicom", tmp_path / "run", method="none").path
    before, lost = outputs(run), (run / "masks/A0.dcm.png").read_bytes()
    for path in [run / "masks/A1.dcm.png", *(it for it in run.rglob("*") if it.is_file() and it.read_bytes() == lost)]:
        path.write_bytes(b"")
    assert processed(medtta.adapt(export / "dicom", run, method="none")) == 1 and outputs(run) == before


def test_decisions_cant_be_changed_and_a_run_without_its_index_is_refused(export, tmp_path):
    run = medtta.adapt(export / "dicom", tmp_path / "run", method="none").path
    medtta.decide(run, "A0.dcm", "reject")
    with closing(sqlite3.connect(run / "store/index.sqlite")) as index:
        assert index.execute("PRAGMA journal_mode").fetchone() == ("delete",)
        with pytest.raises(sqlite3.IntegrityError, match="only added"):
            index.execute("DELETE FROM decisions")
    for harm, message in ((lambda it: it.write_bytes(b"no database" * 99), "damaged"), (os.remove, "missing")):
        harm(run / "store/index.sqlite")
        with pytest.raises(medtta.MedttaError, match=message):
            medtta.adapt(export / "dicom", run, method="none")
    assert not (run / "masks/A0.dcm.png").exists()


def test_a_state_is_no_larger_than_its_model_and_is_written_only_when_it_changes(source, tmp_path):
    def adapt(out):
        run = medtta.adapt(tmp_path / "in", tmp_path / out, model=source, preprocessing=SMALL, state=tmp_path / "state")
        return run, {it: (it.stat().st_ino, it.stat().st_mtime_ns) for it in sorted(tmp_path.glob("state/**/*.*[sn]"))}

    for seed, scanner in enumerate("AAB"):
        write_chest(tmp_path / f"in/{seed}", seed, elsewhere, ManufacturerModelName=scanner)
    run, first = adapt("run")
    assert all("Fine-tuned" in it.account and "goes on learning" in it.account for it in run.scanners)
    assert max(it.stat().st_size for it in first) < sum(it.nbytes for it in source.state_dict().values())
    assert adapt("run")[1] == first and len(first) == 3
    write_chest(tmp_path / "in/new", 9, elsewhere, ManufacturerModelName="B")
    assert [it.name[:11] for it, stamp in adapt("run")[1].items() if stamp != first[it]] == ["synthetic-b"]
    assert sum(b"student." in it.read_bytes() for it in run.path.glob("store/objects/*/*")) == 2


def test_a_scanner_whose_pictures_are_all_skipped_as_lateral_gets_a_warning(tmp_path):
    write_chest(tmp_path / "in/front", ManufacturerModelName="A")
    write_chest(
        tmp_path / "in/side", 0, lambda it: lateral_chest(0, it.shape), ManufacturerModelName="B", ViewPosition="LL"
    )
    run = medtta.adapt(tmp_path / "in", tmp_path / "run")
    assert [it.reason_code for it in run.results] == ["", "other_view"]
    assert [it.warnings for it in run.scanners] == [[], ["None of its pictures looks like a frontal chest."]]
