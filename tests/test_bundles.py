"""Users' own bundles, what they may run, and the shipped one."""

import json
import shutil

import numpy as np
import pytest
import torch
from blobs import BLOB, Bright, found, stacked
from helpers import ROOT, SMALL, dice, write_bundle, write_chest
from monai import transforms as T
from torch.nn import functional as F

import medtta
from medtta.models.preprocessing import Preprocessing
from medtta.models.trust import harmless


def config(loader=None, extra=(), in_channels=1, out_channels=2):
    steps = [
        {"_target_": "LoadImaged", "keys": ["@image_key", "label"]} | (loader or {}),
        {"_target_": "EnsureChannelFirstd", "keys": "@image_key"},
        {
            "_target_": "monai.transforms.Resized",
            "keys": ["@image_key", "label"],
            "spatial_size": "@size",
            "mode": "area",
        },
        {"_target_": "ScaleIntensityd", "keys": "@image_key"},
        {"_target_": "EnsureTyped", "keys": "@image_key", "device": "@device"},
        *extra,
    ]
    return {
        "imports": ["$import no_such_module"],
        "image_key": "scan",
        "size": [64, 48],
        "device": "$torch.device('cuda')",
        "network_def": {"_target_": "UNet", "spatial_dims": 2, "in_channels": in_channels, "out_channels": out_channels}
        | {"channels": [4, 8], "strides": [2]},
        "preprocessing": {"_target_": "Compose", "transforms": steps},
    }


def unet(in_channels=1, out_channels=2):
    from monai.networks.nets import UNet

    torch.manual_seed(0)
    return UNet(2, in_channels, out_channels, (4, 8), (2,)).eval()


@pytest.mark.parametrize(
    ("loader", "transposed"),
    [
        ({}, True),
        ({"reader": "PILReader", "reverse_indexing": False}, False),
        ({"reader": "ITKReader"}, True),
        ({"reader": {"_target_": "ITKReader", "reverse_indexing": True}}, False),
        ({"reader": "PydicomReader", "swap_ij": False}, False),
    ],
)
def test_follows_the_bundles_axis_order(blob, tmp_path, loader, transposed):
    net = unet()
    bundle = write_bundle(tmp_path / "bundle", config(loader), net.state_dict())
    picture = torch.from_numpy(BLOB.T if transposed else BLOB).float()[None, None]
    logits = F.interpolate(net(F.interpolate(picture, (64, 48), mode="area")), picture.shape[-2:], mode="bilinear")
    expected = (logits[0, 1] > logits[0, 0]).numpy()
    assert dice(found(blob, tmp_path / "run", bundle, None), expected.T if transposed else expected) > 0.9


@pytest.mark.parametrize("wrapper", [None, "state_dict", "model"])
@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module."])
def test_unwraps_the_usual_checkpoints(tmp_path, wrapper, prefix):
    weights = {prefix + name: value for name, value in unet().state_dict().items()}
    bundle = write_bundle(tmp_path, config(), {wrapper: weights, "epoch": 3} if wrapper else weights)
    loaded = medtta.load_model(bundle).network.network.state_dict()
    assert all(torch.equal(value, loaded[name]) for name, value in unet().state_dict().items())


def test_rgb_input_named_channels_and_sliding_windows(tmp_path):
    names = {"0": "background", "1": "heart", "2": "Left Lung", "3": "right lung"}
    metadata = {"network_data_format": {"outputs": {"pred": {"channel_def": names}}}}
    windows = {"inferer": {"_target_": "SlidingWindowInferer", "roi_size": [32, 32]}}
    model = medtta.load_model(
        write_bundle(tmp_path, config(in_channels=3, out_channels=4) | windows, unet(3, 4).state_dict(), metadata)
    )
    sizes = set()
    model.network.network.register_forward_pre_hook(lambda _, inputs: sizes.add(inputs[0].shape[1:]))
    model.network(model.example)
    assert model.classes.lungs == (2, 3) and sizes == {(3, 32, 32)}


def test_weights_load_strictly_and_as_tensors_only(tmp_path):
    with pytest.raises(medtta.MedttaError, match="don't fit"):
        medtta.load_model(write_bundle(tmp_path / "a", config(), dict(list(unet().state_dict().items())[1:])))
    with pytest.raises(medtta.MedttaError, match="more than tensors"):
        medtta.load_model(write_bundle(tmp_path / "b", config(), unet()), trust_model=True)


@pytest.mark.parametrize(
    "step",
    [
        {"_target_": "Lambdad", "keys": "scan", "func": "$lambda x: (open('{mark}', 'w').close(), x)[1]"},
        {"_target_": "Identityd", "keys": "$(open('{mark}', 'w').close(), 'scan')[1]"},
        {"_target_": "own_steps.marking", "path_of_mark": "{mark}"},
    ],
)
def test_a_bundles_own_python_runs_only_when_trusted(tmp_path, step):
    mark = tmp_path / "ran"
    step = json.loads(json.dumps(step).replace("{mark}", str(mark)))
    bundle = write_bundle(tmp_path / "bundle", config(extra=[step]) | {"imports": []}, unet().state_dict())
    (bundle / "own_steps.py").write_text(
        "from monai.transforms import Identityd\n"
        "def marking(path_of_mark):\n"
        "    open(path_of_mark, 'w').close()\n"
        "    return Identityd('scan')\n"
    )
    with pytest.raises(medtta.MedttaError, match="--trust-model"):
        medtta.load_model(bundle)
    assert not mark.exists()
    medtta.load_model(bundle, trust_model=True)
    assert mark.exists()


