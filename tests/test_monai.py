"""The plugin, inside MONAI's own machinery."""

import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import NETWORKS, ROOT, dice, mask_of, network, pictures, write_chest
from monai import transforms as T
from monai.data import DataLoader, Dataset, decollate_batch
from monai.engines import SupervisedEvaluator
from monai.handlers import IgniteMetricHandler, from_engine
from PIL import Image

import medtta
from medtta.imaging.phantoms import chest
from medtta.store.state_folder import StateFolder

EAGER = {"tent": {"reliable_only": False}, "sar": {"reliable_only": False}, "auto": {"steps": 2}}


def shipped():
    return medtta.load_model().network.network


def preprocessing(*more):
    steps = [
        T.Resized("image", (256, 256), mode="area"),
        T.ScaleIntensityd("image"),
        medtta.AddThresholdGuided("image"),
    ]
    return T.Compose([medtta.LoadRadiographd("image"), *steps, *more])


def cases(export):
    return [{"image": path, "label": export / "labels" / f"{path.stem}.png"} for path in sorted(export.glob("dicom/*"))]


def test_equals_the_command_line_through_workers_mixed_batches_and_invertd(export, tmp_path):
    steps, net, inferer = preprocessing(), shipped(), medtta.AdaptiveInferer("adabn")
    files = Dataset([{"image": it["image"]} for it in cases(export)], steps)
    loader = DataLoader(files, batch_size=4, num_workers=2, multiprocessing_context="fork")  # As Invertd needs
    after = T.Compose(
        [
            medtta.Abstaind("pred"),
            T.Invertd("pred", steps, "image", nearest_interp=False),
            T.AsDiscreted("pred", argmax=True),
        ]
    )
    inferer.fit((batch["image"] for batch in loader), net)
    items = [
        after(item) for batch in loader for item in decollate_batch(batch | {"pred": inferer(batch["image"], net)})
    ]

    run = medtta.adapt(export / "dicom", tmp_path / "run", method="adabn")
    assert sorted(inferer.outcomes()) == ["synthetic a", "synthetic b"]
    for item, result in zip(items, run.results, strict=True):
        assert dice(item["pred"][0].numpy() > 0, mask_of(run, result.file)) > 0.98
        assert item["pred_confidence"] == pytest.approx(result.confidence, abs=0.005) and item["pred_accepted"]


def test_adapts_inside_a_supervised_evaluator(export):
    label = [
        T.LoadImaged("label", ensure_channel_first=True, reverse_indexing=False),
        T.Resized("label", (256, 256), mode="nearest"),
    ]
    net, inferer = shipped(), medtta.AdaptiveInferer("tent")
    before = copy.deepcopy(net.state_dict())
    metric = IgniteMetricHandler(
        medtta.ScannerDice(), output_transform=from_engine(["pred", "label"]), save_details=False
    )
    evaluator = SupervisedEvaluator(
        torch.device("cpu"),
        DataLoader(Dataset(cases(export), preprocessing(*label)), batch_size=2),
        net,
        inferer=inferer,
        postprocessing=T.Compose([medtta.Abstaind("pred"), T.AsDiscreted("pred", argmax=True)]),
    )
    metric.attach(evaluator, "dice")
    evaluator.run()
    assert min(evaluator.state.metrics["Synthetic A"], evaluator.state.metrics["Synthetic B"]) > 0.85
    assert [state["steps"] for state in inferer.state_dict().values()] == [2, 2]
    assert all(torch.equal(value, before[name]) for name, value in net.state_dict().items())


@pytest.mark.filterwarnings("ignore::medtta.adaptation.adabn.NothingToAdapt")
@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("method", ["adabn", "tent", "sar", "itta"])
def test_interleaving_scanners_changes_nothing(method, name):
    net, ours, theirs = network(name), pictures(2), pictures(2, first=5) ** 2
    alone, mixed = (medtta.AdaptiveInferer(method, config=EAGER) for _ in range(2))
    with torch.no_grad():
        for mine, other in zip(ours, theirs, strict=True):
            expected = alone(mine[None], net, scanners=["ours"])
            assert torch.equal(mixed(torch.stack([other, mine]), net, scanners=["theirs", "ours"])[1], expected[0])


def test_finds_the_axis_order_of_monais_own_loader(export):
    Image.fromarray((255 * pictures(1, side=128)[0, 0]).byte().numpy()).save(export / "a.png")
    image = T.Compose([T.LoadImage(ensure_channel_first=True), T.ScaleIntensity()])(export / "a.png")
    inferer = medtta.AdaptiveInferer("tent", config=EAGER)
    logits = inferer(image[None], network("UNet"))
    assert inferer.outcomes()["unknown scanner"].adapted and logits.meta["columns_first"] == [True]


def test_learns_once_from_a_picture_and_never_from_an_odd_one():
    net, inferer = network("UNet"), medtta.AdaptiveInferer("tent", config=EAGER, columns_first=False)
    inferer(pictures(1), net)
    inferer(pictures(1), net)
    with pytest.warns(UserWarning, match="learns nothing"):
        inferer(pictures(1).flip(2), net)
    assert inferer.state_dict()["unknown scanner"]["steps"] == 1


def test_state_carries_over_episodes_reset_and_a_retrained_network_starts_afresh():
    net, images = network("UNet"), pictures(3).split(1)
    first, second, fresh = (medtta.AdaptiveInferer("tent", config=EAGER) for _ in range(3))
    episodic = medtta.AdaptiveInferer("tent", config=EAGER, episode="image")
    first(images[0], net), episodic(images[0], net)
    second.load_state_dict(first.state_dict())
    assert torch.equal(first(images[1], net), second(images[1], net))
    assert torch.equal(episodic(images[1], net), fresh(images[1], net))
    net.load_state_dict(network("UNet", seed=1).state_dict())
    assert torch.equal(first(images[2], net), fresh(images[2], net))


