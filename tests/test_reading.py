"""One picture reads the same however it is stored."""

import zipfile

import numpy as np
import pytest
import SimpleITK
from helpers import dice, mask_of, write_png
from PIL import Image
from pydicom import uid
from writers import (
    PICTURE,
    WRITERS,
    compressed,
    j2k,
    scaled,
    stored,
    twelve,
)

import medtta
from medtta.imaging.phantoms import chest
from medtta.io.radiograph import read_radiograph
from medtta.synthetic.dicom import save


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    for name, write in WRITERS.items():
        write(folder / name)
    write_png(folder / "plain.png", PICTURE)
    return folder


def read(path, **options):
    return medtta.LoadRadiograph(**options)(path)[0].numpy() / 255


@pytest.mark.parametrize("name", WRITERS)
def test_reads_as_a_viewer_shows_it(folder, name):
    assert np.abs(read(folder / name) - PICTURE).mean() < 0.004
    small = read(folder / name, min_side=60)
    expected = np.asarray(Image.fromarray(PICTURE).resize(small.shape[::-1], Image.Resampling.BOX))
    assert 60 <= min(small.shape) < 120
    assert np.abs(small - expected).mean() < 0.008


def test_one_picture_gives_one_mask(folder, tmp_path):
    run = medtta.adapt(folder, tmp_path / "run")
    assert {result.status for result in run.results} == {"accepted"}
    assert min(dice(mask_of(run, name), mask_of(run, "plain.png")) for name in WRITERS) >= 0.99


