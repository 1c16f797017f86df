"""Models out: `export`, and `train --from`."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import SHAPE, dice, run_in_monai, write_bundle, write_chest, write_png
from monai.bundle import ConfigParser
from phantom_models import CONFIG, DESCRIBED, UNET
from scipy import ndimage
from torch.nn import functional as F

import medtta
from medtta.imaging.phantoms import chest


def darker(picture):
    return picture**3


def by_monai_alone(bundle, path):
    config = ConfigParser(json.loads((bundle / "configs/inference.json").read_text()))
    network = config.get_parsed_content("network_def").eval()
    network.load_state_dict(torch.load(bundle / "models/model.pt"))
    image = config.get_parsed_content("preprocessing")({"image": path})["image"][None].as_tensor()
    return image, network(image).detach()


def as_mask(logits):
    return F.interpolate(logits, SHAPE, mode="bilinear")[0].argmax(0).numpy() > 0


def test_an_export_runs_in_plain_monai_does_better_there_and_names_nobody(bundle, tmp_path):
    for seed in range(8):
        write_chest(tmp_path / f"in/{seed}", seed, darker, ManufacturerModelName="Zyxwv", DeviceSerialNumber="Qponm")
    (tmp_path / "net.pt").write_bytes((bundle / "models/model.pt").read_bytes())
    medtta.adapt(tmp_path / "in", tmp_path / "run", model=tmp_path / "net.pt", config={"model": DESCRIBED})
    made = medtta.export(tmp_path / "run", scanner="zyxwv", out=tmp_path / "out", onnx=True, steps=80)
    picture, lungs = chest(50, SHAPE)
    write_png(tmp_path / "new.png", darker(picture))
    (image, after), (_, before) = (by_monai_alone(it, tmp_path / "new.png") for it in (made.path, bundle))
    assert dice(as_mask(after), lungs) > dice(as_mask(before), lungs) + 0.05
    assert made.expected_dice > made.expected_dice_unadapted and (made.learned_from, made.held_out) == (6, 2)
    session = onnxruntime.InferenceSession(made.path / "models/model.onnx")
    assert np.allclose(session.run(None, {"image": image.numpy()})[0], after, atol=1e-3)
    other = F.interpolate(image, (96, 72))
    assert session.run(None, {"image": other.numpy()})[0].shape == (1, 2, 96, 72)
    write_png(tmp_path / "new/a.png", darker(picture))
    assert dice(run_in_monai(made.path, tmp_path / "new", tmp_path / "masks")["a.png"] == 1, as_mask(after)) > 0.96
    stored = b"".join(path.read_bytes() for path in made.path.rglob("*") if path.is_file()).lower()
    assert not any(it in stored for it in (b"zyxwv", b"qponm", b"phantom", bytes(tmp_path).lower(), b"medtta.load"))

    for options, message in [
        ({"scanner": "other"}, "which has: Synthetic Zyxwv"),
        ({"out": tmp_path / "in"}, "neither empty nor"),
        ({"model": made.path / "models/model.pt"}, "not the model that made"),
    ]:
        with pytest.raises(medtta.MedttaError, match=message):
            medtta.export(tmp_path / "run", **{"scanner": "Zyxwv", "out": tmp_path / "other"} | options)


def test_the_shipped_model_leaves_as_onnx_too(tmp_path):
    for seed in range(5):
        write_chest(tmp_path / f"in/{seed}", seed)
    run = medtta.adapt(tmp_path / "in", tmp_path / "run", model="anatomy")
    made = medtta.export(run.path, scanner=run.scanners[0].scanner, out=tmp_path / "out", onnx=True, steps=1)
    model, session = medtta.load_model(made.path), onnxruntime.InferenceSession(made.path / "models/model.onnx")
    assert np.allclose(session.run(None, {"image": model.example.numpy()})[0], model.network(model.example), atol=1e-2)


def test_a_few_labels_teach_their_own_convention_and_unlabelled_radiographs_are_left_out(bundle, tmp_path):
    def wider(lungs):
        return ndimage.binary_dilation(lungs, iterations=5)

    for seed in range(9):
        lungs = write_chest(tmp_path / f"in/{seed}.dcm", seed)
        if seed < 6:
            write_png(tmp_path / f"corrected/{seed}.dcm.png", wider(lungs))
    folders = {"images": tmp_path / "in", "labels": tmp_path / "corrected"}
    tuned = medtta.train(from_model=bundle, **folders, out=tmp_path / "model")
    assert tuned.helped and (tuned.radiographs, tuned.held_out) == (6, 2)
    before, after = (
        medtta.segment(tmp_path / "in/8.dcm", model=it, config={"method": "none"}) for it in (bundle, tuned.model)
    )
    assert dice(after.mask, wider(lungs)) > dice(before.mask, wider(lungs)) + 0.05

    for seed in range(3):
        (tmp_path / f"corrected/{seed}.dcm.png").unlink()
    with pytest.raises(medtta.MedttaError, match="needs 4 labelled radiographs"):
        medtta.train(from_model=bundle, **folders, out=tmp_path / "other")


@pytest.mark.stress
def test_a_network_of_several_outputs_that_fails_in_bfloat16_is_exported_and_fine_tuned(source, tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cpu.get_capabilities", lambda: {"avx512_bf16": True})
    scripts = write_bundle(tmp_path / "model", CONFIG, source.state_dict()) / "scripts"
    scripts.mkdir()
    (scripts / "odd.py").write_text(
        "import torch\nfrom monai.networks.nets import UNet\n"
        "class Odd(UNet):\n    def forward(self, x):\n"
        "        y = super().forward(x.transpose(2, 3)).transpose(2, 3)\n"
        "        return {'aux': -y, 'out': [torch.lerp(torch.zeros(y.shape), y, 1)]}\n"
    )
    described = DESCRIBED | {"network": {"_target_": f"{scripts / 'odd.py'}:Odd", "out_channels": 2, **UNET}}
    (tmp_path / "net.pt").write_bytes((tmp_path / "model/models/model.pt").read_bytes())
    options = {"trust_model": True, "config": {"model": described | {"columns_first": True}}}
    for seed in range(5):
        picture, lungs = chest(seed, SHAPE)
        write_png(tmp_path / f"in/{seed}.png", picture), write_png(tmp_path / f"labels/{seed}.png", lungs)
    medtta.adapt(tmp_path / "in", tmp_path / "run", model=tmp_path / "net.pt", method="none", **options)
    made = medtta.export(tmp_path / "run", scanner="in", out=tmp_path / "out", trust_model=True, steps=2, onnx=True)
    assert dice(run_in_monai(made.path, tmp_path / "in", tmp_path / "masks")["4.png"] == 1, lungs) > 0.9
    monkeypatch.setattr("medtta.training.few_labels.STEPS", 2)
    folders = {"images": tmp_path / "in", "labels": tmp_path / "labels", "out": tmp_path / "tuned"}
    assert medtta.train(from_model=tmp_path / "net.pt", **folders, **options).dice_before > 0.9


@pytest.mark.stress
def test_a_bundle_from_a_recipe_segments_a_dicom_folder_in_monai(sample, tmp_path):
    folders = {"images": sample / "dicom/room", "labels": sample / "labels/room"}
    medtta.train(config={"size": 64, "epochs": 3}, **folders, out=tmp_path / "model")
    ours = medtta.segment(sample / "dicom/room/chest1.dcm", model=tmp_path / "model", config={"method": "none"}).mask
    theirs = run_in_monai(tmp_path / "model", sample / "dicom/room", tmp_path / "masks")["chest1.dcm"]
    assert ours.any() and (ours == theirs).mean() > 0.95
