"""Labels as labelling tools export them, and labelmap.txt."""

import base64
import io
import json
from itertools import groupby

import numpy as np
import pytest
from helpers import dice, mask_of
from PIL import Image
from scipy import ndimage
from skimage import measure
from test_labels import BYTES, HEART, LEFT, LUNGS, PICTURE, RIGHT, SHAPE, coloured, made, picture, placed, run, several

import medtta

__all__ = ["made", "run"]
ORGANS = {"Right Lung": RIGHT, "Left Lung": LEFT, "Heart": HEART}
HEIGHT, WIDTH = SHAPE


def text(name, content):
    return lambda folder: placed(folder / name).write_text(content if isinstance(content, str) else json.dumps(content))


def corners(mask):
    return (max(measure.find_contours(mask, 0.5), key=len)[:, ::-1] + 0.5).tolist()


def counts(values):
    return [0] * int(values[0]) + [len(list(part)) for _, part in groupby(values)]


def runs(values, relative=False):
    found = np.array(counts(values)[:-1])
    if not relative:
        found[::2] = found.cumsum()[::2] + 1
    return " ".join(map(str, found))


def labelme(shapes):
    return text("a.json", {"shapes": shapes, "imagePath": "a.png", "imageHeight": HEIGHT, "imageWidth": WIDTH})


def as_patch(mask):
    Image.fromarray(mask[10:, 5:]).save(content := io.BytesIO(), "PNG")
    return {
        "shape_type": "mask",
        "points": [[5, 10], [WIDTH, HEIGHT]],
        "mask": base64.b64encode(content.getvalue()).decode(),
    }


def coco(outline):
    content = {
        "images": [{"id": 7, "file_name": "images/a.png", "height": HEIGHT, "width": WIDTH}],
        "categories": [{"id": number, "name": name} for number, name in enumerate(ORGANS)],
        "annotations": [
            {"image_id": 7, "category_id": number, "segmentation": outline(it)}
            for number, it in enumerate(ORGANS.values())
        ],
    }
    return text("annotations/instances.json", content)


def cvat_xml():
    points = ";".join(f"{x},{y}" for x, y in corners(RIGHT))
    rle = ", ".join(map(str, counts(LEFT[10:150, 60:].ravel())))
    marks = f'<polygon label="lung" points="{points}"/><points label="carina" points="1,1"/>'
    marks += f'<mask label="lung" rle="{rle}" top="10" left="60" height="140" width="{WIDTH - 60}"/>'
    return text(
        "annotations.xml",
        f'<annotations><image name="a.png" height="{HEIGHT}" width="{WIDTH}">{marks}</image></annotations>',
    )


def chexmask(separator=",", title=""):
    rows = [["dicom_id", "Dice RCA (Mean)", "Landmarks", *ORGANS, "Height", "Width"]]
    rows += [[], ["a", 0.9, '"[[1 2]\n [3 4]]"', *(runs(it.ravel()) for it in ORGANS.values()), *SHAPE]]
    return text("masks.csv", title + "\n".join(separator.join(map(str, row)) for row in rows))


def outlined(width, numbers=LUNGS):
    return np.select([numbers > 0, ndimage.binary_dilation(numbers, iterations=width)], [numbers, 255]).astype("u1")


