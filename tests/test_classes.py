"""A model of right lung, left lung and heart."""

import json
import shutil
import subprocess

import numpy as np
import pydicom
import pytest
import torch
from helpers import by_file, mask_of, program, rows, write_chest
from PIL import Image

import medtta
from medtta.anatomy.names import kind_of, names_lung
from medtta.imaging.labelmaps import as_labelmap, with_other_lungs
from medtta.imaging.turns import Turn
from medtta.io.seg_codes import describe_segment

NAMES = ["right lung", "left lung", "heart"]


def picture(path):
    return np.asarray(Image.open(path))


def save(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(values.astype(np.uint8)).save(path)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classes")
    write_chest(folder / "in/a.dcm", 1)
    write_chest(folder / "in/mirrored.dcm", 2, np.fliplr)
    write_chest(folder / "in/cut.dcm", 3, lambda it: it[:85])
    return medtta.adapt(folder / "in", folder / "run", model="anatomy", format="png,seg")


def test_the_classes_reach_the_label_map_and_the_seg_and_masks_stay_the_lungs(made):
    results = by_file(made)
    assert json.loads((made.path / "run.json").read_text())["classes"] == dict(zip("123", NAMES, strict=True))
    assert (results["a.dcm"].labelmap, results["cut.dcm"].labelmap) == (
        "labelmaps/a.dcm.png",
        "abstained_labelmaps/cut.dcm.png",
    )
    numbers, seg = picture(made.path / "labelmaps/a.dcm.png"), pydicom.dcmread(made.path / "masks/a.dcm.seg.dcm")
    assert np.array_equal(np.isin(numbers, [1, 2]), mask_of(made, "a.dcm"))
    right, heart, left = (np.nonzero(numbers == it)[1].mean() for it in (1, 3, 2))
    assert right < heart < left
    assert np.array_equal(seg.pixel_array > 0, [numbers == it for it in (1, 2, 3)])
    assert [it.SegmentedPropertyTypeCodeSequence[0].CodeValue for it in seg.SegmentSequence] == [
        "3341006",
        "44029006",
        "80891009",
    ]
    checked = subprocess.run([program("dciodvfy"), made.path / "masks/a.dcm.seg.dcm"], capture_output=True, text=True)
    assert "Error" not in checked.stderr, checked.stderr


def test_a_heart_on_the_wrong_side_is_noted(made):
    assert ["can't be trusted" in it.note for it in made.results] == [False, False, True]
    assert "sides unsure" in pydicom.dcmread(made.path / "masks/mirrored.dcm.seg.dcm").SeriesDescription


@pytest.mark.parametrize("method", ["none", "input", "adabn", "tent", "sar", "itta"])
def test_every_method_keeps_them(made, method):
    found = medtta.segment(made.path.parent / "in/a.dcm", model="anatomy", config={"method": method})
    assert found.classes == dict(enumerate(NAMES, 1))
    assert (found.labelmap == picture(made.path / "labelmaps/a.dcm.png")).mean() > 0.95 and (found.labelmap == 3).any()


@pytest.mark.parametrize("layout", ["numbers", "greys", "folders", "seg"])
def test_evaluate_scores_each_class(made, tmp_path, layout):
    run, numbers = shutil.copytree(made.path, tmp_path / "run"), picture(made.path / "labelmaps/a.dcm.png")
    labels = tmp_path / "labels"
    if layout == "seg":
        labels.mkdir()
        shutil.copy(run / "masks/a.dcm.seg.dcm", labels)
    elif layout == "folders":
        for number, name in enumerate(["RightLung", "left_lung", "heart"], 1):
            save(labels / name / "a.png", 255 * (numbers == number))
    else:
        save(labels / "a.png", numbers * (85 if layout == "greys" else 1))
    assert medtta.evaluate(run, labels=labels).overall.classes == dict.fromkeys(NAMES, 1.0)
    assert rows(run / "evaluation.csv")[0]["dice heart"] == "1.0"


def test_exchanged_sides_show_and_another_numbering_is_reported(made, tmp_path):
    run, numbers = shutil.copytree(made.path, tmp_path / "run"), picture(made.path / "labelmaps/a.dcm.png")
    save(tmp_path / "swapped/a.png", np.array([0, 2, 1, 3])[numbers])
    assert list(medtta.evaluate(run, labels=tmp_path / "swapped").overall.classes.values()) == [0, 0, 1]
    save(tmp_path / "heart first/a.png", np.array([0, 2, 3, 1])[numbers])
    evaluation = medtta.evaluate(run, labels=tmp_path / "heart first")
    assert (evaluation.overall.dice, evaluation.overall.classes) == (1, {})
    assert any("not numbered in the order" in it.detail for it in evaluation.problems)


def test_scanner_dice_goes_class_by_class():
    truth = torch.zeros(1, 1, 8, 8)
    truth[..., 2:6, 1:3], truth[..., 2:6, 5:7], truth[..., 4:6, 3:5] = 1, 2, 3
    predicted = torch.nn.functional.one_hot(truth[:, 0].long()).movedim(-1, 1).float()
    predicted[0, 3, 4] = 0
    metric = medtta.ScannerDice(lung_channels=[1, 2])
    metric(predicted, truth, scanners=["A"])
    assert metric.aggregate() == {"A": 1} and metric.by_class() == {"A": {1: 1, 2: 1, 3: pytest.approx(2 / 3)}}


def test_train_takes_label_maps(made, tmp_path):
    for result in made.results:
        save(tmp_path / "labels" / f"{result.file}.png", picture(made.path / result.labelmap))
    network = {
        "_target_": "UNet",
        "spatial_dims": 2,
        "in_channels": 1,
        "out_channels": 4,
        "channels": [8, 16],
        "strides": [2],
    }
    recipe = {"network": network, "guide": False, "size": 32, "epochs": 40, "learning_rate": 0.03}
    recipe |= {"classes": dict.fromkeys(NAMES, 1), "strong_augmentation": False}
    folders = {"images": made.path.parent / "in", "labels": tmp_path / "labels"}
    trained = medtta.train(
        recipe, **folders, val_images=folders["images"], val_labels=folders["labels"], out=tmp_path / "model"
    )
    assert [it.name for it in medtta.load_model(trained.model).structures] == NAMES and trained.chosen.dice > 0.4


@pytest.mark.parametrize(
    ("name", "is_lung", "meaning", "side"),
    [
        ("Lungs", True, "Lung", None),
        ("left_clavicle", False, "Clavicle", "Left"),
        ("heart\\valve" * 9, False, "Tissue", None),
    ],
)
def test_a_segment_is_coded_only_as_far_as_its_name_tells(name, is_lung, meaning, side):
    (code,) = (segment := describe_segment(1, name, is_lung)).SegmentedPropertyTypeCodeSequence
    assert code.CodeMeaning == meaning and len(segment.SegmentLabel) <= 40
    assert [it.CodeMeaning for it in code.get("SegmentedPropertyTypeModifierCodeSequence", [])] == [side] * bool(side)


def test_a_lung_that_a_person_adds_gets_its_own_side_and_overlaps_show_the_smaller_class():
    right, left, bone = (np.zeros((40, 40), bool) for _ in range(3))
    right[5:30, 4:16], left[5:30, 24:36], bone[6:8, 2:18] = True, True, True
    found = with_other_lungs([left & False, right, bone], {0: "left lung", 1: "right lung"}, right | left, Turn())
    assert np.array_equal(found, [left, right, bone]) and (as_labelmap(found)[bone] == 3).all()


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("lung", ["Lungs", "left_lung", "RightLung", "lung fields", "lung including behind the heart", "Pulmo dexter"]),
        ("heart", ["Heart", "cardiac silhouette"]),
        ("anatomy", ["Hilus Pulmonis", "left clavicle", "rib 7", "pulmonary artery", "left ventricle"]),
        ("finding", ["lung nodule", "Pneumothorax", "pleural_effusion", "lung opacity", "COVID-19 infection"]),
        ("unknown", ["lung boundary", "non-lung", "class 2"]),
    ],
)
def test_a_name_counts_as_lung_only_if_it_is_one(kind, names):
    assert [kind_of(name) for name in names] == [kind] * len(names)
    assert kind == "unknown" or all(names_lung(name) == (kind == "lung") for name in names)
