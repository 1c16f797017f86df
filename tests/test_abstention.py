import re

import numpy as np
import pydicom
import pytest
import torch
from helpers import SHAPE, by_file, dice, mask_of, rows, write_chest
from PIL import Image
from scipy import ndimage

import medtta
from medtta.imaging.phantoms import chest, lateral_chest, limb
from shipping.other_views import axial_ct, mammogram

ODD = {
    "blank": np.zeros_like,
    "grey": lambda it: 0 * it + 0.5,
    "noise": lambda it: np.random.default_rng(0).random(it.shape),
    "blobs": lambda it: 0.5 + 8 * ndimage.gaussian_filter(np.random.default_rng(0).normal(size=it.shape), 12),
    "limb": lambda it: limb(0, SHAPE),
    "lateral": lambda it: lateral_chest(0, SHAPE),
    "slice": lambda it: axial_ct(0, SHAPE),
    "breast": lambda it: mammogram(0, SHAPE),
    "turned limb": lambda it: 1 - limb(1, SHAPE).T,
    "half": lambda it: it[:, :64],
}


@pytest.mark.parametrize("method", ["auto", "tent"])
def test_never_accepts_what_is_no_frontal_chest(tmp_path, method):
    for name, look in ODD.items():
        write_chest(tmp_path / "in" / name, 1, look, ViewPosition="PA", BodyPartExamined="CHEST")
    run = medtta.adapt(tmp_path / "in", tmp_path / "run", method=method, state=tmp_path / "state")
    assert {(result.status, result.confidence) for result in run.results} == {("abstained", 0)}
    assert not (run.path / "masks").exists()
    assert run.scanners[0].warnings == ["None of its pictures looks like a frontal chest."]
    assert medtta.list_state(tmp_path / "state")[0].radiographs == 0


def test_a_study_is_flagged_for_its_frontal_radiographs_only(tmp_path):
    folder = tmp_path / "in"
    write_chest(folder / "1 frontal", 1, StudyInstanceUID="1.1")
    write_chest(folder / "1 lateral", 1, ODD["lateral"], StudyInstanceUID="1.1", ViewPosition="LL")
    write_chest(folder / "2 good", 2, StudyInstanceUID="1.2")
    write_chest(folder / "2 bad", 3, ODD["limb"], StudyInstanceUID="1.2")
    write_chest(folder / "2 worse", 4, np.zeros_like, StudyInstanceUID="1.2")
    write_chest(folder / "3 cut", 5, StudyInstanceUID="1.3")
    write_chest(folder / "4 mislabelled", 6, StudyInstanceUID="1.4", ViewPosition="LL", BodyPartExamined="HAND")
    (folder / "3 cut").write_bytes((folder / "3 cut").read_bytes()[:9000])
    run = medtta.adapt(folder, tmp_path / "run")
    assert [(flag.study_uid, flag.status, flag.radiographs) for flag in medtta.flagged(run.path)] == [
        ("1.3", "failed", 1),
        ("1.2", "abstained", 2),
    ]
    assert [row["study_uid"] for row in rows(run.path / "flagged.csv")] == ["1.3", "1.2"]
    assert (by_file(run)["1 lateral"].status, by_file(run)["4 mislabelled"].status) == ("skipped", "accepted")


POSES = {
    "negative": (lambda it: 1 - it, lambda it: it, "a negative"),
    "left": (np.rot90, np.rot90, "rotated"),
    "right": (lambda it: np.rot90(it, 3), lambda it: np.rot90(it, 3), "rotated"),
    "transposed": (np.transpose, np.transpose, "transposed"),
    "flipped": (np.flipud, np.flipud, "upside down"),
    "half turn": (lambda it: np.rot90(it, 2), lambda it: np.rot90(it, 2), "upside down"),
    "both": (lambda it: 1 - it.T, np.transpose, "transposed and a negative"),
}


