import pytest
import torch
import yaml
from helpers import ROOT, write_export

import medtta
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
    assert {Recipe.load(path).size for path in ROOT.glob("configs/train_*.yaml")} == {128, 256}
