import itertools
import re

import numpy as np
import pytest
import safetensors.torch
import torch
import yaml
from helpers import ROOT, SHAPE, dice, write_chest, write_export, write_png

import medtta
from medtta.imaging.phantoms import chest
from medtta.training.recipe import Recipe

RECIPE = {
    "network": {"_target_": "medtta.TIGUNetPlusPlus", "channels": [8, 8, 16]},
    "size": 64,
    "epochs": 14,
    "itta_epochs": 1,
    "batch_size": 2,
    "learning_rate": 0.02,
    "strong_augmentation": False,
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    export = write_export(tmp_path_factory.mktemp("training"), ["A"], 10)
    return {"images": export / "dicom", "labels": export / "labels"}


def test_trains_a_bundle_that_adapt_takes(data, tmp_path, cli):
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(RECIPE))
    done = cli(
        "train",
        "--config",
        tmp_path / "recipe.yaml",
        "--images",
        data["images"],
        "--labels",
        data["labels"],
        "--out",
        tmp_path / "model",
    )
    assert "Chose epoch 15" in done.stdout
    run = medtta.adapt(data["images"], tmp_path / "run", model=tmp_path / "model", method="itta")
    assert "with the model's learned loss" in run.scanners[0].account
    assert medtta.evaluate(run.path, labels=data["labels"]).overall.dice > 0.85


def test_a_resumed_training_equals_an_unbroken_one(data, tmp_path):
    def stop(epoch):
        raise KeyboardInterrupt

    recipe = RECIPE | {"epochs": 2, "strong_augmentation": True}
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            medtta.train(recipe, out=tmp_path / "resumed", on_epoch=stop, **data)
        torch.rand(1)
    resumed, unbroken = (medtta.train(recipe, out=tmp_path / name, **data) for name in ("resumed", "unbroken"))
    assert resumed.history == unbroken.history
    assert medtta.load_model(resumed.model).hash == medtta.load_model(unbroken.model).hash
    with pytest.raises(medtta.MedttaError, match="another recipe"):
        medtta.train(RECIPE, out=tmp_path / "resumed", **data)


def test_a_radiograph_without_a_label_is_an_error(export, tmp_path):
    (export / "labels/B1.png").unlink()
    with pytest.raises(medtta.MedttaError, match=r"B1\.dcm"):
        medtta.train(RECIPE, images=export / "dicom", labels=export / "labels", out=tmp_path / "model")


def test_the_committed_recipes_load():
    assert {Recipe.load(path).size for path in ROOT.glob("configs/train_*.yaml")} == {128, 160, 224, 256}


def test_the_shipped_recipe_takes_its_sets_as_they_are_laid_out(tmp_path):
    rows, columns = np.indices(SHAPE)
    heart = (abs(rows - 0.6 * SHAPE[0]) < 15) & (abs(columns - 70) < 15)
    for name, seed in itertools.product(("wingspan", "guangzhou"), range(3)):
        lungs = write_chest(tmp_path / f"{name}/images/{seed}.dcm", seed)
        sides = {"right_lung": lungs & (columns < 64), "left_lung": lungs & (columns >= 64)}
        for folder, mask in (sides | {"masks": lungs, "heart": heart, "ignore": heart}).items():
            write_png(tmp_path / f"{name}/{folder}/{seed}.png", mask)
    recipe = yaml.safe_load((ROOT / "configs/train_reference.yaml").read_text())
    recipe |= {"sets": recipe["sets"][:2], "pretrained": None, "size": 64, "epochs": 2, "itta_epochs": 0}
    first, second = medtta.train(recipe, data=tmp_path, out=tmp_path / "model").history
    assert second.loss < first.loss


@pytest.mark.stress
def test_several_classes_partly_labelled_sets_and_a_teacher(tmp_path, cli):
    columns = np.arange(SHAPE[1])
    for seed in range(18):
        name = ("full", "partial", "bare")[seed % 3]
        lungs = write_chest(tmp_path / f"{name}/images/{seed}.dcm", seed)
        for folder, mask in {"right": lungs & (columns < 64), "left": lungs & (columns >= 64)}.items():
            write_png(tmp_path / f"{name}/{folder}/{seed}.png", mask | (name == "partial") & (columns < 20))
        write_png(tmp_path / f"{name}/wrong/{seed}.png", np.broadcast_to(columns < 22, SHAPE))
    sets = [
        {
            "images": "full/images",
            "labels": {"right lung": {"masks": "full/right"}, "left lung": {"masks": "full/left"}},
        },
        {"images": "partial/images", "labels": {"right lung": {"masks": "partial/right", "ignore": "partial/wrong"}}},
    ]
    recipe = RECIPE | {"classes": {"right lung": 1, "left lung": 1}, "sets": sets, "epochs": 20, "itta_epochs": 0}
    medtta.train(recipe, data=tmp_path, out=tmp_path / "teacher")

    again = recipe | {"start": str(tmp_path / "teacher"), "epochs": 1, "learning_rate": 1e-5}
    again["sets"] = [sets[0], {"images": "bare/images", "teachers": [str(tmp_path / "teacher")]}]
    assert medtta.train(again, data=tmp_path, out=tmp_path / "again").chosen.dice > 0.8

    recipe["sets"] = [sets[0] | {"repeats": 0.01}, {"images": "bare/images", "repeats": 2}]
    recipe["network"] = RECIPE["network"] | {"out_channels": 3}
    with pytest.raises(medtta.MedttaError, match="needs a teacher"):
        medtta.train(recipe, data=tmp_path, out=tmp_path / "student")
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe, sort_keys=False))
    cli("train", "--config=recipe.yaml", "--data=.", "--teacher=teacher", "--out=student", cwd=tmp_path)

    student, (picture, lungs) = medtta.load_model(tmp_path / "student"), chest(99, (64, 64))
    classes = student.network(student.preprocessing(255 * picture)[0][None])[0].argmax(0).numpy()
    assert student.classes.lungs == (1, 2) and dice(classes > 0, lungs) > 0.85
    assert dice(classes == 1, lungs & (np.arange(64) < 32)) > 0.8


def test_a_pretrained_encoder_is_loaded_and_trained_at_its_own_rate(data, tmp_path):
    network = {"_target_": "medtta.TIGUNetPlusPlus", "encoder": "convnext_atto", "channels": [8, 8, 8, 8]}
    ours = medtta.load_model().network.network.encoder.state_dict()
    as_on_the_hub = {
        re.sub(r"(fc\d)", r"mlp.\1", f"stages.{name}").replace("stages.0.downsample", "stem"): value.contiguous()
        for name, value in ours.items()
    }
    as_on_the_hub["stem.0.weight"] = as_on_the_hub["stem.0.weight"].repeat(1, 3, 1, 1) / 3
    safetensors.torch.save_file(as_on_the_hub, tmp_path / "encoder.safetensors")
    recipe = RECIPE | {"network": network, "pretrained": str(tmp_path / "encoder.safetensors"), "epochs": 1}
    trained = medtta.train(
        recipe | {"pretrained_learning_rate": 1e-6, "itta_epochs": 0}, out=tmp_path / "model", **data
    )
    found = medtta.load_model(trained.model).network.network.encoder.state_dict()
    assert 0 < max((found[name] - value).abs().max() for name, value in ours.items()) < 1e-4
