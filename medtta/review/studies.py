"""What the served viewer shows of one radiograph, beyond what the run's own page can."""

from contextlib import suppress
from dataclasses import asdict
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from medtta.errors import MedttaError
from medtta.imaging.turns import Turn
from medtta.io.decoders import Decoders
from medtta.io.dicom_header import read_dicom, text
from medtta.io.masks import png
from medtta.io.sources import open_source
from medtta.report.outlines import from_script, mask_outline
from medtta.review.desk import CHANGED, Desk
from medtta.settings import Settings
from medtta.store.applied import Applied
from medtta.store.layout import LABEL_OUTLINES, output_name

OUTLINE_SIDE = 1200


def describe_study(desk: Desk, file: str) -> dict[str, Any]:
    """The accession number and date come from the input each time, and are never stored."""
    reviews, record = desk.approvals().reviews, desk.records.get(file)
    view, label = (_stored_view(desk, folder, file) for folder in ("previews", LABEL_OUTLINES))
    outlines = view.get("outlines", {}) | label.get("outlines", {})
    if record and (mask := desk.present_mask(record)) is not None:
        outlines["mask"] = mask_outline((record.turn or Turn()).apply(mask), OUTLINE_SIDE)
    columns = asdict(desk.results[file]) | Applied.read(desk.path, file).columns
    return view | {
        "outlines": outlines,
        "row": {name: columns[name] for name in ("status", "confidence", "reason", "review", "note")},
        "history": [asdict(row) for row in reviews.by_file.get(file, ())],
        "revision": reviews.revision(file, record),
        "checksum": record and record.checksum,
        "header": _header(desk, file),
        "problem": CHANGED if record and desk.has_changed(record) else "",
    }


def full_picture(desk: Desk, file: str, decoders: Decoders) -> bytes:
    """Upright, as it was segmented, and as a PNG that is barely compressed, since it stays on this machine."""
    record = desk.records.get(file)
    inverted = Settings(polarity=desk.description["settings"].get("polarity", {})).is_inverted(
        desk.results[file].scanner
    )
    (radiograph,) = decoders.read([(inside(desk.input, file), None, inverted)])
    if isinstance(radiograph, MedttaError):
        raise radiograph
    pixels = (radiograph.pixels + 0.5).clip(0, 255).astype(np.uint8)
    pixels = ~pixels if _stored_view(desk, "previews", file).get("negative") else pixels
    return png(np.ascontiguousarray(((record and record.turn) or Turn()).apply(pixels)), level=0)


def inside(folder: Path, name: str) -> Path:
    """results.csv can be edited, so its names aren't trusted to stay in their folder."""
    if ".." in PurePosixPath(name.replace("\\", "/")).parts or Path(name).anchor:
        raise MedttaError(f"{name} lies outside {folder}")
    return folder / name


def _stored_view(desk: Desk, folder: str, file: str) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        return from_script(inside(desk.path, output_name(folder, file, "view")).read_bytes())
    return {}


def _header(desk: Desk, file: str) -> dict[str, str]:
    with suppress(Exception), open_source(inside(desk.input, file)) as source:  # It may be away, damaged or no DICOM.
        dataset = read_dicom(source, pixels=False) if desk.results[file].sop_uid else None
        found = {"Accession": "AccessionNumber", "Date": "StudyDate"}
        return {name: value for name, keyword in found.items() if dataset and (value := text(dataset, keyword))}
    return {}