def test_a_turned_or_negative_chest_is_put_right_and_masked_on_its_own_grid(tmp_path):
    for name, (look, _, _) in POSES.items():
        lungs = write_chest(tmp_path / "in" / name, 1, look)
    run = medtta.adapt(tmp_path / "in", tmp_path / "run", format="png,seg")
    right_lung = lungs & (np.arange(SHAPE[1]) < SHAPE[1] // 2)
    for name, (_, move, said) in POSES.items():
        assert by_file(run)[name].status == "accepted" and said in by_file(run)[name].note
        assert dice(mask_of(run, name), move(lungs)) > 0.93
        assert dice(pydicom.dcmread(run.path / f"masks/{name}.seg.dcm").pixel_array[0] > 0, move(right_lung)) > 0.9


@pytest.mark.parametrize(
    ("look", "missing"),
    [
        (lambda it: it[:80], "the bases of both lungs"),
        (lambda it: np.pad(it[:80], ((0, 30), (0, 0))), "the bases of both lungs"),
        (lambda it: it[48:], "the apices of both lungs"),
        (lambda it: it[:, 34:], "the outer side of the right lung"),
    ],
)
def test_lungs_that_the_edge_cuts_off_are_flagged(tmp_path, look, missing):
    write_chest(tmp_path / "cut", 1, look)
    (result,) = medtta.adapt(tmp_path / "cut", tmp_path / "run").results
    assert result.status == "abstained" and f"cuts off {missing}" in result.reason


def test_a_costophrenic_tip_at_the_edge_is_no_reason_to_flag(tmp_path):
    lowest = np.flatnonzero(chest(1, SHAPE)[1].any(1))[-1]
    write_chest(tmp_path / "tip", 1, lambda it: it[: lowest - 1])
    assert medtta.adapt(tmp_path / "tip", tmp_path / "run").results[0].status == "accepted"


@pytest.mark.parametrize("lost", [-2, 2])
def test_an_edge_that_just_misses_or_grazes_a_lung_is_no_reason_to_flag(lost):
    picture, lungs = chest(1, (320, 256))
    assert medtta.segment(picture[:, np.flatnonzero(lungs.any(0))[0] + lost :]).accepted


def test_other_views_go_last_and_dont_count_against_their_scanner(tmp_path):
    for index in range(3):
        write_chest(tmp_path / f"in/good{index}", index)
        write_chest(tmp_path / f"in/a limb{index}", 10 + index, lambda _, seed=index: limb(seed, SHAPE))
    write_chest(tmp_path / "in/good3", 3)
    write_chest(tmp_path / "in/cut", 4, lambda it: it[:80])
    write_chest(tmp_path / "in/described", 1, ODD["lateral"], SeriesDescription="Thorax lat.")
    write_chest(tmp_path / "in/procedure", 2, ODD["lateral"], SeriesDescription="CHEST (PA and LAT)")
    write_chest(tmp_path / "in/misdescribed", 5, SeriesDescription="Chest LAT")
    run = medtta.adapt(tmp_path / "in", tmp_path / "run", config={"min_confidence": 0.8})
    assert [flag.file for flag in run.flagged] == ["cut", "a limb0", "a limb1", "a limb2", "procedure"]
    assert (by_file(run)["described"].status, by_file(run)["misdescribed"].status) == ("skipped", "accepted")
    assert run.scanners[0].warnings == [] and run.scanners[0].flagged_share == pytest.approx(1 / 6)


PICTURE, LUNGS = chest(3)
ROWS, COLUMNS = np.indices(LUNGS.shape)


def verdict(mask, sureness=12):
    logit = torch.from_numpy(np.where(mask, sureness, -sureness)).float()[None]
    return medtta.Abstain()(logit, torch.from_numpy(PICTURE)[None])


@pytest.mark.parametrize(
    ("mask", "reason"),
    [
        (LUNGS & (COLUMNS < 128), "only one lung found"),
        (LUNGS & False, "no lungs found"),
        (LUNGS | True, "implausibly large"),
        (LUNGS & (ROWS < 115), "lung that the mask misses"),
        (np.roll(LUNGS, 30, 0), "no lung in part of the mask"),
        (ndimage.binary_erosion(LUNGS, iterations=7), "lung that the mask misses"),
    ],
)
def test_a_model_sure_of_a_wrong_mask_is_not_believed(mask, reason):
    judged = verdict(mask)
    assert not judged["accepted"] and reason in judged["reason"]
    assert not judged["uncertain"].any()


def test_a_lung_that_is_half_hidden_is_flagged():
    effusion = ndimage.gaussian_filter(((COLUMNS < 128) & (ROWS > 112)).astype(float), 3)
    found = medtta.segment(np.maximum(PICTURE, 0.8 * PICTURE.max() * effusion))
    assert not found.accepted and "the right lung is far shorter" in found.reason


def test_a_right_mask_is_accepted_with_or_without_the_heart():
    with_heart = LUNGS | ((ROWS > 110) & (ROWS < 160) & (COLUMNS > 142) & (COLUMNS < 188))
    assert verdict(LUNGS)["accepted"] and verdict(with_heart)["accepted"]


def test_a_mask_across_the_mediastinum_is_not_believed():
    judged = verdict(LUNGS | ((ROWS > 60) & (ROWS < 165) & (abs(COLUMNS - 128) < 50)))
    assert not judged["accepted"] and "between the lungs" in judged["reason"]


@pytest.mark.parametrize(("side", "zone"), [(side, zone) for side in ("right", "left") for zone in range(3)])
def test_the_reason_names_the_place_that_is_wrong(side, zone):
    lung = LUNGS & ((COLUMNS < 128) == (side == "right"))
    edges = np.linspace(*np.flatnonzero(lung.any(1))[[0, -1]], 4)
    missed = lung & (edges[zone] <= ROWS) & (edges[zone + 1] >= ROWS) & (abs(COLUMNS - 128) < 68)
    judged = medtta.Abstain(min_confidence=0.99)(
        torch.from_numpy(np.where(LUNGS & ~missed, 9.0, -9.0))[None], torch.from_numpy(PICTURE)[None]
    )
    assert f"misses, at the {side} {('apex', 'middle zone', 'base')[zone]}" in judged["reason"]


def test_a_figure_just_under_the_threshold_reads_so():
    logit, picture = torch.from_numpy(np.where(LUNGS, 9.0, -9.0))[None], torch.from_numpy(PICTURE)[None]
    threshold = medtta.Abstain()(logit, picture)["confidence"] + 1e-6
    reason = medtta.Abstain(min_confidence=threshold)(logit, picture)["reason"]
    stated, limit = re.search(r"expected Dice (\S+) is under (\S+)", reason).groups()
    assert float(stated) < float(limit)


def test_the_abstention_mask_is_where_entropy_is_high(export, tmp_path):
    run = medtta.adapt(export / "dicom/A0.dcm", tmp_path / "run", probabilities=True)
    (result,) = run.results
    p = (np.asarray(Image.open(run.path / result.probabilities)) / 255).clip(1e-6, 1 - 1e-6)
    entropy = -(p * np.log(p) + (1 - p) * np.log(1 - p))
    uncertain = np.asarray(Image.open(run.path / result.abstention_mask)) > 0
    assert uncertain.any() and (uncertain != (entropy >= 0.4 * np.log(2))).sum() < 0.02 * uncertain.sum()
    assert result.reliable_ratio == pytest.approx(1 - uncertain.mean(), abs=0.005)
    assert result.mean_entropy == pytest.approx(entropy.mean(), abs=0.005)