POLYGONS = [{"label": name, "points": corners(it), "shape_type": "polygon"} for name, it in ORGANS.items()]
CVAT_LEGEND = text(
    "labelmap.txt", "# label:color_rgb:parts:actions\nbackground:0,0,0::\nheart:61,245,60::\nlung:61,245,61::\n"
)
ZONES = (LUNGS * (1 + LEFT + 2 * (np.arange(HEIGHT) > 65)[:, None]) + 9 * HEART).astype("u1")
EXPORTS = {
    "labelme": labelme([*POLYGONS, {"label": "lung", "points": [[1, 1]], "shape_type": "point"}]),
    "labelme beside its picture": several(labelme(POLYGONS), picture("a.png", (255 * PICTURE).astype("u1"))),
    "labelme's masks": labelme([{"label": name} | as_patch(it) for name, it in ORGANS.items()]),
    "COCO's polygons": coco(lambda it: [np.ravel(corners(it)).tolist()]),
    "COCO's counts": coco(lambda it: {"size": SHAPE, "counts": counts(it.T.ravel())}),
    "CVAT for images": cvat_xml(),
    "CVAT's masks": several(
        CVAT_LEGEND,
        picture("SegmentationClass/a.png", coloured((LUNGS, (61, 245, 61)), (HEART, (61, 245, 60)))),
        picture("SegmentationObject/a.png", coloured((LEFT, (128, 0, 0)))),
        text("ImageSets/Segmentation/default.txt", "a"),
    ),
    "CVAT's indexed masks": several(CVAT_LEGEND, picture("SegmentationClass/a.png", (2 * LUNGS + HEART).astype("u1"))),
    "CheXmask": chexmask(),
    "CheXmask from a spreadsheet": chexmask(";", "Masks of ward 3\n"),
    "Kaggle": text("train.csv", f"ImageId,EncodedPixels\na.dcm,{runs(RIGHT.T.ravel())}\na.dcm,{runs(LEFT.T.ravel())}"),
    "SIIM": text("train-rle.csv", f"ImageId, EncodedPixels\na, {runs(LUNGS.T.ravel(), relative=True)}"),
    "a thin void outline": picture("a.png", outlined(1)),
    "a thick void outline": picture("a.png", outlined(6)),
    "a void outline around classes": picture("a.png", outlined(2, RIGHT + 2 * LEFT + 3 * HEART)),
    "values that the user names": several(
        picture("a.png", ZONES), text("labelmap.txt", "".join(f"Lung: {it}\r\n" for it in range(1, 5)) + "\nheart : 9")
    ),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_gives_the_dice_of_the_plain_mask(run, tmp_path, name):
    EXPORTS[name](tmp_path / "labels")
    evaluation = medtta.evaluate(run.path, labels=tmp_path / "labels")
    assert evaluation.problems == []
    assert evaluation.overall.dice == pytest.approx(dice(mask_of(run, "ward/a.dcm"), LUNGS), abs=0.001)


def test_cocos_compressed_counts_are_read_as_pycocotools_writes_them(run, tmp_path):
    expected = np.zeros(SHAPE, bool)
    expected[30:110, 20:26] = expected[45:100, 26:31] = expected[35:120, 80:90] = True
    coco(lambda it: {"size": SHAPE, "counts": "bU3`2a2000000000?WO:0000000Wf7n0kXH00000000000000000Xg6"})(
        tmp_path / "labels"
    )
    evaluation = medtta.evaluate(run.path, labels=tmp_path / "labels/annotations/instances.json")
    assert evaluation.overall.dice == pytest.approx(dice(mask_of(run, "ward/a.dcm"), expected))


REPORTED = {
    "neither names nor shapes.*labelmap.txt": picture("a.png", ZONES * ~HEART),
    "may be classes or a soft edge.*labelmap.txt": picture(
        "a.png", np.where(outlined(1) == 255, 200, LUNGS).astype("u1")
    ),
    "the value 255, which labelmap.txt doesn't list": several(picture("a.png", BYTES), text("labelmap.txt", "lung: 1")),
    "line 2: 1 already means lung": text("labelmap.txt", "lung: 1\nheart: 1"),
    "line 1: give a class and its value": text("labelmap.txt", "lung is red"),
    "make no shape along the columns.*Order": text("a.csv", f"id,rle\na,{runs(LUNGS.ravel())}"),
    "add up to 7 pixels": coco(lambda _: {"counts": [3, 4]}),
    "box without an outline": coco(lambda _: []),
    "neither labelme's nor COCO's": text("dataset.json", {"labels": {}}),
    "damaged": text("a.json", '{"shapes": [{'),
    "past the limit": text("a.json", {"shapes": POLYGONS, "imageHeight": 10**6, "imageWidth": 10**6}),
    "1 of its pictures, such as b, match no": text("a.csv", "id,rle\nb,1 2"),
}


@pytest.mark.parametrize("cause", REPORTED)
def test_what_cant_be_read_surely_is_reported_with_the_way_out(run, tmp_path, cause):
    REPORTED[cause](tmp_path / "labels")
    with pytest.raises(medtta.MedttaError, match=cause):
        medtta.evaluate(run.path, labels=tmp_path / "labels")


def test_the_output_says_how_the_values_were_read(run, cli, tmp_path):
    EXPORTS["a void outline around classes"](tmp_path / "labels")
    said = "PNG with a void outline: 1 as lung, 2 as lung, 3 as nothing that is scored"
    assert said in " ".join(cli("evaluate", run.path, "--labels", tmp_path / "labels").stdout.split())
    assert said in (run.path / "evaluation_files.csv").read_text()


def test_what_is_named_ignore_is_left_out_of_the_score(run, tmp_path):
    left = np.broadcast_to(np.arange(WIDTH) >= 66, SHAPE)
    several(picture("a.png", (RIGHT + 2 * left).astype("u1")), text("labelmap.txt", "lung: 1\nignore: 2"))(
        tmp_path / "labels"
    )
    score = medtta.evaluate(run.path, labels=tmp_path / "labels").overall.dice
    assert score == pytest.approx(dice(mask_of(run, "ward/a.dcm") & ~left, RIGHT))


def test_each_class_of_a_model_is_scored_from_an_export(made, tmp_path):
    run = medtta.adapt(made.path.parent / "in", tmp_path / "run", model="anatomy", method="none")
    chexmask()(tmp_path / "labels")
    numbers = np.asarray(Image.open(run.path / run.results[0].labelmap))
    expected = [dice(numbers == number, it) for number, it in enumerate(ORGANS.values(), 1)]
    assert [*medtta.evaluate(run.path, labels=tmp_path / "labels").overall.classes.values()] == pytest.approx(expected)
