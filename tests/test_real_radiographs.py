"""On public radiographs that can't be committed. These skip without them."""

import shutil

import numpy as np
import pytest
from helpers import by_file, dice, mask_of, rows, write_png
from PIL import Image

import medtta
from medtta.anatomy.reference import load_reference, reference_input
from medtta.networks.reference import HEART, LUNG, WHOLE_LUNG


def test_vendor_files_do_what_is_expected_of_them(shared, tmp_path):
    run = medtta.adapt(shared / "vendor_dicom/files", tmp_path / "run")
    for row in rows(shared / "vendor_dicom/expected.csv"):
        result = by_file(run)[row["file"]]
        allowed = {
            "accepted": result.status == "accepted",
            "mask": result.mask,
            "not accepted": result.reason,
            "any": True,
        }
        assert allowed[row["expected"]], result
    assert dice(mask_of(run, "philips_cr_chest_j2k.dcm"), mask_of(run, "philips_cr_chest_jpegls.dcm")) > 0.99


@pytest.mark.parametrize("model", ["stock_batch"])
def test_stock_bundles_are_followed_at_home_and_odd_pictures_put_right(shared, tmp_path, model):
    site = shared / "sites/shenzhen_test"
    paths = sorted(site.glob("images/*"))[:6]
    (tmp_path / "in").mkdir()
    for path, odd in zip(paths, [np.flipud, np.rot90, lambda it: 1 - it] * 2, strict=True):
        shutil.copy(path, tmp_path / "in")
        write_png(tmp_path / "in" / f"odd {path.name}", odd(np.asarray(Image.open(path).convert("L")) / 255))
    run = medtta.adapt(tmp_path / "in", tmp_path / "run", model=shared / "models" / model)
    assert [(result.status, bool(result.note)) for result in run.results] == [("accepted", it > 5) for it in range(12)]
    assert dice(mask_of(run, paths[1].name), np.rot90(mask_of(run, f"odd {paths[1].name}"), 3)) > 0.99
    assert "already right" in run.scanners[0].account
    assert medtta.evaluate(run.path, labels=site / "masks").overall.dice > 0.94


@pytest.mark.parametrize("site", ["guangzhou", "hannover"])
def test_children_and_adults_each_have_both_conventions(shared, site):
    """Scores can't show this, since these sites leave the heart unscored."""
    for path in sorted((shared / "sites" / site).glob("images/*"))[:4]:
        image = reference_input(medtta.LoadRadiograph()(path).as_tensor()[None])
        found = medtta.TIGUNetPlusPlus.forward(load_reference().network, image)[0] > 0
        assert found[LUNG][found[HEART]].float().mean() < 0.15 < found[WHOLE_LUNG][found[HEART]].float().mean()
        assert found[HEART].sum() > 0.15 * found[LUNG].sum()


def test_real_slices_and_other_parts_are_never_accepted(shared, tmp_path):
    (tmp_path / "in").mkdir()
    for path in shared.glob("not_frontal/[clm]*0[0-5].jpg"):
        shutil.copy(path, tmp_path / "in")
    assert medtta.adapt(tmp_path / "in", tmp_path / "run").counts["abstained"] == 24


@pytest.mark.parametrize(
    ("model", "site", "least"),
    [
        pytest.param("stock_clavicles_softmax", "jsrt", {"heart": 0.93, "clavicles": 0.85}, marks=pytest.mark.stress),
        ("stock_clavicles_softmax", "jsrt_bedside", {"heart": 0.9, "clavicles": 0.8}),
        pytest.param("stock_no_lungs", "jsrt_flat", {"clavicles": 0.75}, marks=pytest.mark.stress),
        pytest.param("stock_infection", "infection", {"infection": 0.55}, marks=pytest.mark.stress),
    ],
)
def test_no_class_of_a_stock_model_falls_under_none(shared, tmp_path, model, site, least):
    (tmp_path / "in").mkdir()
    for path in sorted((shared / "sites" / site).glob("images/*"))[::7]:
        shutil.copy(path, tmp_path / "in")
    for name in least:
        shutil.copytree(shared / "sites" / site / name, tmp_path / "labels" / name)
    before, after = (
        medtta.adapt(tmp_path / "in", tmp_path / it, model=shared / "models" / model, method=it)
        for it in ("none", "auto")
    )
    before, after = (medtta.evaluate(it.path, labels=tmp_path / "labels").overall.classes for it in (before, after))
    assert all(after[name] > max(before[name] - 0.005, least[name]) for name in least), (before, after)


def test_a_slight_trim_is_noted_and_a_real_cut_is_flagged(shared):
    path = sorted((shared / "sites/shenzhen_test").glob("images/*"))[0]
    picture = np.asarray(Image.open(path).convert("L"))
    left, right = np.flatnonzero(medtta.segment(picture).mask.any(0))[[0, -1]]
    trimmed, cut = (medtta.segment(picture[:, left + (right - left) // part :]) for part in (16, 5))
    assert trimmed.accepted and "slightly trims the outer side of the right lung" in trimmed.note
    assert not cut.accepted and "cuts off the outer side of the right lung" in cut.reason


@pytest.mark.parametrize("is_ill", [False, True], ids=["all healthy", "all ill"])
@pytest.mark.stress
def test_a_finding_is_told_from_anatomy_without_its_name(shared, tmp_path, is_ill):
    site = shared / "sites/infection_bedside"
    labels = [it for it in sorted(site.glob("infection/*")) if np.asarray(Image.open(it)).any() == is_ill][:8]
    (tmp_path / "in").mkdir()
    for label in labels:
        shutil.copy(site / "images" / label.name, tmp_path / "in")
    config = {"model": {"classes": ["background", "lung", "other"]}, "auto": {"steps": 0}}
    run = medtta.adapt(tmp_path / "in", tmp_path / "run", model=shared / "models/stock_infection", config=config)
    shown = [(np.asarray(Image.open(run.path / it.labelmap)) == 2).mean() > 0.01 for it in run.results]
    assert "may lack: other." in run.scanners[0].account and abs(np.mean(shown) - is_ill) < 0.4
    assert is_ill or any(it.status == "accepted" for it in run.results)
