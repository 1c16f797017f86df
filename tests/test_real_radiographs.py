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
