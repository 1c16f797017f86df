"""Classes that the reference doesn't know, held against `none`: a bone on every phantom, and an opacity on some."""

import json
import shutil

import numpy as np
import pydicom
import pytest
import torch
from class_phantoms import (
    BONE,
    FILMS,
    LUNG,
    NAMES,
    OPACITY,
    SIDE,
    as_bundle,
    film,
    labelmap,
    other_scanner,
    scores,
    trained,
    without_bones,
    write_site,
)
from helpers import SMALL, by_file, dice, mask_of, rows, write_png
from monai import transforms as T
from monai.data import DataLoader, Dataset, decollate_batch
from pacs import in_process, storescu, until
from PIL import Image
from torch.nn import functional as F

import medtta
from medtta.store.state_file import read_description, read_tensors, state_bytes
from medtta.synthetic.dicom import save, synthetic_dicom


@pytest.fixture(scope="module")
def net():
    return trained(4, F.cross_entropy)


@pytest.fixture(scope="module")
def model(net, tmp_path_factory):
    return as_bundle(tmp_path_factory.mktemp("model"), net, NAMES)


@pytest.fixture(scope="module")
def away(tmp_path_factory):
    return write_site(tmp_path_factory.mktemp("away"), other_scanner)


@pytest.fixture(scope="module")
def unadapted(model, away):
    return medtta.adapt(away / "in", away / "none", model=model, method="none")


@pytest.fixture(scope="module")
def adapted(model, away):
    """Shared, so copy it before changing it."""
    return medtta.adapt(away / "in", away / "auto", model=model, state=away / "state")


def test_auto_adapts_every_class_and_says_so(unadapted, adapted):
    for number, name in enumerate(NAMES[2:], 2):
        (before, _), (after, false_alarms) = scores(unadapted, number), scores(adapted, number)
        assert after > max(before - 0.005, 0.7) and false_alarms <= 0.1, name
    gain, stated = scores(adapted, OPACITY)[0] - scores(unadapted, OPACITY)[0], adapted.scanners[0].classes["opacity"]
    assert gain > 0.1 and stated["expected_dice_after"] > stated["expected_dice_before"] + 0.05
    assert adapted.counts["accepted"] >= 16


def test_masks_hold_the_whole_lungs_under_what_lies_over_them(adapted):
    for result in adapted.results:
        mask, numbers, lungs = (
            mask_of(adapted, result.file),
            labelmap(adapted, result.file),
            film(int(result.file[:3]))[2],
        )
        assert dice(mask, lungs) > 0.88 and mask[numbers == LUNG].all()
        assert mask[(numbers > LUNG) & lungs].mean() > 0.8


@pytest.mark.parametrize("method", ["auto", "input"])
def test_at_home_no_class_is_harmed(model, tmp_path, method):
    home = write_site(tmp_path, lambda it: it, seeds=FILMS[:16])
    before, after = (medtta.adapt(home / "in", home / it, model=model, method=it) for it in ("none", method))
    for number in (BONE, OPACITY):
        assert scores(after, number)[0] > scores(before, number)[0] - 0.005


@pytest.mark.parametrize("is_ill", [False, True], ids=["all healthy", "all ill"])
def test_a_finding_without_a_name_is_neither_invented_nor_erased(net, tmp_path, is_ill):
    model = as_bundle(tmp_path / "model", net, ["background", "lung", "a", "b"])
    run = medtta.adapt(write_site(tmp_path, other_scanner, is_ill, FILMS[:16]) / "in", tmp_path / "run", model=model)
    found, false_alarms = scores(run, OPACITY, is_ill=is_ill)
    assert found > 0.7 and false_alarms <= 0.1 and scores(run, BONE, is_ill=is_ill)[0] > 0.7


