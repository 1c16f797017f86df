"""The plugin, inside MONAI's own machinery."""

import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import NETWORKS, ROOT, dice, mask_of, network, pictures
from monai import transforms as T
from monai.data import DataLoader, Dataset, decollate_batch
from monai.engines import SupervisedEvaluator
from monai.handlers import IgniteMetricHandler, from_engine
from PIL import Image

import medtta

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
    loader = DataLoader(Dataset([{"image": it["image"]} for it in cases(export)], steps), batch_size=4, num_workers=2)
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
        assert item["pred_confidence"] == pytest.approx(result.confidence, abs=0.003) and item["pred_accepted"]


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
@pytest.mark.parametrize("method", ["auto", "adabn", "tent", "sar", "itta"])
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


def test_the_bundle_example_runs(export, tmp_path):
    command = [sys.executable, "-m", "monai.bundle", "run", "--config_file", ROOT / "configs/monai_bundle.yaml"]
    subprocess.run(
        [*command, "--input", export / "dicom", "--output", tmp_path / "out"], check=True, capture_output=True
    )
    mask, truth = (np.asarray(Image.open(path)) > 0 for path in (tmp_path / "out/A0.png", export / "labels/A0.png"))
    assert dice(mask, truth) > 0.9
