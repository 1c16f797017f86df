import numpy as np
import pytest
import torch
from helpers import SHAPE, by_file, rows, write_chest
from PIL import Image
from scipy import ndimage

import medtta
from medtta.imaging.phantoms import chest, lateral_chest, limb

ODD = {
    "blank": np.zeros_like,
    "grey": lambda it: 0 * it + 0.5,
    "noise": lambda it: np.random.default_rng(0).random(it.shape),
    "blobs": lambda it: 0.5 + 8 * ndimage.gaussian_filter(np.random.default_rng(0).normal(size=it.shape), 12),
    "limb": lambda it: limb(0, SHAPE),
    "lateral": lambda it: lateral_chest(0, SHAPE),
    "negative": lambda it: 1 - it,
    "left": np.rot90,
    "right": lambda it: np.rot90(it, 3),
    "upside down": np.flipud,
    "half": lambda it: it[:, :64],
}


@pytest.mark.parametrize("method", ["auto", "tent"])
def test_never_accepts_what_is_no_upright_frontal_chest(tmp_path, method):
    for name, look in ODD.items():
        write_chest(tmp_path / "in" / name, 1, look, ViewPosition="PA", BodyPartExamined="CHEST")
    run = medtta.adapt(tmp_path / "in", tmp_path / "run", method=method, state=tmp_path / "state")
    assert {(result.status, result.confidence) for result in run.results} == {("abstained", 0)}
    assert not (run.path / "masks").exists()
    assert "negative" in by_file(run)["negative"].reason and "rotated" in by_file(run)["left"].reason
    assert "low as a whole" in run.scanners[0].warnings[0]
    assert medtta.list_state(tmp_path / "state")[0].radiographs == 0


def test_a_study_is_flagged_for_its_frontal_radiographs_only(tmp_path):
    folder = tmp_path / "in"
    write_chest(folder / "1 frontal", 1, StudyInstanceUID="1.1")
    write_chest(folder / "1 lateral", 1, ODD["lateral"], StudyInstanceUID="1.1", ViewPosition="LL")
    write_chest(folder / "2 good", 2, StudyInstanceUID="1.2")
    write_chest(folder / "2 bad", 3, np.flipud, StudyInstanceUID="1.2")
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


def test_a_right_mask_is_accepted_with_or_without_the_heart():
    with_heart = LUNGS | ((ROWS > 110) & (ROWS < 160) & (abs(COLUMNS - 128) > 12) & (abs(COLUMNS - 128) < 60))
    assert verdict(LUNGS)["accepted"] and verdict(with_heart)["accepted"]


def test_the_reason_says_where_the_doubt_lies():
    sureness = np.where((ROWS > 125) & (ROWS < 190) & (COLUMNS > 140), 0.3, 12)
    assert "uncertain along the left base" in verdict(LUNGS & ~((ROWS > 125) & (COLUMNS > 128)), sureness)["reason"]


def test_the_abstention_mask_is_where_entropy_is_high(export, tmp_path):
    run = medtta.adapt(export / "dicom/A0.dcm", tmp_path / "run", probabilities=True)
    (result,) = run.results
    p = (np.asarray(Image.open(run.path / result.probabilities)) / 255).clip(1e-6, 1 - 1e-6)
    entropy = -(p * np.log(p) + (1 - p) * np.log(1 - p))
    uncertain = np.asarray(Image.open(run.path / result.abstention_mask)) > 0
    assert uncertain.any() and (uncertain != (entropy >= 0.4 * np.log(2))).sum() < 0.02 * uncertain.sum()
    assert result.reliable_ratio == pytest.approx(1 - uncertain.mean(), abs=0.005)
    assert result.mean_entropy == pytest.approx(entropy.mean(), abs=0.005)