@pytest.mark.stress
def test_a_trusted_bundle_may_import_what_the_command_line_spares_monai(cli, tmp_path):
    bundle = write_bundle(
        tmp_path / "bundle", config(extra=[{"_target_": "own.step"}]) | {"imports": []}, unet().state_dict()
    )
    (bundle / "own.py").write_text(
        "import ignite.engine, matplotlib.pyplot, scipy.signal, monai\n"
        "def step():\n"
        "    return monai.transforms.Identityd('scan')\n"
    )
    write_chest(tmp_path / "chest")
    assert (
        cli("adapt", tmp_path / "chest", "--out", tmp_path / "run", "--model", bundle, "--trust-model").returncode == 0
    )


def test_the_shipped_model_is_small_and_an_ordinary_bundle(tmp_path):
    folder = ROOT / "medtta" / "weights"
    assert sum(path.stat().st_size for path in folder.rglob("*")) < 20_000_000
    assert medtta.load_model(shutil.copytree(folder / "default", tmp_path / "copy")).hash == medtta.load_model().hash


def test_anatomy_is_the_default_models_lungs_by_side_and_a_heart():
    default, anatomy = medtta.load_model(), medtta.load_model("anatomy")
    classes = anatomy.network(anatomy.example).argmax(1)[0].numpy()
    assert dice(np.isin(classes, (1, 2)), default.network(default.example).argmax(1)[0].numpy() > 0) > 0.995
    right, left, heart = (np.nonzero(classes == number)[1] for number in (1, 2, 3))
    assert right.max() < heart.mean() < left.mean() and anatomy.classes.lungs == (1, 2)
    assert default.hash != anatomy.hash


def radiograph_in_space(folder):
    """With the position that makes MONAI's PydicomReader give an affine."""
    tags = {"ImagePositionPatient": [0, 0, 0], "ImageOrientationPatient": [1, 0, 0, 0, 1, 0]}
    write_chest(folder / "a.dcm", 2, PixelSpacing=[2.5, 3.0], ImagerPixelSpacing=[2.5, 3.0], **tags)
    return folder / "a.dcm"


@pytest.mark.parametrize("swap", [True, False])
@pytest.mark.parametrize("axes", ["RA", "LP", "PL"])
def test_orientation_and_spacing_act_as_in_monais_own_run(tmp_path, axes, swap):
    path = radiograph_in_space(tmp_path)
    orient = T.Orientation(axes, labels=(("L", "R"), ("P", "A")))
    loader = T.LoadImage(reader="PydicomReader", swap_ij=swap, ensure_channel_first=True)
    steps = T.Compose([loader, orient, T.Spacing((4.0, 4.0)), T.ScaleIntensity()])
    ours = Preprocessing(steps, 1, (0, 255), affine="physical")(medtta.LoadRadiograph()(path)[0].numpy(), (2.5, 3.0))[0]
    theirs = steps(path)
    assert torch.allclose(Preprocessing(steps, 1, (0, 255)).turn.apply(ours), theirs.as_tensor(), atol=0.01)


def test_a_bundle_for_itk_gets_upright_pictures_at_its_spacing(tmp_path):
    path, seen = radiograph_in_space(tmp_path), []
    steps = [
        {"_target_": "LoadImaged", "keys": "image", "reader": "ITKReader"},
        {"_target_": "Orientationd", "keys": "image", "axcodes": "LP", "labels": [["L", "R"], ["P", "A"]]},
        {"_target_": "Spacingd", "keys": "image", "pixdim": [5.0, 6.0]},
        {"_target_": "ScaleIntensityd", "keys": "image"},
        {"_target_": "DivisiblePadd", "keys": "image", "k": 2},
    ]
    written = config() | {"preprocessing": {"_target_": "Compose", "transforms": steps}}
    model = medtta.load_model(write_bundle(tmp_path / "bundle", written, unet().state_dict()))
    model.network.network.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0, 0]))
    picture = medtta.LoadRadiograph()(path)[0].numpy()
    model.network(model.preprocessing(picture, (2.5, 3.0))[0][None])
    expected = F.interpolate(torch.from_numpy(picture.T)[None, None], seen[0].shape, mode="area")
    assert seen[0].shape == pytest.approx((128 * 3 / 5, 160 * 2.5 / 6), abs=2)
    assert np.corrcoef(seen[0].flatten(), expected.flatten())[0, 1] > 0.9


