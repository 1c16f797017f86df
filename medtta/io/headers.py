"""A radiograph's header, read again when it is needed, so that no more of it than that is ever stored."""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from pydicom import Dataset

from medtta.io.dicom_header import read_dicom, text
from medtta.io.formats import file_format
from medtta.io.names import is_one_case
from medtta.io.sources import open_source

PLACEHOLDER = 0.5, 6
"""An ID on more than this share of the studies, and on at least this many, is an anonymiser's and nobody's own."""
LOOKED_AT = 200


def header_of(path: Path) -> Dataset:
    """Empty for a file that is no DICOM, or is away."""
    with suppress(Exception), open_source(path) as file:  # Damaged files make the parser raise every kind there is.
        if file_format(path) == "dicom":
            return read_dicom(file, pixels=False)
    return Dataset()


def patients(root: Path, studies: Mapping[str, str]) -> Callable[[str], str]:
    """Tells whose each file is: by its patient ID, or by a folder that is named for one case, or else by its study.

    Args:
        studies: each file's study UID, in a random order.
    """

    @cache
    def stated(file: str) -> str:
        folders = file.split("/")[:-1]
        case = next(("/".join(folders[: place + 1]) for place, it in enumerate(folders) if is_one_case(it)), "")
        return text(header_of(root / file), "PatientID").casefold() or case * (not studies[file])

    first = Counter({studies[it] or it: stated(it) for it in [*studies][:LOOKED_AT]}.values())
    placeholders = {
        it for it, count in first.items() if count > PLACEHOLDER[0] * first.total() and count >= PLACEHOLDER[1]
    }
    return lambda file: stated(file) if stated(file) not in {"", *placeholders} else f"/{studies[file] or file}"
