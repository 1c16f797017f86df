"""`medtta decide`, and what a decision does to a run folder."""

import csv
import getpass
import os
import random
import shutil

import nibabel
import numpy as np
import pydicom
import pytest
from helpers import by_file, outputs, retag, rows, write_chest, write_png
from PIL import Image
from scipy import ndimage

import medtta
from medtta.store import database, views

OPTIONS = {"model": "anatomy", "format": "png,nifti,seg", "method": "none", "probabilities": True}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decisions")
    write_png(folder / "labels/good.png", write_chest(folder / "in/good.dcm", 1))
    write_png(folder / "labels/cut.png", write_chest(folder / "in/cut.dcm", 3, lambda it: it[:85])[:85])
    (folder / "in/=broken.dcm").write_bytes(b"no DICOM")
    medtta.adapt(folder / "in", folder / "run", **OPTIONS)
    return folder


@pytest.fixture
def run(made, tmp_path):
    shutil.copytree(made, tmp_path, dirs_exist_ok=True)
    return medtta.adapt(tmp_path / "in", tmp_path / "run", **OPTIONS).path


def again(run, **options):
    return medtta.adapt(run.parent / "in", run, **OPTIONS | options)


def names(folder):
    return sorted(path.name for path in folder.glob("*"))


def every_format(run, file):
    seg = pydicom.dcmread(run / f"masks/{file}.seg.dcm")
    masks = np.asarray(Image.open(run / f"masks/{file}.png")), nibabel.load(run / f"masks/{file}.nii.gz").get_fdata().T
    numbers = np.asarray(Image.open(run / f"labelmaps/{file}.png"))
    return seg, [masks[0] > 0, masks[1] > 0, seg.pixel_array[:2].any(0), np.isin(numbers, [1, 2])]


def test_masks_holds_exactly_what_is_approved_and_undo_puts_everything_back(run):
    scores, before = medtta.evaluate(run, labels=run.parent / "labels").files, outputs(run)
    medtta.decide(run, "cut.dcm", "accept", comment="=1+1, fine", reviewer="A. Reader")
    medtta.decide(run, run.parent / "in/good.dcm", "reject")
    medtta.decide(run, "=broken.dcm", "reject")
    for _ in range(2):
        assert names(run / "masks") == ["cut.dcm.nii.gz", "cut.dcm.png", "cut.dcm.seg.dcm"]
        assert names(run / "labelmaps") == names(run / "probabilities") == ["cut.dcm.png"]
        table = [(it["status"], it["review"], it["mask"]) for it in rows(run / "results.csv")]
        assert table == [
            ("failed", "rejected", ""),
            ("abstained", "accepted", "masks/cut.dcm.png"),
            ("accepted", "rejected", "before_review/masks/good.dcm.png"),
        ]
        assert medtta.flagged(run) == rows(run / "flagged.csv") == []
        assert medtta.evaluate(run, labels=run.parent / "labels").files == scores
        again(run)
    seg = every_format(run, "cut.dcm")[0]
    assert "checked by a person" in seg.SeriesDescription and "ABSTAINED" not in str(seg)
    assert next((it["reviewer"], it["comment"]) for it in rows(run / "reviews.csv")) == ("A. Reader", "'=1+1, fine")

    for file in ("cut.dcm", "good.dcm", "=broken.dcm"):
        medtta.decide(run, file, "undo")
    assert outputs(run) == before and not (run / "set_aside").exists()


def test_a_correction_reaches_every_format_and_the_models_own_is_still_what_is_scored(run, cli):
    scores, (first, (lungs, *_)) = (
        medtta.evaluate(run, labels=run.parent / "labels").files,
        every_format(run, "good.dcm"),
    )
    lungs[60:70], lungs[100:110, 20:108] = False, True
    write_png(run.parent / "edited.png", lungs)
    assert cli("decide", run, "good.dcm", "accept", "--mask", run.parent / "edited.png").returncode == 0
    for options in ({}, {"min_confidence": 0.999}, {}):
        assert by_file(again(run, **options))["good.dcm"].review == "corrected"
        seg, masks = every_format(run, "good.dcm")
        assert all(
            np.array_equal(mask, lungs) for mask in [*masks, np.asarray(Image.open(run / "corrected/good.dcm.png")) > 0]
        )
    assert (seg.ContentLabel, seg.SegmentSequence[0].SegmentAlgorithmType) == ("CORRECTED", "SEMIAUTOMATIC")
    assert seg.SOPInstanceUID != first.SOPInstanceUID and seg.pixel_array[2].any()
    assert medtta.evaluate(run, labels=run.parent / "labels").files == scores


@pytest.mark.parametrize("is_given", [True, False])
def test_a_mask_that_was_edited_in_place_is_the_correction(run, is_given):
    lungs = every_format(run, "good.dcm")[1][0]
    lungs[60:70] = False
    write_png(run / "masks/good.dcm.png", lungs)
    assert (
        medtta.decide(run, "good.dcm", "accept", mask=run / "masks/good.dcm.png" if is_given else None).review
        == "corrected"
    )
    assert all(np.array_equal(mask, lungs) for mask in every_format(run, "good.dcm")[1])