def test_a_setting_says_what_is_a_finding(model, adapted, away):
    empty = next(it for it in adapted.results if it.status == "accepted" and OPACITY not in labelmap(adapted, it.file))
    healthy, options = away / "in" / empty.file, {"model": model, "state": away / "state"}
    assert medtta.segment(healthy, **options).accepted
    options |= {"config": {"model": {"findings": []}}}
    as_anatomy = medtta.segment(healthy, **options)
    assert not as_anatomy.accepted and as_anatomy.by_class["opacity"].reason == "no opacity found"
    assert medtta.segment(healthy, classes="Lungs, clavicle", **options).accepted
    with pytest.raises(
        medtta.MedttaError, match="'rib', which is none of the model's classes: lung, clavicles, opacity"
    ):
        medtta.segment(healthy, model=model, classes="rib")


@pytest.mark.parametrize("method", ["none", "adabn", "tent", "sar", "itta", "input"])
def test_under_every_method_a_study_is_accepted_only_if_each_class_is_trusted(model, tmp_path, method):
    site = write_site(tmp_path, other_scanner, seeds=FILMS[:6])
    write_png(site / "in/no bones.png", other_scanner(without_bones(140)))
    run = medtta.adapt(site / "in", site / "run", model=model, method=method)
    for row in rows(run.path / "results.csv"):
        confidences = {name: float(row[f"confidence {name}"]) for name in NAMES[1:]}
        assert float(row["confidence"]) == min(confidences.values())
        assert (row["status"] == "accepted") == (float(row["confidence"]) >= 0.91)
        assert all(bool(row[f"reason {name}"]) == (it < 0.91) for name, it in confidences.items())
    assert "clavicles" in by_file(run)["no bones.png"].reason
    assert medtta.open_run(run.path).results[0].classes == run.results[0].classes


def test_a_missed_finding_is_flagged_without_adaptation(unadapted):
    missed = [it for it in unadapted.results if dice_of_opacity(unadapted, it.file) < 0.3]
    assert len(missed) >= 4 and sum(it.classes["opacity"].confidence >= 0.91 for it in missed) <= len(missed) / 4


def dice_of_opacity(run, file):
    truth = film(int(file[:3]))[1] == OPACITY
    return dice(labelmap(run, file) == OPACITY, truth) if truth.any() else 1


def test_a_finished_run_takes_other_classes_as_it_takes_another_threshold(model, tmp_path, cli):
    write_site(tmp_path, lambda it: it, is_ill=True, seeds=FILMS[:3])
    write_png(tmp_path / "in/no bones.png", without_bones(141))
    strict = medtta.adapt(tmp_path / "in", out := tmp_path / "run", model=model, method="none")
    done = cli("adapt", tmp_path / "in", "--out", out, "--model", model, "--method", "none", "--classes", "lung")
    narrowed = medtta.open_run(out)
    assert done.returncode == 0 and [by_file(it)["no bones.png"].status for it in (strict, narrowed)] == [
        "abstained",
        "accepted",
    ]
    for result in narrowed.results:
        assert result.confidence == result.classes["lung"].confidence and "clavicles" not in result.reason
        assert result.mask.startswith("masks/") == (result.confidence >= 0.91) and (out / result.labelmap).exists()
    assert medtta.adapt(tmp_path / "in", out, model=model, method="none").results == strict.results


def test_uncertain_pixels_cover_each_class(adapted):
    for result in adapted.results[:4]:
        bones = torch.from_numpy(labelmap(adapted, result.file) == BONE).float()[None]
        edge = (F.max_pool2d(1 - bones, 3, 1, 1) * bones)[0].numpy() > 0
        assert (np.asarray(Image.open(adapted.path / result.abstention_mask)) > 0)[edge].mean() > 0.3


