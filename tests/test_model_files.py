"""A model as a state dict, TorchScript or ONNX."""

import shutil

import numpy as np
import pytest
import torch
from helpers import SMALL, dice, mask_of, write_chest
from phantom_models import DESCRIBED, UNET, elsewhere

import medtta
from medtta.settings import ModelSettings

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Nothing to adapt")


@pytest.fixture(scope="module")
def files(source, tmp_path_factory):
    folder, example = tmp_path_factory.mktemp("files"), torch.zeros(1, 1, 64, 64)
    torch.save({"state_dict": source.state_dict()}, folder / "net.pth")
    torch.jit.trace(source, example).save(folder / "traced.pt")
    torch.onnx.export(source, (example,), folder / "net.onnx", dynamo=False)
    (folder / "mine.py").write_text(
        "from monai.networks.nets import UNet\n"
        "class Mine(UNet):\n    def __init__(self, classes):\n"
        f"        super().__init__(out_channels=classes, **{UNET})\n"
    )
    write_chest(folder / "chest.dcm", 60)
    return folder


def mask(files, model, **options):
    config = {"method": "none", "model": options.pop("described", {})}
    return medtta.segment(files / "chest.dcm", model=model, config=config, **options).mask


def test_every_format_gives_the_bundles_mask(files, bundle, source, tmp_path):
    own_class = DESCRIBED | {"network": {"_target_": f"{files / 'mine.py'}:Mine", "classes": 2}}
    only_script = shutil.copytree(bundle, tmp_path / "bundle")
    (only_script / "models/model.pt").unlink()
    shutil.copy(files / "traced.pt", only_script / "models/model.ts")
    script = torch.jit.load(files / "traced.pt")
    masks = [
        mask(files, files / "net.pth", described=DESCRIBED),
        mask(files, files / "net.pth", described=own_class, trust_model=True),
        mask(files, files / "traced.pt", described=DESCRIBED, trust_model=True),
        mask(files, files / "net.onnx", described=DESCRIBED),
        mask(files, bundle / "models/model.pt"),
        mask(files, only_script, trust_model=True),
        mask(files, script, preprocessing=SMALL),
        mask(files, torch.jit.freeze(script), preprocessing=SMALL),
    ]
    expected = mask(files, bundle)
    assert 0.1 < expected.mean() < 0.5 and [np.count_nonzero(it != expected) for it in masks] == [0] * 8


@pytest.mark.parametrize(("name", "said"), [("net.onnx", "can't fine-tune"), ("traced.pt", "source's statistics")])
def test_a_format_that_hides_its_layers_is_framed_and_judged_and_the_run_says_so(files, tmp_path, name, said):
    lungs = write_chest(tmp_path / "in/a.dcm", 61, lambda it: np.pad(elsewhere(it) ** 0.5, ((0, 90), (70, 0))))
    options = {"model": files / name, "trust_model": True, "config": {"model": DESCRIBED}}
    runs = {it: medtta.adapt(tmp_path / "in", tmp_path / it, method=it, **options) for it in ("auto", "tent", "itta")}
    scores = [dice(mask_of(run, "a.dcm"), np.pad(lungs, ((0, 90), (70, 0)))) for run in runs.values()]
    assert scores[0] > scores[1] and scores[1] == scores[2]
    assert [run.scanners[0].adapted for run in runs.values()] == [True, False, False]
    assert all(said in run.notes[0] for run in runs.values())


def test_settings_give_channels_normalisation_axis_order_and_classes(tmp_path):
    net = torch.nn.Conv2d(3, 3, 1)
    torch.onnx.export(net, (torch.zeros(1, 3, 40, 48),), tmp_path / "net.onnx", dynamo=False)
    described = {
        "size": [40, 48],
        "channels": 3,
        "columns_first": True,
        "classes": ["right lung", "left lung", "heart"],
    }
    described["normalisation"] = {"mean": [0.5, 0.0, 0.0], "std": [0.25, 1, 0.5]}
    model = medtta.load_model(tmp_path / "net.onnx", settings=ModelSettings.load(described))
    image = model.preprocessing(np.full((90, 80), 255, np.float32))[0]
    assert image.shape == (3, 48, 40) and image[:, 0, 0].tolist() == [2, 1, 2]
    assert model.classes.sigmoid and [it.is_lung for it in model.structures] == [True, True, False]


@pytest.mark.parametrize(
    ("name", "described", "message"),
    [
        ("net.pth", {}, "needs the settings model.network, model.size, model.normalisation"),
        ("net.onnx", {"size": 64}, "needs the settings model.normalisation"),
        ("net.onnx", DESCRIBED | {"size": 96}, "doesn't run on a test picture.*Expected: 64"),
        ("net.onnx", DESCRIBED | {"classes": ["lung"]}, "each of the network's 2 output channels"),
        ("traced.pt", DESCRIBED, "TorchScript, which is code; add --trust-model"),
        ("net.pth", DESCRIBED | {"network": {"_target_": "mine.py:Mine"}}, "is Python; add --trust-model"),
        ("net.pth", DESCRIBED | {"network": {"_target_": "torch.nn.Identity"}}, "add --trust-model"),
        ("net.pth", DESCRIBED | {"network": {"_target_": "SegResNet", "spatial_dims": 2}}, "don't fit the network"),
        ("mine.py", {}, "give the file of its weights"),
        ("keras.h5", {}, "convert it to ONNX"),
        ("damaged.onnx", DESCRIBED, "can't load the model"),
        (".", {}, "to run net.pth alone, give that file|to run traced.pt alone"),
    ],
)
def test_a_file_that_cant_be_taken_gets_the_next_step(files, name, described, message):
    if not (files / name).exists():
        (files / name).write_text("no model")
    with pytest.raises(medtta.MedttaError, match=message):
        medtta.load_model(files / name, settings=ModelSettings.load(described))