@pytest.mark.parametrize("seed", range(8))
def test_reduced_jpeg_2000_of_any_size_stays_in_place(tmp_path, seed):
    shape = np.random.default_rng(seed).integers(260, 400, 2)
    ramp = (np.arange(shape[0])[:, None] + 0.5) / shape[0] / 2 + (np.arange(shape[1]) + 0.5) / shape[1] / 2
    dataset = stored(scaled(0, 4095, picture=ramp), window=(2048, 4096))
    save(compressed(dataset, uid.JPEG2000Lossless, j2k), tmp_path / "a")
    small = read(tmp_path / "a", min_side=60)
    expected = np.asarray(Image.fromarray(ramp.astype("f4")).resize(small.shape[::-1], Image.Resampling.BILINEAR))
    assert small.shape == tuple(-(-shape // 4))
    assert np.abs(small - expected)[3:-3, 3:-3].max() < 0.001


def test_a_clipping_window_is_applied_before_shrinking(tmp_path):
    stripes = np.tile(np.array([0, 0, 0, 4000], "u2"), (128, 32))
    save(stored(stripes, window=(500, 1000)), tmp_path / "a")
    assert read(tmp_path / "a", min_side=32) == pytest.approx(0.25)


@pytest.mark.parametrize("photometric", ["MONOCHROME1", "MONOCHROME2"])
@pytest.mark.parametrize("padding", [0, 4095])
def test_padding_is_black_and_stays_out_of_the_range(tmp_path, photometric, padding):
    values = scaled(2000, 1000) if photometric == "MONOCHROME1" else scaled(1000, 2000)
    dataset = stored(
        np.pad(values, 20, constant_values=padding), photometric=photometric, RescaleIntercept=7, RescaleSlope=3
    )
    dataset.add_new("PixelPaddingValue", "US", padding)
    save(dataset, tmp_path / "a")
    assert np.abs(read(tmp_path / "a") - np.pad(PICTURE, 20)).max() < 0.002


SHUTTERS = {
    "RECTANGULAR": {
        "ShutterLeftVerticalEdge": 51,
        "ShutterRightVerticalEdge": 200,
        "ShutterUpperHorizontalEdge": 11,
        "ShutterLowerHorizontalEdge": 290,
    },
    "CIRCULAR": {"CenterOfCircularShutter": [200, 125], "RadiusOfCircularShutter": 90},
    "POLYGONAL": {"VerticesOfThePolygonalShutter": [10, 125, 300, 220, 300, 30]},
}


@pytest.mark.parametrize("shape", SHUTTERS)
def test_shuttered_areas_are_black_after_polarity(tmp_path, shape):
    tags = {"ShutterShape": shape, "window": (2048, 4096)} | SHUTTERS[shape]
    save(stored(scaled(4095, 0), photometric="MONOCHROME1", **tags), tmp_path / "a")
    shown = read(tmp_path / "a")
    assert shown[:120, :45].max() == 0
    assert shown[200:270, 100:150] == pytest.approx(PICTURE[200:270, 100:150], abs=0.001)


def test_a_scanners_polarity_can_be_overridden(tmp_path):
    save(twelve(PhotometricInterpretation="MONOCHROME1"), tmp_path / "a.dcm")
    assert "negative" in medtta.adapt(tmp_path / "a.dcm", tmp_path / "one").results[0].note
    fixed = medtta.adapt(tmp_path / "a.dcm", tmp_path / "two", config={"polarity": {"synthetic": "MONOCHROME2"}})
    assert (fixed.results[0].status, fixed.results[0].note) == ("accepted", "")


def test_a_zip_archive_is_read_like_a_folder(folder, tmp_path):
    names = ["jpeg 2000.dcm", "deflated.dcm", "16 bits.tif", "itk.mha", "float.nii.gz"]
    (tmp_path / "in").mkdir()
    with zipfile.ZipFile(tmp_path / "in/Export.ZIP", "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.write(folder / name, f"study/{name}")
        archive.write(folder / "plain.png", "/rooted.png")
        archive.writestr("../../out.png", (folder / "plain.png").read_bytes())
        archive.writestr("inner.zip", b"PK")
    (tmp_path / "in/cut.zip").write_bytes((tmp_path / "in/Export.ZIP").read_bytes()[:9000])
    run = medtta.adapt(tmp_path / "in", tmp_path / "deep/run", format="png,nifti,seg", method="none")
    statuses = {result.file.removeprefix("Export.ZIP/"): result.status for result in run.results}
    others = {"rooted.png": "accepted", "../../out.png": "failed", "inner.zip": "skipped", "cut.zip": "failed"}
    assert statuses == {f"study/{name}": "accepted" for name in names} | others
    assert [path.name for path in (tmp_path / "deep").iterdir()] == ["run"]


def test_a_detached_header_reads_only_the_file_beside_it(tmp_path):
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(scaled(0, 4095)), tmp_path / "a.mhd")
    assert np.abs(read(tmp_path / "a.mhd") - PICTURE).mean() < 0.004
    (tmp_path / "in").mkdir()
    (tmp_path / "in/b.mhd").write_text((tmp_path / "a.mhd").read_text().replace("a.raw", "../a.raw"))
    assert "not one file beside it" in medtta.scan(tmp_path / "in").left_out[0].reason


@pytest.mark.parametrize(
    "tags",
    [
        {"ShutterShape": "RECTANGULAR"} | dict.fromkeys(SHUTTERS["RECTANGULAR"], 0),
        {"ShutterShape": "CIRCULAR", "CenterOfCircularShutter": [0, 0], "RadiusOfCircularShutter": 0},
        {"ShutterShape": "CIRCULAR", "CenterOfCircularShutter": [90, 90], "RadiusOfCircularShutter": -1},
        {"ShutterShape": "CIRCULAR", "CenterOfCircularShutter": [9000, 9000], "RadiusOfCircularShutter": 90},
        {"ShutterShape": "POLYGONAL", "VerticesOfThePolygonalShutter": [1, 1, 100, 100, 200, 200]},
    ],
)
def test_a_shutter_that_encloses_nothing_hides_nothing(tmp_path, tags):
    save(stored(scaled(0, 4095), window=(2048, 4096), **tags), tmp_path / "a")
    assert read(tmp_path / "a") == pytest.approx(PICTURE, abs=0.001)


def in_colour(path, colours):
    save(stored(np.rint(255 * colours).astype("u1"), 8, "RGB", Modality="OT"), path)
    return path


@pytest.mark.parametrize(
    ("dark", "light"), [(0, (0.72, 0.86, 1)), ((0, 0.05, 0.3), 1), (0, (0, 0, 1)), (0, (1, 0.7, 0.4))]
)
def test_a_tinted_radiograph_is_read_as_grey(tmp_path, dark, light):
    shown = read(in_colour(tmp_path / "a", np.add(dark, PICTURE[..., None] * np.subtract(light, dark))))
    assert np.corrcoef(shown.ravel(), PICTURE.ravel())[0, 1] > 0.999 and shown.std() > 0.6 * PICTURE.std()


def test_pictures_in_real_colour_are_skipped(tmp_path):
    marked = np.stack([PICTURE] * 3, -1)
    marked[100:130, 100:130] = 1, 0, 0
    in_colour(tmp_path / "in/marked", marked)
    in_colour(tmp_path / "in/photograph", np.stack([PICTURE, PICTURE[::-1], PICTURE[:, ::-1]], -1))
    in_colour(tmp_path / "in/heat map", np.clip(3 * PICTURE[..., None] - np.arange(3), 0, 1))
    in_colour(tmp_path / "in/blue to yellow", np.stack([PICTURE, PICTURE, 1 - PICTURE], -1))
    write_png(tmp_path / "in/plain.png", PICTURE)
    skipped = [it.reason for it in medtta.adapt(tmp_path / "in", tmp_path / "run").results if it.status == "skipped"]
    assert len(skipped) == 4 and all("colour" in it for it in skipped)


def test_large_jpeg_2000_is_decoded_near_the_models_size_and_gives_the_mask_of_the_whole(tmp_path):
    picture = np.asarray(Image.fromarray(chest(0)[0]).resize((1200, 900), Image.Resampling.BICUBIC)).clip(0, 1)
    dataset = stored(scaled(0, 4095, picture=picture), window=(2048, 4096))
    save(dataset, tmp_path / "plain")
    save(compressed(dataset, uid.JPEG2000Lossless, j2k), tmp_path / "packed")
    assert dice(*(medtta.segment(tmp_path / it).mask for it in ("plain", "packed"))) > 0.995
    decoded = read_radiograph(tmp_path / "packed", medtta.load_model().preprocessing.shrink).pixels
    assert decoded.shape == (2 * 225, 2 * 300) and decoded.min() >= 0