@pytest.mark.parametrize("layout", ["label maps", "folders"])
def test_evaluate_gives_each_class_and_a_findings_false_alarms(adapted, away, tmp_path, layout):
    run, labels = shutil.copytree(adapted.path, tmp_path / "run"), away / "labels"
    expected = {"clavicles": scores(adapted, BONE)[0], "opacity": scores(adapted, OPACITY)[0]}
    if layout == "folders":  # Without lungs, and with two ill films labelled as healthy
        labels, expected = tmp_path / "labels", {"clavicles": expected["clavicles"]}
        for seed in FILMS:
            write_png(labels / f"Clavicles/{seed}.png", film(seed)[1] == BONE)
        for seed in (101, 102, 103, 104):
            write_png(labels / f"opacity/{seed}.png", np.zeros((SIDE, SIDE)))
    evaluation = medtta.evaluate(run, labels=labels)
    assert not evaluation.problems and evaluation.overall.n == len(FILMS)
    assert {name: evaluation.overall.classes[name] for name in expected} == pytest.approx(expected)
    alarms = 0.5 if layout == "folders" else scores(adapted, OPACITY)[1]
    assert float(rows(run / "evaluation.csv")[0]["false_alarms opacity"]) == pytest.approx(alarms)
    assert "False alarms, opacity" in (run / "report.html").read_text()


def test_labels_of_the_lungs_alone_make_no_false_alarms(adapted, tmp_path):
    for seed in FILMS:
        write_png(tmp_path / f"labels/{seed}.png", film(seed)[2] / 255)
    overall = medtta.evaluate(shutil.copytree(adapted.path, tmp_path / "run"), labels=tmp_path / "labels").overall
    assert overall.dice > 0.9 and not overall.false_alarms


def test_calibration_counts_a_failure_of_any_class(model, tmp_path):
    site = write_site(tmp_path, lambda picture: picture, seeds=range(100, 116))
    run = medtta.adapt(site / "in", site / "run", model=model, method="none")
    options = {"labels": site / "labels", "state": tmp_path / "state", "rate": 0.4, "dice": 0.8}
    assert medtta.calibrate(run.path, **options).classes == {"lung": 0.8, "clavicles": 0.6, "opacity": 0.3}
    with pytest.raises(medtta.MedttaError, match="no threshold can promise"):
        medtta.calibrate(run.path, class_dice="clavicles=0.99", **options)


@pytest.mark.stress
def test_drift_names_the_class_that_has_fallen(model, tmp_path):
    options = {"model": model, "method": "none", "state": tmp_path / "state"}
    for day, draw in enumerate([lambda seed: film(seed)[0], without_bones]):
        for seed in range(20 * day, 20 * day + 20 - 8 * day):
            save(synthetic_dicom(draw(seed), str(seed)), tmp_path / f"in{day}/{seed}.dcm")
        run = medtta.adapt(tmp_path / f"in{day}", tmp_path / f"run{day}", **options)
    assert [it.partition(" has fallen")[0] for it in run.scanners[0].warnings if "fallen" in it] == [
        "Confidence in the clavicles"
    ]


def test_a_correction_of_the_lungs_keeps_what_lies_over_them(adapted, tmp_path):
    run = medtta.open_run(shutil.copytree(adapted.path, tmp_path / "run"))
    write_png(tmp_path / "lungs.png", lungs := film(101)[2])
    before = labelmap(run, "101.png")
    after = np.asarray(
        Image.open(run.path / medtta.decide(run.path, "101.png", "accept", mask=tmp_path / "lungs.png").labelmap)
    )
    assert np.array_equal(after > LUNG, before > LUNG) and np.array_equal(after == LUNG, lungs & (before <= LUNG))


def test_export_keeps_every_class_and_says_what_to_expect(adapted, unadapted, away, tmp_path):
    made = medtta.export(adapted.path, scanner=adapted.scanners[0].scanner, out=tmp_path / "bundle", steps=120)
    alone = medtta.adapt(away / "in", tmp_path / "run", model=made.path, method="none")
    assert list(made.classes) == NAMES[1:]
    assert scores(alone, OPACITY)[0] > scores(unadapted, OPACITY)[0] + 0.1
    assert scores(alone, BONE)[0] > scores(unadapted, BONE)[0] - 0.005
    assert made.classes["clavicles"][1] == pytest.approx(scores(alone, BONE)[0], abs=0.12)