def test_scanner_dice_by_hand():
    metric, truth = medtta.ScannerDice(), torch.tensor([[[[1, 1, 0, 0]]]] * 3)
    metric(torch.tensor([[[[1, 2, 0, 0]]], [[[1, 0, 1, 0]]], [[[0, 0, 0, 1]]]]), truth, scanners=["a", "a", "b"])
    assert metric.aggregate() == {"a": 0.75, "b": 0.0}
    metric.reset()
    assert metric.aggregate() == {}


def fused_step(net):
    optimizer = torch.optim.AdamW(net.parameters(), 0.1, fused=True)
    net(pictures(1)).sum().backward()
    optimizer.step()


def ema_update(net):
    for weight in net.parameters():
        weight.data.mul_(0.9)


@pytest.mark.parametrize("train", [fused_step, ema_update])
def test_weights_that_change_in_place_are_noticed(train):
    net, inferer = network("UNet"), medtta.AdaptiveInferer("none", columns_first=False)
    inferer(pictures(1), net)
    train(net)
    assert torch.allclose(inferer(pictures(1), net), net(pictures(1)), atol=1e-4)


def test_the_models_settings_reach_the_inferer_abstain_and_the_metric():
    class HeartFirst(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.anatomy = medtta.load_model("anatomy").network.network

        def forward(self, x):
            chances = self.anatomy(x).softmax(1)
            return torch.stack([chances[:, 3], chances[:, 1] + chances[:, 2]], 1).logit(1e-6)

    image, lungs = (torch.from_numpy(it)[None] for it in chest(2))
    image = medtta.AddThresholdGuide()(image)
    inferer = medtta.AdaptiveInferer("auto", config={"model": {"activation": "sigmoid", "lung_channels": [1]}})
    inferer.fit([image[None]], HeartFirst(), scanners=[["Ward"]])
    (logits,) = decollate_batch(inferer(image[None], HeartFirst(), scanners=["Ward"]))
    assert list(inferer.outcomes()) == ["ward"] and medtta.Abstain()(logits, image)["accepted"]
    assert medtta.ScannerDice()([logits > 0], [lungs]) > 0.93


def test_abstain_follows_its_inferers_threshold_calibration_and_reference(bundle, tmp_path):
    image = medtta.AddThresholdGuide()(pictures(1, side=256)[0])

    def verdict(abstain=None, **options):
        (logits,) = decollate_batch(medtta.AdaptiveInferer("none", **options)(image[None], shipped()))
        return medtta.Abstain(**abstain or {})(logits, image)

    (state := StateFolder(tmp_path)).bind(medtta.load_model(), "none")
    state.store_calibration({"threshold": 0.999})
    usual, strict, calibrated = verdict(), verdict(config={"min_confidence": 0.999}), verdict(state=tmp_path)
    assert usual["accepted"] and strict["reason_code"] and strict["reason"] == calibrated["reason"]
    assert verdict({"min_confidence": 0.9}, state=tmp_path)["accepted"]
    own, given = (verdict(it, config={"reference": bundle})["confidence"] for it in ({}, {"reference": bundle}))
    assert own == given and abs(own - usual["confidence"]) > 0.002


def test_scanner_dice_drops_a_first_channel_only_if_it_is_the_background():
    lungs = torch.from_numpy(chest(0, (64, 64))[1])
    sides = torch.stack([lungs & (torch.arange(64) < 32), lungs & (torch.arange(64) >= 32)])
    with_background = torch.cat([~lungs[None], sides])
    assert medtta.ScannerDice()([sides, with_background], [lungs[None], sides]).tolist() == [1, 1]


def test_an_error_while_learning_is_told_and_an_awkward_picture_stops_no_other(tmp_path):
    class Hungry(torch.nn.BatchNorm2d):
        def forward(self, x):
            if torch.is_grad_enabled():
                raise torch.OutOfMemoryError
            return x

    for index, rows in enumerate((160, 157, 152)):
        write_chest(tmp_path / f"in/{index}", index, lambda it, rows=rows: it[:rows])
    run = medtta.adapt(
        tmp_path / "in", tmp_path / "a", model=network("BatchUNet"), preprocessing=T.ScaleIntensity(), method="adabn"
    )
    assert [bool(it.mask) for it in run.results] == [True, False, True] and "from 2 radiographs" in run.scanners[
        0
    ].account
    with pytest.raises(medtta.MedttaError, match="ran out of memory"):
        medtta.adapt(tmp_path / "in", tmp_path / "b", model=Hungry(1), preprocessing=T.ScaleIntensity(), method="tent")


def test_a_batch_that_doesnt_fit_in_memory_is_halved(export, tmp_path):
    class Small(torch.nn.Module):
        def forward(self, x):
            if len(x) > 1:
                raise torch.OutOfMemoryError
            return 9 * (0.5 - x)

    options = {"model": Small(), "preprocessing": T.ScaleIntensity(), "method": "none", "config": {"batch_size": 4}}
    assert all(result.mask for result in medtta.adapt(export / "dicom", tmp_path / "run", **options).results)


@pytest.mark.stress
def test_the_bundle_example_runs(export, tmp_path):
    command = [sys.executable, "-m", "monai.bundle", "run", "--config_file", ROOT / "configs/monai_bundle.yaml"]
    subprocess.run(
        [*command, "--input", export / "dicom", "--output", tmp_path / "out"], check=True, capture_output=True
    )
    mask, truth = (np.asarray(Image.open(path)) > 0 for path in (tmp_path / "out/A0.png", export / "labels/A0.png"))
    assert dice(mask, truth) > 0.9
