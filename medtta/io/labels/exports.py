"""The files of labelling tools and competitions, each read by its own rules: labelme, COCO, CVAT and run lengths."""

import csv
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Literal
from xml.etree import ElementTree

from medtta.errors import Unreadable, one_line
from medtta.io.labels.drawings import Counts, Drawing, Mark, Patch, Polygon, Runs, Unknown, box, ellipse

SUFFIXES = (".json", ".xml", ".csv")
_WITHOUT_AREA = ("point", "points", "line", "linestrip", "polyline", "skeleton", "tag")
_NAME = re.compile("(image|dicom|file|img)?(id|index|name|path)|image|file|filename")
_CLASS = re.compile("(class|label|category)(id|name)?")
_KAGGLE = re.compile("encodedpixels|rle(mask)?|maskrle|segmentation|encoding")
_NO_MASK = re.compile("height|width|order|landmarks|dicerca.*|unnamed.*|")
_RUNS = re.compile(r"\d+( +\d+)+")
_TITLE_ROWS = 10

Drawings = Iterator[tuple[str, Drawing]]


def drawings_in(path: Path) -> Drawings:
    """Each picture's name, and its drawing. A table may give several for one picture.

    Raises:
        Unreadable: with the cause, also if the file is no such export.
    """
    try:
        yield from {".json": _json, ".xml": _cvat, ".csv": _table}[path.suffix.lower()](path)
    except (
        OSError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        SyntaxError,
        RecursionError,
        csv.Error,
    ) as error:
        raise Unreadable(f"it is damaged, or no export that medtta knows: {one_line(error)}") from None


def _json(path: Path) -> Drawings:
    content = json.loads(path.read_bytes())
    if isinstance(content, dict) and "shapes" in content:
        yield path.stem, _labelme(content)
    elif isinstance(content, dict) and content.keys() >= {"images", "annotations", "categories"}:
        yield from _coco(content)
    else:
        raise Unreadable("its format, JSON, is neither labelme's nor COCO's")


def _labelme(content: Mapping[str, Any]) -> Drawing:
    shape = content.get("imageHeight"), content.get("imageWidth")
    drawing = Drawing("labelme", (int(shape[0]), int(shape[1])) if shape[0] and shape[1] else None)
    for it in content["shapes"]:
        points = it["points"]
        mark: Mark | None = None
        match kind := it.get("shape_type") or "polygon":
            case "polygon" | "oriented_rectangle":
                mark = Polygon(points)
            case "rectangle":
                mark = box(*points[0], *points[1]) if len(points) == 2 else Polygon(points)
            case "circle":
                mark = ellipse(points[0][0], points[0][1], radius := math.dist(*points), radius)
            case "mask":
                mark = Patch(it["mask"], int(points[0][1]), int(points[0][0]))
        if kind not in _WITHOUT_AREA:
            drawing.classes.setdefault(str(it["label"]), []).append(mark or Unknown(kind))
    return drawing


def _coco(content: Mapping[str, Any]) -> Drawings:
    names = {it["id"]: str(it["name"]) for it in content["categories"]}
    drawings = {it["id"]: Drawing("COCO", (int(it["height"]), int(it["width"]))) for it in content["images"]}
    for it in content["annotations"]:
        outline = it.get("segmentation")
        marks: list[Mark] = [Counts(outline["counts"])] if isinstance(outline, dict) else [*map(Polygon, outline or ())]
        own = drawings[it["image_id"]].classes.setdefault(names[it["category_id"]], [])
        own += marks or [Unknown("box without an outline")]
    yield from ((it["file_name"], drawings[it["id"]]) for it in content["images"])


def _cvat(path: Path) -> Drawings:
    if not (images := ElementTree.parse(path).findall("image")):
        raise Unreadable('its format, XML, is not "CVAT for images"')
    for image in images:
        drawing = Drawing("CVAT", (int(image.attrib["height"]), int(image.attrib["width"])))
        for it in (it for it in image if it.tag not in _WITHOUT_AREA):
            drawing.classes.setdefault(it.attrib["label"], []).append(_cvat_mark(it.tag, it.attrib))
        yield image.attrib["name"], drawing


def _cvat_mark(kind: str, said: Mapping[str, str]) -> Mark:
    if float(said.get("rotation", 0)):
        return Unknown(f"rotated {kind}")
    match kind:
        case "polygon":
            return Polygon([float(it) for it in re.split("[,;]", said["points"])])
        case "mask":
            top, left, height, width = (int(said[it]) for it in ("top", "left", "height", "width"))
            return Counts([int(it) for it in said["rle"].split(",")], (top, left, height, width))
        case "box":
            return box(*(float(said[it]) for it in ("xtl", "ytl", "xbr", "ybr")))
        case "ellipse":
            return ellipse(*(float(said[it]) for it in ("cx", "cy", "rx", "ry")))
    return Unknown(kind)


def _table(path: Path) -> Drawings:
    """CheXmask's has a column for each class, and runs along rows. Kaggle's has `EncodedPixels`, and runs down."""
    csv.field_size_limit(2**27)
    for separator in ",;\t":
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = csv.reader(file, delimiter=separator, skipinitialspace=True)
            heading = next(
                (row for row in islice(rows, _TITLE_ROWS) if len(row) > 1 and _column(_NAME, row) >= 0), None
            )
            if heading:
                yield from (_row(heading, [it.strip() for it in row]) for row in rows if any(map(str.strip, row)))
                return
    raise Unreadable(
        "its format, a table, needs a heading row with `image_id`, and run lengths under each class's name"
    )


def _row(heading: Sequence[str], row: list[str]) -> tuple[str, Drawing]:
    row += [""] * (len(heading) - len(row))
    cells, name, kaggle, own_class = (
        dict(zip(map(_key, heading), row, strict=False)),
        *(_column(it, heading) for it in (_NAME, _KAGGLE, _CLASS)),
    )
    if kaggle >= 0:
        texts = {row[own_class] if own_class >= 0 else "": row[kaggle]}
    else:
        texts = {it: text for it, text in zip(heading, row, strict=False) if not _NO_MASK.fullmatch(_key(it))}
        texts = {it: text for it, text in texts.items() if _RUNS.fullmatch(text)}
        if not texts and any(it for it in row if it != row[name]) and "height" not in cells:
            raise Unreadable("its format, a table, holds no run lengths")
    said = cells.get("order", "").casefold() or ("columns" if kaggle >= 0 else "rows")
    order: Literal["rows", "columns"] = "columns" if said.startswith("col") else "rows"
    shape = (int(float(cells["height"])), int(float(cells["width"]))) if cells.get("height") else None
    classes: dict[str, list[Mark]] = {
        it: [Runs(text, order)] if text not in ("", "-1") else [] for it, text in texts.items()
    }
    return row[name], Drawing(f"run lengths along {order}", shape, classes)


def _column(pattern: re.Pattern, heading: Sequence[str]) -> int:
    return next((place for place, it in enumerate(heading) if pattern.fullmatch(_key(it))), -1)


def _key(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading).casefold()