def test_a_decision_lapses_when_its_radiograph_changes_and_returns_with_it(run):
    medtta.decide(run, "cut.dcm", "accept", mask=run.parent / "labels/cut.png")
    original = (run.parent / "in/cut.dcm").read_bytes()
    write_chest(run.parent / "in/cut.dcm", 4, lambda it: it[:85])
    with pytest.raises(medtta.MedttaError, match="has changed"):
        medtta.decide(run, "cut.dcm", "accept")
    changed = again(run)
    assert "lapsed" in by_file(changed)["cut.dcm"].note and "lapsed" in changed.notes[0]
    assert "cut.dcm" in [it.file for it in changed.flagged] and not [*run.glob("masks/cut*"), *run.glob("corrected/*")]
    (run.parent / "in/cut.dcm").write_bytes(original)
    assert by_file(again(run))["cut.dcm"].review == "corrected" and len([*run.glob("masks/cut*")]) == 3


@pytest.mark.parametrize("seed", range(3))
def test_a_crash_at_any_step_loses_nothing(run, monkeypatch, seed):
    rng, before = random.Random(seed), outputs(run)
    for _ in range(8):
        steps = iter(range(rng.randrange(40)))

        def failing(step, steps=steps):
            return lambda *given, **named: step(*given, **named) if next(steps, None) is not None else 1 / 0

        with monkeypatch.context() as patch:
            for module, name in ((views, "_change"), (views, "write_atomically"), (database.Database, "for_each")):
                patch.setattr(module, name, failing(getattr(module, name)))
            verb, mask = rng.choice([("accept", None), ("reject", None), ("accept", run.parent / "labels/good.png")])
            with pytest.raises(ZeroDivisionError):
                medtta.decide(run, "good.dcm", verb, mask=mask)
                raise ZeroDivisionError
    review = medtta.decide(run, "good.dcm", "comment", comment="back again").review
    assert len([*run.glob("masks/good*")]) == (0 if review == "rejected" else 3)
    *decided, _ = rows(run / "reviews.csv")
    assert decided and {it["reviewer"] for it in decided} == {getpass.getuser()}  # No half-done change was a person's.
    for _ in decided:
        medtta.decide(run, "good.dcm", "undo")
    assert outputs(run) == before and not (run / "set_aside").exists()


@pytest.mark.parametrize("saved", ["sorted", "cp1252", "damaged", "deleted"])
def test_nothing_that_is_done_to_reviews_csv_changes_a_decision(run, saved):
    medtta.decide(run, "cut.dcm", "accept", comment='déjà vu; two\nlines, "quoted"')
    medtta.decide(run, "good.dcm", "accept")
    medtta.decide(run, "good.dcm", "reject")
    table = rows(run / "reviews.csv")
    with (run / "reviews.csv").open("w", newline="", encoding="cp1252" if saved == "cp1252" else "utf-8") as file:
        lines = [table[0], *(it.values() for it in table[:: -1 if saved == "sorted" else 1])]
        csv.writer(file).writerows([["something else"]] if saved == "damaged" else lines)
    theirs = (run / "reviews.csv").read_bytes()
    if saved == "deleted":
        (run / "reviews.csv").unlink()
    medtta.decide(run, "=broken.dcm", "reject")
    assert [it.review for it in again(run).results] == ["rejected", "accepted", "rejected"]
    assert rows(run / "reviews.csv")[:3] == table and len([*run.glob("masks/*")]) == 3
    assert saved == "deleted" or (run / "set_aside/reviews.csv").read_bytes() == theirs


def test_a_correction_stands_through_later_decisions_until_it_is_undone(run):
    own = every_format(run, "good.dcm")[1][0]
    lungs = own.copy()
    lungs[60:70] = False
    write_png(run.parent / "edited.png", lungs)
    medtta.decide(run, "good.dcm", "accept", mask=run.parent / "edited.png")
    assert [medtta.decide(run, "good.dcm", it).review for it in ("accept", "reject", "accept")] == [
        "corrected",
        "rejected",
        "corrected",
    ]
    assert all(np.array_equal(mask, lungs) for mask in every_format(run, "good.dcm")[1])
    assert [medtta.decide(run, "good.dcm", "undo").review for _ in range(3)][
        -1
    ] == ""  # The second acceptance was none.
    assert np.array_equal(every_format(run, "good.dcm")[1][0], own)


def recompress(path):
    dataset = pydicom.dcmread(path)
    dataset.compress(pydicom.uid.RLELossless)
    dataset.save_as(path)


@pytest.mark.parametrize("change", [lambda _: None, retag, recompress])
def test_decisions_follow_their_pictures_through_new_names_and_headers(run, change):
    medtta.decide(run, "good.dcm", "reject")
    medtta.decide(run, "cut.dcm", "accept")
    (run.parent / "in/ward").mkdir()
    for old, new in (("good.dcm", "ward/renamed"), ("cut.dcm", "good.dcm")):
        change((run.parent / "in" / old).rename(run.parent / "in" / new))
    found = by_file(again(run))
    assert [(found[it].review, found[it].note) for it in ("ward/renamed", "good.dcm")] == [
        ("rejected", ""),
        ("accepted", ""),
    ]
    assert names(run / "masks") == ["good.dcm.nii.gz", "good.dcm.png", "good.dcm.seg.dcm"]
    assert np.asarray(Image.open(run / "masks/good.dcm.png")).shape[0] == 85