@pytest.mark.parametrize("is_named", [True, False])
def test_the_plugin_adapts_and_judges_as_the_command_line_does(net, model, adapted, away, is_named):
    network = medtta.load_model(model).network if is_named else net
    steps = T.Compose(
        [medtta.LoadRadiographd("image"), T.Resized("image", (64, 64), mode="area"), T.ScaleIntensityd("image")]
    )
    after = T.Compose(
        [
            medtta.Abstaind("pred"),
            T.Invertd("pred", steps, orig_keys="image", nearest_interp=False),
            T.AsDiscreted("pred", argmax=True),
        ]
    )
    batches = list(
        DataLoader(Dataset([{"image": away / "in" / it.file} for it in adapted.results], steps), batch_size=4)
    )
    inferer, metric = medtta.AdaptiveInferer("auto"), medtta.ScannerDice()
    inferer.fit([it["image"] for it in batches], network)
    batches[0]["pred"] = inferer(batches[0]["image"], network)
    for item, result in zip(map(after, decollate_batch(batches[0])), adapted.results, strict=False):
        assert (item["pred"][0].numpy() == labelmap(adapted, result.file)).mean() > 0.97
        confidences = [it.confidence for it in result.classes.values()]  # An empty mask's rests on a single pixel.
        kept = 3 if (labelmap(adapted, result.file) == OPACITY).sum() > 20 else 2
        assert list(item["pred_class_confidences"].values())[:kept] == pytest.approx(confidences[:kept], abs=0.03)
        metric([item["pred"]], [torch.from_numpy(film(int(result.file[:3]))[2])[None]])
    assert min(metric.aggregate().values()) > 0.9


def test_scanner_dice_leaves_the_heart_out_after_inversion(sample):
    steps = [medtta.LoadRadiographd("image"), T.Resized("image", (256, 256), mode="area"), T.ScaleIntensityd("image")]
    steps = T.Compose([*steps, medtta.AddThresholdGuided("image")])
    (batch,) = DataLoader(Dataset([{"image": (path := sample / "dicom/room/chest1.dcm")}], steps))
    batch["pred"] = medtta.AdaptiveInferer("none")(batch["image"], medtta.load_model("anatomy").network.network)
    after = T.Compose(
        [T.Invertd("pred", steps, orig_keys="image", nearest_interp=False), T.AsDiscreted("pred", argmax=True)]
    )
    predicted = after(decollate_batch(batch)[0])["pred"]
    assert (predicted == 3).any() and medtta.ScannerDice()(
        [predicted], [torch.from_numpy(medtta.segment(path).mask)[None]]
    ) > 0.97


@pytest.mark.parametrize("form", ["onnx", "frozen"])
def test_input_serves_a_network_that_cant_be_trained(net, unadapted, away, tmp_path, form):
    path, example = tmp_path / f"net.{form}", torch.zeros(1, 1, 64, 64)
    if form == "onnx":
        torch.onnx.export(net, (example,), path, dynamo=False)
    else:
        torch.jit.freeze(torch.jit.trace(net, example)).save(path)
    config = {"model": {"size": 64, "normalisation": "min_max", "classes": NAMES}}
    run = medtta.adapt(away / "in", tmp_path / "run", model=path, config=config, method="input", trust_model=True)
    assert scores(run, OPACITY)[0] > scores(unadapted, OPACITY)[0] + 0.1
    assert scores(run, BONE)[0] > scores(unadapted, BONE)[0] - 0.005


def test_the_input_adapter_changes_no_weight(net):
    images = torch.stack(
        [SMALL(torch.tensor(other_scanner(film(it)[0])).float()[None]).as_tensor() for it in FILMS[:8]]
    )
    adapter, resumed = medtta.InputAdapter(net), medtta.InputAdapter(net)
    adapter.fit(images)
    resumed.load_state(state := adapter.state())
    assert adapter.outcome().adapted and not any(name.startswith(("student", "network")) for name in state)
    assert torch.equal(logits := adapter.predict(images[:2]), resumed.predict(images[:2]))
    assert (logits.argmax(1) == BONE).any()
    kept = adapter.network.state_dict()
    assert kept and all(torch.equal(it, net.state_dict()[name]) for name, it in kept.items())


