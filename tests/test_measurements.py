"""measurements.csv, the cardiothoracic ratio, and crops."""

import numpy as np
import pytest
from helpers import SHAPE, mask_of, rows, write_chest, write_png
from PIL import Image

import medtta
from medtta.imaging.phantoms import chest

OPTIONS = {"model": "anatomy", "method": "none"}


def boxes(shape=SHAPE, speck=False):
    """Lungs that span 100 columns, and a heart of 45."""
    numbers = np.zeros(shape, "u1")
    numbers[25:105, 14:54], numbers[25:85, 74:114], numbers[86:116, 55:100] = 1, 2, 3
    if speck:
        numbers[3:6, 1:4], numbers[150:153, 5:8] = 1, 3
    return numbers


def corrected(run, folder, numbers):
    Image.fromarray(np.ascontiguousarray(numbers)).save(folder / "label.png")
    return medtta.decide(run.path, "a.dcm", "accept", mask=folder / "label.png")


def table(run):
    return {it.pop("class"): it for it in rows(run.path / "measurements.csv")}


@pytest.mark.parametrize("turn", [lambda it: it, np.rot90])
def test_shapes_of_known_size_with_unequal_spacing_follow_a_correction(tmp_path, turn):
    write_chest(tmp_path / "a.dcm", 1, turn, ImagerPixelSpacing=[2, 3], ViewPosition="AP")
    run = medtta.adapt(tmp_path / "a.dcm", tmp_path / "run", **OPTIONS)
    own = table(run)
    assert sum(int(own[it]["area_px"]) for it in ("right lung", "left lung")) == mask_of(run, "a.dcm").sum()

    result, heart = corrected(run, tmp_path, turn(boxes())), table(run)["heart"]
    place = np.argwhere(turn(boxes()) == 3)
    assert [float(heart[it]) for it in ("area_px", "area_mm2", "top", "left", "bottom", "right")] == [
        1350,
        8100,
        *place.min(0),
        *place.max(0) + 1,
    ]
    assert (result.cardiothoracic_ratio, result.view, heart["spacing_kind"]) == (0.45, "AP", "detector")
    assert corrected(run, tmp_path, turn(boxes(speck=True))).cardiothoracic_ratio == 0.45

    assert medtta.decide(run.path, "a.dcm", "reject", classes="heart").cardiothoracic_ratio is None
    assert [*table(run)] == ["right lung", "left lung"]
    medtta.decide(run.path, "a.dcm", "reject")
    assert table(run) == {}
    for _ in range(4):
        medtta.decide(run.path, "a.dcm", "undo")
    assert table(run) == own


@pytest.mark.parametrize(
    ("tags", "pixel", "kind"),
    [
        ({"ImagerPixelSpacing": None}, None, ""),
        ({"ImagerPixelSpacing": [2, 2], "PixelSpacing": [2, 2]}, 4, "detector"),
        ({"ImagerPixelSpacing": [2, 2], "PixelSpacing": [1.5, 1.5]}, 2.25, "calibrated"),
        (
            {"ImagerPixelSpacing": None, "PixelSpacing": [1, 2], "PixelSpacingCalibrationType": "FIDUCIAL"},
            2,
            "calibrated",
        ),
        ({"ImagerPixelSpacing": None, "PixelSpacing": [1, 2]}, 2, "unstated"),
    ],
)
def test_millimetres_only_where_the_spacing_is_known_and_of_what_kind(tmp_path, tags, pixel, kind):
    write_chest(tmp_path / "a.dcm", 1, **tags)
    made = medtta.segment(tmp_path / "a.dcm")
    lung = made.measurements["lung"]
    assert (lung["area_px"], lung["area_mm2"], lung["spacing_kind"]) == (
        made.mask.sum(),
        pixel and pixel * made.mask.sum(),
        kind,
    )


def test_a_cut_off_lung_gives_no_ratio_and_no_true_area_even_once_accepted(tmp_path):
    write_chest(tmp_path / "in/a.dcm", 1, lambda it: it[:, :96], ImagerPixelSpacing=[2, 2])
    write_chest(tmp_path / "in/b.dcm", 1)
    run = medtta.adapt(tmp_path / "in", tmp_path / "run", **OPTIONS)
    whole = medtta.segment(tmp_path / "in/b.dcm", model="anatomy", config={"method": "none"}).cardiothoracic_ratio
    assert [it.cardiothoracic_ratio for it in run.results] == [None, whole] and 0.3 < whole < 0.5
    assert medtta.decide(run.path, "a.dcm", "accept").cardiothoracic_ratio is None
    cut = [it for it in rows(run.path / "measurements.csv") if it["file"] == "a.dcm"]
    assert len(cut) == 3 and all(not it["area_mm2"] and "whole chest" in it["note"] for it in cut)


def test_a_crop_is_upright_holds_the_lungs_with_a_margin_and_follows_a_correction(tmp_path):
    write_png(tmp_path / "a.png", np.rot90(picture := chest(1, SHAPE)[0], 2))
    run = medtta.adapt(tmp_path / "a.png", tmp_path / "run", format="crop", method="none")

    def is_cut_to(lungs):
        (top, left), (bottom, right) = np.argwhere(lungs).min(0), np.argwhere(lungs).max(0) + 1
        margin = round(0.05 * max(bottom - top, right - left))
        expected = 255 * picture[top - margin : bottom + margin, left - margin : right + margin]
        crop = np.asarray(Image.open(run.path / "crops/a.png.png"))
        return crop.shape == expected.shape and np.corrcoef(crop.ravel(), expected.ravel())[0, 1] > 0.999

    assert is_cut_to(np.rot90(mask_of(run, "a.png"), 2))
    write_png(tmp_path / "label.png", np.rot90(np.isin(boxes(speck=True), [1, 2]), 2))
    medtta.decide(run.path, "a.png", "accept", mask=tmp_path / "label.png")
    assert is_cut_to(np.isin(boxes(), [1, 2]))
    medtta.decide(run.path, "a.png", "reject")
    assert not (run.path / "crops/a.png.png").exists()