def test_a_film_that_is_stored_mirrored_has_its_sides_named_rightly_also_in_a_correction(tmp_path):
    lungs = np.fliplr(write_chest(tmp_path / "in/mirrored.dcm", 1, np.fliplr, PatientOrientation=["R", "F"]))
    write_png(tmp_path / "corrected.png", ndimage.binary_dilation(lungs, iterations=3))
    assert medtta.adapt(tmp_path / "in", tmp_path / "run", **OPTIONS).results[0].note == ""
    for _ in range(2):
        seg = pydicom.dcmread(tmp_path / "run/masks/mirrored.dcm.seg.dcm")
        numbers = np.asarray(Image.open(tmp_path / "run/labelmaps/mirrored.dcm.png"))
        assert [it.SegmentLabel for it in seg.SegmentSequence[:2]] == ["Right lung", "Left lung"]
        for right, left in (seg.pixel_array[:2], (numbers == 1, numbers == 2)):
            assert np.nonzero(left)[1].max() < 66 and np.nonzero(right)[1].min() > 62
        medtta.decide(tmp_path / "run", "mirrored.dcm", "accept", mask=tmp_path / "corrected.png")


def test_what_cant_be_decided_says_why_and_records_nothing(run):
    write_png(run.parent / "flipped.png", every_format(run, "good.dcm")[1][0][::-1])
    for file, verb, mask, message in [
        ("absent.dcm", "accept", None, "names no file"),
        ("good.dcm", "approve", None, "must be accept"),
        ("good.dcm", "undo", None, "no decision to undo"),
        ("=broken.dcm", "accept", None, "has no mask"),
        ("good.dcm", "accept", run.parent / "labels/cut.png", "cut.png"),
        ("good.dcm", "accept", run.parent / "flipped.png", "wrong way round"),
    ]:
        with pytest.raises(medtta.MedttaError, match=message):
            medtta.decide(run, file, verb, mask=mask)
    assert not (run / "reviews.csv").exists()


def test_a_file_whose_name_is_not_utf_8_can_be_decided(tmp_path):
    write_chest(tmp_path / "in" / (name := os.fsdecode(b"caf\xe9.dcm")), 1)
    medtta.adapt(tmp_path / "in", tmp_path / "run")
    medtta.decide(tmp_path / "run", name, "reject")
    assert medtta.adapt(tmp_path / "in", tmp_path / "run").results[0].review == "rejected"
    assert names(tmp_path / "run/masks") == []


def test_the_same_decision_twice_is_logged_once(run):
    for verb, mask in [("accept", None), ("accept", run.parent / "labels/cut.png"), ("reject", None)]:
        for _ in range(2):
            medtta.decide(run, "cut.dcm", verb, mask=mask)
    medtta.decide(run, "cut.dcm", "reject", comment="too short")
    assert [it["decision"] for it in rows(run / "reviews.csv")] == ["accepted", "corrected", "rejected", "commented"]


def test_the_runs_own_label_map_corrects_each_class_as_it_is(run):
    numbers = np.array(Image.open(run / "labelmaps/good.dcm.png"))
    numbers[60:100, 70:] *= numbers[60:100, 70:] != 2
    numbers[60:100, 70:110] = 3  # A heart that shapes alone would take for a lung
    Image.fromarray(numbers).save(run.parent / "edited.png")
    medtta.decide(run, "good.dcm", "accept", mask=run.parent / "edited.png")
    seg, masks = every_format(run, "good.dcm")
    assert np.array_equal(np.asarray(Image.open(run / "labelmaps/good.dcm.png")), numbers)
    assert np.array_equal(seg.pixel_array[2], numbers == 3) and all(
        np.array_equal(it, np.isin(numbers, [1, 2])) for it in masks
    )
    assert rows(run / "reviews.csv")[0]["comment"] == "(left lung, heart corrected)"


def test_a_script_accepts_or_rejects_some_classes(run, cli):
    def shown():
        return np.unique(Image.open(run / "labelmaps/good.dcm.png")).tolist()

    assert cli("decide", run, "good.dcm", "reject", "--classes", "Heart").returncode == 0 and shown() == [0, 1, 2]
    assert rows(run / "results.csv")[-1]["review heart"] == "rejected" and (run / "masks/good.dcm.png").exists()
    assert "right lung, left lung" in medtta.decide(run, "good.dcm", "accept", classes="heart").note and shown() == [
        0,
        3,
    ]
    assert medtta.decide(run, "good.dcm", "reject", classes="heart").review == "rejected"
    with pytest.raises(medtta.MedttaError, match="liver"):
        medtta.decide(run, "good.dcm", "reject", classes="liver")