@pytest.mark.stress
def test_a_model_without_lungs_works_through_every_output(tmp_path):
    net = trained(1, lambda logits, labels: F.binary_cross_entropy_with_logits(logits[:, 0], (labels == OPACITY) * 1.0))
    model = as_bundle(tmp_path / "model", net, ["opacity"])
    for seed in FILMS[:16]:
        save(synthetic_dicom(film(seed)[0] ** 1.4, str(seed)), tmp_path / f"in/{seed}.dcm")
        write_png(tmp_path / f"labels/{seed}.png", film(seed)[1] == OPACITY)
    save(synthetic_dicom(np.random.default_rng(0).random((SIDE, SIDE)), "noise"), tmp_path / "in/noise.dcm")
    runs = {
        it: medtta.adapt(tmp_path / "in", tmp_path / it, model=model, method=it, format="png,seg")
        for it in ("none", "tent", "auto")
    }
    before, _, after = (medtta.evaluate(it.path, labels=tmp_path / "labels").overall for it in runs.values())
    assert after.classes["opacity"] > max(before.classes["opacity"], 0.6) and after.false_alarms["opacity"] < 0.2

    run = runs["auto"]
    assert json.loads((run.path / "run.json").read_text())["classes"] == {"1": "opacity"}
    assert by_file(run)["noise.dcm"].confidence == 0
    assert any(it.status == "accepted" and not mask_of(run, it.file).any() for it in run.results)
    assert np.array_equal(mask_of(run, "101.dcm"), labelmap(run, "101.dcm") == 1)
    seg = pydicom.dcmread(run.path / by_file(run)["101.dcm"].mask.replace(".png", ".seg.dcm"))
    assert "lung" not in seg.SeriesDescription and np.array_equal(seg.pixel_array > 0, mask_of(run, "101.dcm"))

    write_png(tmp_path / "empty.png", np.zeros((SIDE, SIDE)))
    corrected = medtta.decide(run.path, "101.dcm", "accept", mask=tmp_path / "empty.png")
    assert not np.asarray(Image.open(run.path / corrected.labelmap)).any()


@pytest.mark.stress
def test_a_model_that_was_at_home_is_fitted_again_when_the_scanner_changes(model):
    adapter = medtta.InputAdapter(medtta.load_model(model).network, steps=20)
    for look, is_adapted in [(lambda it: it, False), (other_scanner, True)]:
        adapter.fit([SMALL(torch.tensor(look(film(it)[0])).float()[None]).as_tensor() for it in FILMS])
        assert ("adapted again" in adapter.outcome().account) == bool(adapter.stage.share) == is_adapted


def test_the_service_judges_the_classes_that_are_needed(model, tmp_path):
    save(synthetic_dicom(without_bones(141), "a"), tmp_path / "a.dcm")
    with in_process(tmp_path, model=model, classes="lung") as port:
        assert storescu(port, tmp_path / "a.dcm").returncode == 0
        (row,) = until(lambda: rows(tmp_path / "run/results.csv"))
    assert row["status"] == "accepted" and row["reason clavicles"] and not row["reason lung"]
    seg = pydicom.dcmread(next((tmp_path / "run/masks").rglob("*.seg.dcm")))
    assert [it.SegmentLabel for it in seg.SegmentSequence] == ["Lung", "Clavicles", "Opacity"]


def test_a_state_from_before_the_input_was_fitted_gains_that_from_the_same_pictures(model, adapted, away, tmp_path):
    (path,) = shutil.copytree(away / "state", tmp_path / "state").glob("scanners/*")
    kept = {name: it for name, it in read_tensors(path).items() if "input." not in name and "census." not in name}
    path.write_bytes(state_bytes(read_description(path), kept))
    run = medtta.adapt(away / "in", tmp_path / "run", model=model, state=tmp_path / "state")
    assert scores(run, OPACITY)[0] > scores(adapted, OPACITY)[0] - 0.03
