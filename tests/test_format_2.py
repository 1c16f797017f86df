"""tests/format_2 holds runs and states as release 0.2.0 wrote them. Never regenerate it.

In `run`, each file is named for what was done to it. In `served`, one SEG was sent and one is waiting.
"""

import csv
import shutil
import subprocess
import sys

import numpy as np
import pytest
from helpers import ROOT, by_file, contents, outputs, retag, rows
from pacs import free_port, held, in_process, storescp, until
from PIL import Image

import medtta

OPTIONS = {"model": "anatomy", "format": "png,seg"}
DECIDED = {
    "accepted.dcm": "accepted",
    "broken.dcm": "rejected",
    "corrected.dcm": "corrected",
    "rejected.dcm": "rejected",
}
BY_HAND = {"edited.dcm": "corrected", "taken_out.dcm": "rejected"}
KILLED_AT_A_STEP = """
import os, sys, medtta
left = int(sys.argv[2])
def counting(event, arguments):
    global left
    if event in ("os.rename", "os.remove") and (left := left - 1) < 0:
        os.kill(os.getpid(), 9)
sys.addaudithook(counting)
medtta.decide(sys.argv[1], "plain.dcm", "comment", comment="converted")
"""


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(ROOT / "tests/format_2", tmp_path / "stored")


def reviews(run):
    return {it.file: it.review for it in run.results if it.review}


def again(stored):
    return medtta.adapt(stored / "input", stored / "run", state=stored / "state", **OPTIONS)


def test_reading_an_old_run_changes_nothing_and_gives_its_rows(stored, tmp_path):
    before, run = contents(stored), medtta.open_run(stored / "run")
    columns = "file", "status", "reason", "mask", "labelmap", "review", "note"
    assert [[getattr(it, name) for name in columns] for it in run.results] == [
        [row[name] for name in columns] for row in rows(stored / "run/results.csv")
    ]
    assert [(it.file, it.reason_code) for it in medtta.flagged(run.path)] == [("flagged.dcm", "cut_off")]
    assert medtta.evaluate(run.path, labels=stored / "labels", out=tmp_path / "scores").overall.dice < 0.99
    assert contents(stored) == before


def test_a_run_goes_on_with_its_decisions_corrections_and_removed_results(stored):
    approved, table = contents(stored / "run/masks"), rows(stored / "run/reviews.csv")
    run = again(stored)
    assert reviews(run) == DECIDED | BY_HAND and rows(stored / "run/reviews.csv")[: len(table)] == table
    now = contents(stored / "run/masks")
    assert now.keys() == approved.keys() - {"taken_out.dcm.seg.dcm"}
    assert all(now[name] == approved[name] for name in now if name.endswith(".png"))
    assert [it.radiographs for it in medtta.list_state(stored / "state")] == [8] and not any(run.path.glob("work/*/*"))

    removed = contents(stored / "run/removed/masks")
    (stored / "away/gone.dcm").rename(stored / "input/gone.dcm")
    retag((stored / "input/rejected.dcm").rename(stored / "input/renamed.dcm"))
    assert by_file(again(stored))["renamed.dcm"].review == "rejected"
    assert removed and removed.items() <= contents(stored / "run/masks").items()
    assert medtta.decide(run.path, "renamed.dcm", "undo").mask == "masks/renamed.dcm.png"
    assert medtta.decide(run.path, "edited.dcm", "undo").mask == "masks/edited.dcm.png"
    assert np.asarray(Image.open(stored / "run/masks/edited.dcm.png"))[60:70].any()


def test_a_table_that_was_sorted_and_saved_as_cp1252_converts_to_the_same_decisions(stored):
    table = rows(stored / "run/reviews.csv")
    with (stored / "run/reviews.csv").open("w", newline="", encoding="cp1252") as file:
        csv.writer(file, delimiter=";").writerows([["January"], table[0], *(it.values() for it in table[::-1])])
    assert reviews(medtta.open_run(stored / "run")) == DECIDED


def test_masks_that_are_lost_are_not_left_out_of_a_promise(stored):
    shutil.copy(stored / "labels/corrected.png", stored / "labels/edited.png")
    (stored / "run/masks/edited.dcm.seg.dcm").unlink()
    with pytest.raises(medtta.MedttaError, match=r"own mask of edited\.dcm is lost"):
        medtta.calibrate(stored / "run", labels=stored / "labels", state=stored / "state")


def test_a_conversion_that_is_killed_at_any_point_ends_as_an_unbroken_one(stored, tmp_path):
    unbroken = shutil.copytree(stored / "run", tmp_path / "unbroken")
    medtta.decide(unbroken, "plain.dcm", "comment", comment="converted")
    formats = set()
    for steps in range(3, 400, 22):
        if not subprocess.run([sys.executable, "-c", KILLED_AT_A_STEP, stored / "run", str(steps)]).returncode:
            break
        assert reviews(medtta.open_run(stored / "run")).items() >= DECIDED.items()
        formats.add('"format_version": 3' in (stored / "run/run.json").read_text())
    timed = {"masks/edited.dcm.seg.dcm": b""}  # It states when the edit was noticed.
    assert formats == {False, True} and outputs(stored / "run") | timed == outputs(unbroken) | timed
    assert not any(stored.glob("run/[!s]*/**/*.partial"))


def test_a_run_of_format_1_keeps_what_was_decided_on_it_later(stored):
    run, approved = stored / "run_of_format_1", contents(stored / "run_of_format_1/masks")
    medtta.decide(run, "chest1.dcm", "comment", comment="converted")
    assert reviews(medtta.open_run(run)) == {"chest1.dcm": "corrected", "chest2.dcm": "rejected"}
    assert contents(run / "masks") == approved != {}


def test_the_service_sends_what_was_waiting_and_nothing_twice(stored, tmp_path):
    (sent,), pacs = rows(stored / "served/run/sent.csv"), free_port()
    with storescp(tmp_path / "pacs", pacs), in_process(stored / "served", send_to=f"PACS@127.0.0.1:{pacs}"):
        until(lambda: len(rows(stored / "served/run/sent.csv")) == 2)
    first, second = rows(stored / "served/run/sent.csv")
    assert first == sent and [it.SOPInstanceUID for it in held(tmp_path / "pacs")] == [second["seg_uid"]]
    assert medtta.list_state(stored / "served/state")[0].history.count == 2
    assert not (stored / "served/run/set_aside").exists()
