"""A label is read as its author meant it, or reported by name and cause."""

import shutil

import highdicom as hd
import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK
from helpers import dice, mask_of, write_chest, write_png
from PIL import Image
from pydicom.sr.codedict import codes

import medtta
from medtta.imaging.phantoms import chest
from medtta.io.seg import new_seg
from medtta.synthetic.dicom import save, synthetic_dicom

SHAPE, STEP = (161, 133), 2.0  # 21,413 pixels, which is 5 mod 8
PICTURE, LUNGS = chest(4, SHAPE)
ROWS, COLUMNS = np.indices(SHAPE)
RIGHT, LEFT = LUNGS & (COLUMNS < 66), LUNGS & (COLUMNS >= 66)
HEART = (np.hypot(ROWS - 95, COLUMNS - 72) < 20) & ~LUNGS
BYTES = LUNGS.astype("u1") * 255
BOX = np.s_[15:140, 10:125]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("labelled")
    save(synthetic_dicom(PICTURE, "a", ImagerPixelSpacing=[STEP, STEP]), folder / "in/ward/a.dcm")
    return medtta.adapt(folder / "in", folder / "run", method="none")


@pytest.fixture
def run(made, tmp_path):
    return medtta.open_run(shutil.copytree(made.path, tmp_path / "run"))