def test_references_switches_and_the_checkpoints_path_are_followed(tmp_path):
    written = config(extra=[{"_target_": "Flipd", "keys": "scan", "spatial_axis": 0, "_disabled_": "$not @flip"}])
    written["network_def"]["out_channels"] = "@_meta_#network_data_format#outputs#pred#num_channels"
    written["preprocessing"]["transforms"][3]["keys"] = "@##1#keys"
    written |= {
        "flip": False,
        "use_sigmoid": True,
        "windows": {"_target_": "SlidingWindowInferer", "roi_size": [32, 32], "sw_device": "@device"},
        "inferer": "@windows",
        "postprocessing": {"_target_": "Activationsd", "keys": "pred", "sigmoid": "@use_sigmoid"},
        "loader": {
            "_target_": "CheckpointLoader",
            "load_path": "$@bundle_root + '/models/best.pt'",
            "load_dict": {"ema": "@network_def"},
        },
    }
    metadata = {
        "network_data_format": {"outputs": {"pred": {"num_channels": 2, "channel_def": {"0": "a", "1": "lung"}}}}
    }
    stale = {name: 0 * value for name, value in unet().state_dict().items()}
    bundle = write_bundle(tmp_path, written, stale, metadata)
    torch.save({"model": stale, "ema": unet().state_dict()}, bundle / "models/best.pt")
    model = medtta.load_model(bundle)
    assert model.classes.sigmoid and "Flip" not in model.preprocessing.kinds
    assert model.network.windows.roi_size == [32, 32] and model.network.windows.sw_device is None
    assert all(
        torch.equal(value, model.network.network.state_dict()[name]) for name, value in unet().state_dict().items()
    )

    written["postprocessing"]["_disabled_"] = written["windows"]["_disabled_"] = "true"
    (bundle / "configs/inference.json").write_text(json.dumps(written))
    assert not medtta.load_model(bundle).classes.sigmoid and medtta.load_model(bundle).network.windows is None


def test_unnamed_channels_are_told_apart_or_refused(tmp_path):
    anatomy = medtta.load_model("anatomy")
    steps = T.Compose([T.Resize((256, 256), mode="area"), T.ScaleIntensity(), medtta.AddThresholdGuide()])
    assert medtta.load_model(anatomy.network.network, preprocessing=steps).classes.lungs == (1, 2)
    with pytest.raises(medtta.MedttaError, match=r"can't tell which.*lung_channels"):
        medtta.load_model(Bright(lambda it: stacked(0 * it, it, it - 1, it - 2)), preprocessing=SMALL)
    metadata = {"network_data_format": {"outputs": {"pred": {"channel_def": {"0": "background", "1": "heart"}}}}}
    heart_alone = medtta.load_model(write_bundle(tmp_path, config(), unet().state_dict(), metadata))
    assert [it.name for it in heart_alone.structures] == ["heart"] and not heart_alone.classes.has_lungs


def test_the_hash_follows_the_steps_arguments():
    def hashed(*steps):
        return medtta.load_model(unet(), preprocessing=T.Compose([T.Resize((64, 64)), *steps])).hash

    def divided(by):
        return lambda picture: picture / by

    variants = [
        lambda: T.ScaleIntensityRange(0, 255, 0, 1),
        lambda: T.ScaleIntensityRange(0, 4095, 0, 1),
        lambda: T.ScaleIntensityRanged("image", 0, 255, 0, 1),
        lambda: T.ScaleIntensityRanged("image", 0, 255, -1, 1),
        lambda: divided(255),
        lambda: divided(256),
    ]
    first, second = ([hashed(make()) for make in variants] for _ in range(2))
    assert first == second and len(set(first)) == len(variants)


@pytest.mark.parametrize(
    "change",
    [
        {"inferer": {"_target_": "PatchInferer", "merger_cls": "own_steps.SlidingWindowMerger"}},
        {"preprocessing": {"_target_": "SaveClassificationd", "keys": "scan"}},
        {"preprocessing": {"_target_": "ScaleIntensityd", "keys": "scan", "_debug_": True}},
        {"preprocessing": {"_target_": "ScaleIntensityd", "keys": "scan", "_anything_": 1}},
        {"preprocessing": {"_target_": "ScaleIntensityd", "keys": "$'$print(' + '1)'"}},
        {"preprocessing": {"_target_": "LoadImaged", "keys": "$print(1)"}},
        {"network_def": {"_target_": "TorchVisionFCModel"}},
    ],
)
def test_only_what_is_listed_is_built_without_trust(tmp_path, monkeypatch, change):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "predictions.csv").write_text("a person's work")
    with pytest.raises(medtta.MedttaError, match="--trust-model"):
        medtta.load_model(write_bundle(tmp_path / "bundle", config() | change, unet().state_dict()))
    assert (tmp_path / "predictions.csv").exists()


def test_a_network_that_would_download_is_built_without(tmp_path):
    options = {"in_channels": 1, "out_channels": 2, "spatial_dims": 2}
    built = harmless({"_target_": "FlexibleUNet", "backbone": "efficientnet-b0", "pretrained": True} | options)
    assert built["pretrained"] is False and harmless({"_target_": "AHNet"} | options)["pretrained"] is False
