"""A trained nnU-Net v2 folder as the model. nnunet/make.py made the folders, and the masks of nnU-Net's predictor."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import SimpleITK
from helpers import dice, mask_of, run_in_monai, write_png
from nnunet.make import phantom
from PIL import Image

import medtta

FIXTURES = Path(__file__).parent / "nnunet"
PLAIN = FIXTURES / "labels/model"


def values(path):
    return SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(path)).squeeze()


@pytest.mark.parametrize(
    ("name", "other"), [("labels", "trachea"), pytest.param("regions", "opacity", marks=pytest.mark.stress)]
)
def test_gives_the_masks_of_its_own_predictor(tmp_path, name, other):
    run = medtta.adapt(FIXTURES / name / "images", tmp_path / "run", model=FIXTURES / name / "model", method="none")
    numbers = {it: int(number) for number, it in json.loads((run.path / "run.json").read_text())["classes"].items()}
    ours = np.concatenate(
        [values(run.path / it.labelmap).ravel() for it in sorted(run.results, key=lambda it: it.file)]
    )
    theirs = np.concatenate([values(it).ravel() for it in sorted(FIXTURES.glob(f"{name}/predicted/*"))])
    assert len(run.results) == 4 and (theirs == 1).sum() > 200
    assert dice(ours == numbers["lung"], theirs == 2) > 0.99 and dice(ours == numbers[other], theirs == 1) > 0.99


def test_a_far_larger_picture_is_shown_at_the_size_of_the_training_set(tmp_path):
    picture, label = phantom("labels", 201, (900, 900))
    Image.fromarray(picture).save(tmp_path / "a.png")
    assert dice(medtta.segment(tmp_path / "a.png", model=PLAIN, config={"method": "none"}).mask, label == 2) > 0.9


def test_one_fold_or_checkpoint_can_be_given_or_the_datasets_folder(tmp_path):
    shutil.copytree(PLAIN, tmp_path / "nnUNetTrainer__nnUNetPlans__2d")
    given = [PLAIN, tmp_path, PLAIN / "fold_1", PLAIN / "fold_1/checkpoint_final.pth", PLAIN / "fold_0"]
    hashes = [medtta.load_model(it).hash for it in given]
    assert [hashes.index(it) for it in hashes] == [0, 0, 2, 2, 4]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("unet.PlainConvUNet", "primus.Primus", "is a Primus.*export it to ONNX"),
        ('"patch_size": [', '"patch_size": [8,', "only 2D"),
        ("ZScoreNormalization", "Mine", "doesn't know nnU-Net's Mine; set model.size"),
    ],
)
def test_plans_that_cant_be_followed_are_named(tmp_path, old, new, message):
    plans = shutil.copytree(PLAIN, tmp_path / "model") / "plans.json"
    plans.write_text(plans.read_text().replace(old, new))
    with pytest.raises(medtta.MedttaError, match=message):
        medtta.load_model(tmp_path / "model")


@pytest.mark.stress
def test_it_is_adapted_and_exported(tmp_path):
    labels = {}
    for seed in range(6):
        picture, label = phantom("labels", 300 + 3 * seed, (96, 96))
        write_png(tmp_path / f"in/{seed}.png", (picture / 255) ** 0.25)
        labels[f"{seed}.png"] = label == 2

    def score(name, model, method):
        run = medtta.adapt(
            tmp_path / "in", tmp_path / name, model=model, method=method, config={"auto": {"input_steps": 8}}
        )
        return np.mean([dice(mask_of(run, file), it) for file, it in labels.items()])

    before, after = score("none", PLAIN, "none"), score("auto", PLAIN, "auto")
    assert after > max(before, 0.9) and score("tent", PLAIN, "tent") > before - 0.005
    made = medtta.export(tmp_path / "auto", scanner="in", out=tmp_path / "bundle", steps=30, onnx=True)
    assert score("exported", made.path, "none") > before - 0.005
    assert (
        dice(run_in_monai(made.path, tmp_path / "in", tmp_path / "masks")["0.png"] == 2, labels["0.png"])
        > before - 0.05
    )
