"""`medtta check`, and the quick check before a run."""

import numpy as np
import pytest
import torch
import yaml
from helpers import SHAPE, dice, mask_of, write_bundle, write_chest, write_png
from phantom_models import CONFIG, DESCRIBED, UNET, trained
from PIL import Image

import medtta

NETWORK = {"network": {"_target_": "UNet", "out_channels": 3, **UNET}}
RIGHT = NETWORK | {"size": 64, "normalisation": "min_max", "classes": ["background", "right lung", "left lung"]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("check")
    network = trained(lambda _, lungs: lungs * (1 + (torch.arange(64) >= 32)), classes=3)
    torch.save(network.state_dict(), folder / "net.pt")
    for module in network.modules():
        if isinstance(module, torch.nn.Conv2d | torch.nn.ConvTranspose2d):
            module.weight.data = module.weight.data.transpose(2, 3).contiguous()
    torch.save(network.state_dict(), folder / "columns.pt")
    for seed in range(3):
        write_png(folder / f"labels/{seed}.png", write_chest(folder / f"in/{seed}.dcm", 70 + seed))
    return folder


def masks(folder, out, model, config):
    run = medtta.adapt(folder / "in", out, model=folder / model, config=config, method="none")
    return np.stack([mask_of(run, f"{seed}.dcm") for seed in range(3)])


@pytest.mark.parametrize(("weights", "columns_first"), [("net.pt", False), ("columns.pt", True)])
def test_finds_settings_that_adapt_takes_from_the_weights_and_the_network_alone(
    folder, tmp_path, weights, columns_first
):
    found = medtta.check(folder / weights, folder / "in", out=tmp_path / "a.yaml", config={"model": NETWORK})
    expected = RIGHT | {"size": [64, 64], "columns_first": columns_first, "activation": "softmax", "channels": 1}
    assert yaml.safe_load(found.settings.read_text()) == {"model": expected}
    ours = masks(folder, tmp_path / "found", weights, found.settings)
    assert np.array_equal(ours, masks(folder, tmp_path / "true", "net.pt", {"model": RIGHT}))
    assert min(found.classes.values()) > 0.85 and np.ptp(np.asarray(Image.open(found.sheet)), axis=2).any()


def test_says_what_would_do_better_gives_the_dice_and_keeps_an_earlier_file(folder, cli, tmp_path):
    wrong = RIGHT | {"normalisation": "none", "classes": ["background", "left lung", "right lung"]}
    (given := tmp_path / "a.yaml").write_text(before := yaml.safe_dump({"model": wrong, "seed": 3}))
    options = "--config", given, "--out", given, "--labels", folder / "labels"
    said = " ".join(cli("check", folder / "net.pt", folder / "in", *options).stdout.split())
    assert "written in its place: normalisation: min_max" in said and "now: background, right lung, left lung" in said
    assert [it.read_text() for it in tmp_path.glob("*-a.yaml")] == [before] and yaml.safe_load(given.read_text())[
        "seed"
    ] == 3
    masks(folder, tmp_path / "run", "net.pt", given)
    assert f" {medtta.evaluate(tmp_path / 'run', labels=folder / 'labels').overall.dice:.3f} " in said


@pytest.mark.stress
def test_a_bundle_keeps_right_preprocessing_and_has_wrong_preprocessing_replaced(folder, tmp_path):
    config = CONFIG | {"network_def": NETWORK["network"]}
    right, wrong = (write_bundle(tmp_path / it, config, torch.load(folder / it)) for it in ("net.pt", "columns.pt"))
    assert "size" not in medtta.check(right, folder / "in", out=tmp_path / "a.yaml").model
    with pytest.raises(medtta.MedttaError, match="other way round; have its preprocessing put columns first"):
        masks(folder, tmp_path / "stopped", wrong, {"model": {"classes": RIGHT["classes"]}})
    found = medtta.check(wrong, folder / "in", out=tmp_path / "b.yaml")
    assert np.array_equal(
        masks(folder, tmp_path / "a", wrong, found.settings), masks(folder, tmp_path / "b", right, None)
    )


FAULTS = {
    "set model.columns_first to false": {"columns_first": True},
    "set model.normalisation to min_max": {"normalisation": "none"},
    r"set model.classes to \[background, right lung, left lung\]": {
        "classes": ["background", "left lung", "right lung"]
    },
    r"wrong order; set model.classes to \[background, right lung, left": {
        "classes": ["right lung", "background", "left lung"]
    },
}


@pytest.mark.parametrize("fix", FAULTS)
def test_adapt_and_serve_stop_at_plainly_wrong_settings_and_name_the_fix(folder, tmp_path, fix):
    options = {"model": folder / "net.pt", "config": {"model": RIGHT | FAULTS[fix]}}
    with pytest.raises(medtta.MedttaError, match=fix):
        medtta.adapt(folder / "in", tmp_path / "run", **options)
    with pytest.raises(medtta.MedttaError, match=fix):
        medtta.serve(tmp_path / "run", state=tmp_path / "state", port=0, **options)
    assert not (tmp_path / "run").exists()
    assert (
        masks(folder, tmp_path / "run", "net.pt", {"model": RIGHT | FAULTS[fix] | {"check": False}}).shape[1:] == SHAPE
    )


def test_a_scanner_that_the_model_fails_on_stops_nothing(folder, tmp_path):
    lungs = write_chest(tmp_path / "in/a.dcm", 80, lambda it: it**4)
    run = medtta.adapt(
        tmp_path / "in", tmp_path / "run", model=folder / "net.pt", config={"model": RIGHT}, method="none"
    )
    assert dice(mask_of(run, "a.dcm"), lungs) < 0.8


def test_what_it_cant_work_on_is_named(folder, tmp_path):
    write_png(tmp_path / "blank/a.png", np.zeros(SHAPE))
    for input, options, message in [
        (folder / "in", {}, "needs the settings model.network"),
        (tmp_path / "blank", {"config": {"model": DESCRIBED}}, "no frontal chest"),
        (folder / "in", {"out": tmp_path}, "must end in .yaml"),
    ]:
        with pytest.raises(medtta.MedttaError, match=message):
            medtta.check(folder / "net.pt", input, **{"out": tmp_path / "a.yaml"} | options)
