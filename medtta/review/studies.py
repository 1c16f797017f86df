"""What the served viewer shows of one radiograph, beyond what the run's own page can."""

from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from medtta.errors import MedttaError
from medtta.io.decoders import Decoders
from medtta.io.dicom_header import read_dicom, text
from medtta.io.masks import png
from medtta.io.sources import open_source
from medtta.report.outlines import from_script, mask_outline
from medtta.review.decisions import CHANGED, has_changed, input_of, revision
from medtta.settings import Settings
from medtta.store.corrections import present_mask
from medtta.store.index import Index
from medtta.store.layout import LABEL_OUTLINES, VIEW, view_name
from medtta.store.records import REVIEW_COLUMNS, Record

OUTLINE_SIDE = 1200


def describe_study(index: Index, record: Record) -> dict[str, Any]:
    """The accession number and date come from the input each time, and are never stored."""
    view, label = (_stored_view(index, folder, record) for folder in ("previews", LABEL_OUTLINES))
    outlines, result = view.get("outlines", {}) | label.get("outlines", {}), index.approval(record).result
    seen = revision(index, record)  # Before the mask is read, so that it can only be too old
    if (mask := present_mask(index, record)) is not None:
        outlines["mask"] = mask_outline(record.turn.apply(mask), OUTLINE_SIDE)
    return view | {
        "outlines": outlines,
        "row": {name: getattr(result, name) for name in ("status", "confidence", "reason", "review", "note")},
        "history": [{name: getattr(it, name) for name in REVIEW_COLUMNS} for it in index.decisions_on(record)],
        "revision": seen,
        "checksum": record.checksum,
        "header": _header(index, record),
        "problem": CHANGED if has_changed(index, record) else "",
    }


def full_picture(index: Index, record: Record, decoders: Decoders) -> bytes:
    """Upright, as it was segmented, and as a PNG that is barely compressed, since it stays on this machine."""
    inverted = Settings(polarity=index.fact("settings").get("polarity", {})).is_inverted(record.result.scanner)
    (radiograph,) = decoders.read([(inside(input_of(index), record.file), None, inverted)])
    if isinstance(radiograph, MedttaError):
        raise radiograph
    pixels = (radiograph.pixels + 0.5).clip(0, 255).astype(np.uint8)
    pixels = ~pixels if _stored_view(index, "previews", record).get("negative") else pixels
    return png(np.ascontiguousarray(record.turn.apply(pixels)), level=0)


def inside(folder: Path, name: str) -> Path:
    """A run may come from elsewhere, so its names aren't trusted to stay in their folder."""
    if ".." in PurePosixPath(name.replace("\\", "/")).parts or Path(name).anchor:
        raise MedttaError(f"{name} lies outside {folder}")
    return folder / name


def _stored_view(index: Index, folder: str, record: Record) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        return from_script(inside(index.run, view_name(folder, record.file, VIEW)).read_bytes())
    return {}


def _header(index: Index, record: Record) -> dict[str, str]:
    with suppress(Exception), open_source(inside(input_of(index), record.file)) as source:  # It may be away or damaged.
        dataset = read_dicom(source, pixels=False) if record.result.sop_uid else None
        found = {"Accession": "AccessionNumber", "Date": "StudyDate"}
        return {name: value for name, keyword in found.items() if dataset and (value := text(dataset, keyword))}
    return {}