def placed(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def picture(name, values, **options):
    return lambda folder: Image.fromarray(values).save(placed(folder / name), **options)


def nifti(values, affine):
    return lambda folder: nibabel.save(nibabel.Nifti1Image(values.astype("f4"), affine), placed(folder / "a.nii.gz"))


def itk(name, values, spacing=STEP, origin=(0, 0), direction=(1, 0, 0, 1), **fields):
    def write(folder):
        image = SimpleITK.GetImageFromArray(np.ascontiguousarray(values).astype("u1"))
        image.SetSpacing((spacing, spacing)), image.SetOrigin(origin), image.SetDirection(direction)
        for key, value in fields.items():
            image.SetMetaData(key, value)
        SimpleITK.WriteImage(image, placed(folder / name))

    return write


def several(*writers):
    return lambda folder: [write(folder) for write in writers]


def coloured(*layers, under=0):
    result = np.broadcast_to(np.asarray(under, "u1")[..., None], (*SHAPE, 3)).copy()
    for mask, colour in layers:
        result[mask] = colour
    return result


def black_palette(folder):
    image = Image.fromarray(LUNGS.astype("u1"))
    image.putpalette([0] * 768)
    image.save(placed(folder / "a.png"))


SOFT = np.asarray(Image.fromarray(BYTES).resize((80, 80), Image.BILINEAR).resize(SHAPE[::-1], Image.BILINEAR))
NAMES = {"Segment0_Name": "Heart", "Segment0_LabelValue": "1", "Segment1_Name": "Lungs", "Segment1_LabelValue": "2"}
READABLE = {
    "rows upwards": nifti(LUNGS[::-1].T, np.diag([-STEP, STEP, 1, 1])),
    "rows first": nifti(LUNGS, np.array([[0, -STEP, 0, 0], [-STEP, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])),
    "a bare array": nifti(LUNGS.T, np.eye(4)),
    "probabilities": nifti(0.02 + 0.9 * SOFT.T / 255, None),
    "mirrored by its direction": itk("a.mha", LUNGS[:, ::-1], origin=(STEP * 132, 0), direction=(-1, 0, 0, 1)),
    "cropped": itk("a.nrrd", LUNGS[BOX], origin=(STEP * 10, STEP * 15)),
    "cropped and flipped": itk("a.nrrd", LUNGS[BOX][::-1], origin=(STEP * 10, STEP * 139), direction=(1, 0, 0, -1)),
    "twice the resolution": picture("a.png", BYTES.repeat(2, 0).repeat(2, 1)),
    "a lower resolution": picture("a.png", np.asarray(Image.fromarray(BYTES).resize((100, 121), Image.BOX))),
    "named segments": itk("a.seg.nrrd", HEART + 2 * LUNGS, **NAMES),
    "grey edges": picture("a.png", SOFT),
    "jpeg": picture("a.jpg", BYTES, quality=70),
    "gif": picture("a.gif", BYTES),
    "tiff": picture("a.TIF", LUNGS),
    "two lungs": picture("a.png", (RIGHT + 2 * LEFT).astype("u1")),
    "lungs and heart": picture("a.png", (3 * RIGHT + LEFT + 2 * HEART).astype("u1")),
    "greys for classes": picture("a.png", (255 * LUNGS + 85 * HEART).astype("u1")),
    "a finding in a lung": picture("a.png", (LUNGS + (np.hypot(ROWS - 70, COLUMNS - 40) < 6)).astype("u1")),
    "alpha alone": picture("a.png", np.dstack([0 * BYTES] * 3 + [BYTES])),
    "blue on black": picture("a.png", coloured((LUNGS, (0, 0, 128)))),
    "red on white": picture("a.png", coloured((LUNGS, (255, 0, 0)), under=255)),
    "painted on the radiograph": picture("a.png", coloured((LUNGS, (0, 255, 0)), under=255 * PICTURE)),
    "colours for classes": picture("a.png", coloured((RIGHT, (255, 0, 0)), (LEFT, (0, 255, 0)), (HEART, (0, 0, 255)))),
    "a black palette": black_palette,
    "a suffix": picture("ward/a_mask.png", BYTES),
    "a prefix": picture("Mask-A.png", BYTES),
    "a folder for each lung": several(
        picture("ManualMask/leftMask/a.png", LEFT), picture("ManualMask/rightMask/a.png", RIGHT)
    ),
    "a file for each organ": several(
        *(picture(f"a_{name}.png", it) for name, it in [("left_lung", LEFT), ("right_lung", RIGHT), ("heart", HEART)])
    ),
    "beside the images": several(picture("images/a.png", (255 * PICTURE).astype("u1")), picture("masks/a.png", BYTES)),
}


@pytest.mark.parametrize("name", READABLE)
def test_reads_as_its_author_meant(run, tmp_path, name):
    READABLE[name](tmp_path / "labels")
    evaluation = medtta.evaluate(run.path, labels=tmp_path / "labels")
    assert evaluation.problems == []
    assert evaluation.overall.dice == pytest.approx(dice(mask_of(run, "ward/a.dcm"), LUNGS), abs=0.004)


ZONES = LUNGS * (1 + (COLUMNS >= 66) + 2 * (ROWS > 65))
REPORTED = {
    "empty": picture("a.png", 0 * BYTES),
    "inverted": picture("a.png", 255 - BYTES),
    "such as a radiograph": picture("a.png", (255 * PICTURE).astype("u1")),
    "better mirrored": picture("a.png", BYTES[:, ::-1]),
    "better flipped top to bottom": picture("a.png", BYTES[::-1]),
    "is it transposed": picture("a.png", BYTES.T),
    "not 133 x 161": picture("a.png", BYTES[:120]),
    "lies in another folder": picture("another ward/a.png", BYTES),
    "test/a.png has its name": picture("test/a.png", BYTES),
    "left lung alone": picture("left_lung/a.png", LEFT),
    "neither names nor shapes": picture("a.png", ZONES.astype("u1")),
    "none of its segments is a lung": itk("a.nrrd", HEART, Segment0_Name="heart"),
    "its format, a table": lambda folder: placed(folder / "masks.csv").write_text("a,1 5"),
}


@pytest.mark.parametrize("cause", REPORTED)
def test_what_cant_be_read_so_is_reported(run, tmp_path, cause):
    REPORTED[cause](tmp_path / "labels")
    with pytest.raises(medtta.MedttaError, match=cause):
        medtta.evaluate(run.path, labels=tmp_path / "labels")


def test_our_own_seg_reads_back_whatever_its_size(made, run, tmp_path):
    placed(tmp_path / "labels/x").write_bytes(new_seg(LUNGS, (), made.path.parent / "in/ward/a.dcm", "accepted"))
    assert medtta.evaluate(run.path, labels=tmp_path / "labels").overall.dice == pytest.approx(
        dice(mask_of(run, "ward/a.dcm"), LUNGS)
    )


def test_a_seg_of_several_images_gives_each_its_own_frames(tmp_path):
    empty = dict.fromkeys(
        ("PatientBirthDate", "PatientSex", "StudyID", "StudyDate", "StudyTime", "AccessionNumber"), ""
    )
    shared = {"StudyInstanceUID": "1.2", "SeriesInstanceUID": "1.3", "PatientOrientation": ["L", "F"]} | empty
    lungs = [write_chest(tmp_path / f"in/{seed}", seed, **shared) for seed in range(2)]
    sources = [pydicom.dcmread(tmp_path / f"in/{seed}") for seed in range(2)]
    segment = hd.seg.SegmentDescription(1, "both", codes.SCT.AnatomicalStructure, codes.SCT.Lung, "MANUAL")
    frames, numbers = np.stack(lungs), ("1.4", 1, "1.5", 1, "maker", "model", "1", "1")
    seg = hd.seg.Segmentation(sources[:1], frames[:1], "BINARY", [segment], *numbers)
    other = hd.seg.Segmentation(sources[1:], frames[1:], "BINARY", [segment], *numbers)
    seg.PerFrameFunctionalGroupsSequence.append(other.PerFrameFunctionalGroupsSequence[0])
    seg.NumberOfFrames, seg.PixelData = 2, pydicom.pixels.pack_bits(frames.astype("u1"))
    seg.save_as(placed(tmp_path / "labels/both.dcm"))

    run = medtta.adapt(tmp_path / "in", tmp_path / "run", method="none")
    scores = [score.dice for score in medtta.evaluate(run.path, labels=tmp_path / "labels").files]
    assert scores == pytest.approx([dice(mask_of(run, str(seed)), lungs[seed]) for seed in range(2)])


def test_a_data_set_with_its_labels_inside_and_suffixes_on_its_images(tmp_path):
    write_png(tmp_path / "set/imagesTr/case_1_0000.png", PICTURE)
    write_png(tmp_path / "set/labelsTr/case_1.png", LUNGS)
    run = medtta.adapt(tmp_path / "set", tmp_path / "run", method="none")
    assert [result.status for result in run.results] == ["accepted", "skipped"]
    for labels in ("set", "set/labelsTr"):
        evaluation = medtta.evaluate(run.path, labels=tmp_path / labels)
        assert (evaluation.overall.n, evaluation.problems) == (1, []) and evaluation.overall.dice > 0.9


def test_training_refuses_a_flipped_label(export, tmp_path):
    Image.open(export / "labels/A1.png").transpose(Image.FLIP_TOP_BOTTOM).save(export / "labels/A1.png")
    with pytest.raises(medtta.MedttaError, match=r"A1\.dcm.*flipped top to bottom"):
        medtta.train({"size": 64}, images=export / "dicom", labels=export / "labels", out=tmp_path / "model")
