"""What the served viewer shows of one radiograph, beyond what the run's own page can."""

from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from medtta.errors import MedttaError
from medtta.io.decoders import Decoders
from medtta.io.dicom_header import read_dicom, text
from medtta.io.masks import png
from medtta.io.outlines import from_script
from medtta.io.shrink import Shrink
from medtta.io.sources import open_source
from medtta.review.decisions import CHANGED, has_changed, input_of, revision
from medtta.review.spans import as_spans
from medtta.settings import Settings
from medtta.store.corrections import as_it_stands
from medtta.store.index import Index
from medtta.store.layout import LABEL_OUTLINES, VIEW, view_name
from medtta.store.records import REVIEW_COLUMNS, Record


def describe_study(index: Index, record: Record) -> dict[str, Any]:
    """The accession number and date come from the input each time, and are never stored."""
    view, label = (
        _stored_view(index, it, record) for it in ("previews", index.fact("_label_outlines", LABEL_OUTLINES))
    )
    result, seen = index.approval(record).result, revision(index, record)  # Before the masks, so it can only be too old
    present = as_it_stands(index, record) if record.outputs else None
    upright = {name: record.turn.apply(it) for name, it in present.classes.items()} if present else {}
    return view | {
        "outlines": view.get("outlines", {}) | label.get("outlines", {}),
        "masks": {name: as_spans(it) for name, it in upright.items()},
        "size": next((it.shape[::-1] for it in upright.values()), None),
        "rejected": present.rejected if present else [],
        "row": {name: getattr(result, name) for name in ("status", "review", "note")},
        "flagged": [name for name, it in result.classes.items() if it.reason],
        "history": [{name: getattr(it, name) for name in REVIEW_COLUMNS} for it in index.decisions_on(record)],
        "revision": seen,
        "checksum": record.checksum,
        "header": _header(index, record),
        "problem": CHANGED if has_changed(index, record) else "",
    }


def full_picture(index: Index, record: Record, decoders: Decoders) -> bytes:
    """Upright, as it was segmented, and as a PNG that is barely compressed, since it stays on this machine."""
    inverted = Settings(polarity=index.fact("settings").get("polarity", {})).is_inverted(record.result.scanner)
    (radiograph,) = decoders.read([(inside(input_of(index), record.file), Shrink(), inverted)])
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
