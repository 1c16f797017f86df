"""tests/format_1 holds runs, a bundle and states as release 0.1.0 wrote them. Never regenerate it."""

import os
import shutil

import pytest
import safetensors.numpy
from helpers import ROOT, by_file, contents

import medtta

ROOM, LABELS = ROOT / "sample_data/dicom/room", ROOT / "sample_data/labels/room"


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(ROOT / "tests/format_1", tmp_path / "stored")


@pytest.mark.parametrize("name", ["run", "run_own", "run_shipped"])
def test_a_run_opens_in_every_command_that_reads_one(stored, tmp_path, name):
    run = medtta.open_run(stored / name)
    assert by_file(run)["chest1.dcm"].mask and medtta.flagged(run.path) == run.flagged
    assert medtta.evaluate(run.path, labels=LABELS).overall.n == len(run.results)
    with pytest.raises(medtta.MedttaError, match=r"too few|no threshold"):
        medtta.calibrate(run.path, labels=LABELS, state=tmp_path / "state")
    before, own = contents(run.path), medtta.evaluate(run.path, labels=LABELS).files
    assert medtta.decide(run.path, "chest1.dcm", "accept", mask=LABELS / "chest1.png").mask == "masks/chest1.dcm.png"
    assert medtta.evaluate(run.path, labels=LABELS).files == own
    result = medtta.decide(run.path, "chest1.dcm", "undo")
    assert (run.path / result.mask).read_bytes() == before[result.mask]


@pytest.mark.parametrize("name", ["run_own", "run_shipped"])
def test_a_run_goes_on_and_keeps_its_masks(stored, tmp_path, name):
    options = {"model": stored / "model", "method": "tent"} if name == "run_own" else {}
    shutil.copy(ROOM / "chest3.dcm", stored / "input")
    for path in (stored / "input").iterdir():
        os.utime(path, (0, 0))
    before = medtta.open_run(stored / name).results
    masks = [(stored / name / result.mask).read_bytes() for result in before]

    run = medtta.adapt(stored / "input", stored / name, **options)
    assert medtta.open_run(run.path).results[:2] == before and run.results[2].mask
    assert [(run.path / result.mask).read_bytes() for result in before] == masks
    assert ("earlier shipped model" in run.notes[0]) == (name == "run_shipped")
    assert name == "run_shipped" or "on 3 radiographs" in run.scanners[0].account


@pytest.mark.parametrize("method", ["auto", "adabn", "tent", "sar", "itta"])
def test_a_state_of_the_users_own_model_carries_on(stored, tmp_path, method):
    state = stored / f"state_{method}"
    before = contents(state)
    medtta.adapt(ROOM / "chest2.dcm", tmp_path / "run", state=state, method=method, model=stored / "model")
    assert [(it.scanner, it.radiographs) for it in medtta.list_state(state)] == [("Synthetic Room", 2)]
    assert contents(state / "set_aside/format_1") == before


def test_weights_that_auto_trained_are_kept(stored, tmp_path):
    state = stored / "state_auto_trained"
    before = safetensors.numpy.load_file(next(state.glob("scanners/*")))
    options = {"state": state, "model": stored / "unet", "config": {"auto": {"steps": 0}}}
    medtta.adapt(ROOM / "chest2.dcm", tmp_path / "run", **options)
    after = safetensors.numpy.load_file(next(state.glob("scanners/*")))
    trained = [name for name in before if name.startswith("student.")]
    assert trained and all((after[name] == before[name]).all() for name in trained)


def test_auto_learns_again_from_the_pictures_that_its_old_state_had_seen(stored, tmp_path):
    run = medtta.adapt(ROOM / "chest1.dcm", tmp_path / "run", state=stored / "state_auto", model=stored / "model")
    assert "2 radiographs" in run.scanners[0].account


def test_a_state_of_the_old_shipped_model_is_set_aside_whole(stored, tmp_path):
    state = stored / "state_shipped"
    before = contents(state)
    run = medtta.adapt(ROOM / "chest2.dcm", tmp_path / "run", state=state)
    assert "set aside" in run.notes[0] and contents(state / "set_aside/format_1") == before
    assert [it.radiographs for it in medtta.list_state(state)] == [1]
    assert medtta.adapt(ROOM / "chest3.dcm", tmp_path / "next", state=state).notes == []
