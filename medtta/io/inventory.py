"""What a folder holds, from headers alone."""

import errno
import hashlib
import logging
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from pydicom import Dataset

from medtta.errors import FileProblem, MedttaError, NotRadiograph, Unreadable, one_line
from medtta.io import dicom_header
from medtta.io.dicom_header import text
from medtta.io.formats import Format, file_format
from medtta.io.grid import Grid, Spacing
from medtta.io.names import is_named_as_label
from medtta.io.pictures import open_picture
from medtta.io.sources import open_source, size_and_time
from medtta.io.text import digest
from medtta.io.volumes import itk_grid, nifti_grid, nifti_spacing, open_itk, open_nifti
from medtta.io.walk import walk, with_members
from medtta.progress import counted

MODEL_TAGS = ("Manufacturer", "ManufacturerModelName")
PATIENT_GROUPS = 1000
"""Enough to tell whether two files are of one patient, and too few to tell who that is."""
_UID = re.compile(r"[0-9.]{1,128}")


@dataclass(slots=True)
class Entry:
    """One file of the input."""

    file: str
    format: Format | None = None
    problem: FileProblem | None = None
    """Why there is nothing to segment."""
    scanner: str = ""
    study_uid: str = ""
    sop_uid: str = ""
    other_view: str = ""
    is_mirrored: bool = False
    spacing: Spacing | None = None
    spacing_kind: str = "unstated"
    view: str = ""
    """PA or AP, where the header says."""
    grid: Grid = Grid()
    tags: dict[str, str] = field(default_factory=dict)
    has_dummy_device: bool = False
    """Its header says that de-identification replaced the device's tags."""
    patient: int | None = None
    """One of `PATIENT_GROUPS`, the same for all of a patient's files."""
    acquired: float = 0.0
    """When it was taken, in days, where its header says. Drift is tested in this order."""
    key: str = ""
    """A hash of some of the pixel data. It orders files whatever their names."""
    version: str = ""
    """Changes when the file does."""


def take_inventory(
    source: Path,
    tags: Sequence[str],
    leave_out: Callable[[Path], bool] = lambda _: False,
    read: Callable[[Path, str, Sequence[str]], Entry] | None = None,
) -> tuple[Path, list[Entry]]:
    """The folder that names are relative to, and an entry for each file, with `tags` read from DICOM headers."""
    read = read or read_entry
    if not source.exists():
        raise MedttaError(f"the input {source} does not exist")
    source = source.absolute()
    root, found = (
        (source, walk(source, leave_out))
        if source.is_dir()
        else (source.parent, with_members(source.parent, source.name))
    )
    with quiet_pydicom():
        files = counted("Reading headers: file", found)
        entries = [Entry(name, problem=problem) if problem else read(root, name, tags) for name, problem in files]
    return root.resolve(), sorted(entries, key=lambda entry: entry.file)


def read_entry(root: Path, name: str, tags: Sequence[str]) -> Entry:
    entry, path = Entry(name), root / name
    try:
        entry.format = file_format(path)
        size, modified = size_and_time(path)
        with open_source(path) as file:
            if entry.format == "dicom":
                _read_header(entry, dicom_header.read_dicom(file, pixels=False), tags)
            elif entry.format == "nifti":
                image = open_nifti(file)
                entry.spacing, entry.grid = nifti_spacing(image), nifti_grid(image) or Grid()
            elif entry.format == "itk":
                with open_itk(path) as reader:
                    entry.grid = itk_grid(reader)
                entry.spacing = None if entry.grid.spacing == (1, 1) else entry.grid.spacing
            else:
                open_picture(file)
            if entry.format != "dicom":
                entry.other_view = "label" if is_named_as_label(name) else ""
                file.seek(0)
            entry.key = _content_key(file, size)
        entry.version = f"{size}-{modified}-{entry.key}"
    except FileProblem as problem:
        entry.problem = type(problem)(problem.reason)  # Without the traceback, which would keep the header alive.
    except Exception as error:  # Damaged files make the parsers raise every kind there is.
        if getattr(error, "errno", None) == errno.ELOOP:
            entry.problem = NotRadiograph("a link that leads back to itself")
        else:
            entry.problem = Unreadable(f"can't be read: {getattr(error, 'strerror', None) or _kind_of(error)}")
    return entry


def entry_of_dataset(dataset: Dataset, tags: Sequence[str]) -> Entry:
    entry = Entry("", "dicom")
    try:
        _read_header(entry, dicom_header.with_transfer_syntax(dataset), tags)
    except FileProblem as problem:
        entry.problem = problem
    return entry


def _kind_of(error: Exception) -> str:
    """A parser's message may quote the header's bytes, and so the patient's name."""
    return one_line(error) if isinstance(error, MemoryError) else f"its header is damaged ({type(error).__name__})"


def _read_header(entry: Entry, dataset: Dataset, tags: Sequence[str]) -> None:
    identity = [text(dataset, keyword).casefold() for keyword in ("PatientID", "PatientName", "PatientBirthDate")]
    entry.patient = 1 + int(digest(identity[0]), 16) % PATIENT_GROUPS if identity[0] else None
    entry.study_uid, entry.sop_uid = _uid(text(dataset, "StudyInstanceUID")), _uid(dicom_header.instance_uid(dataset))
    for keyword in tags:
        value = text(dataset, keyword)
        if value and not any(_repeats(value.casefold(), private, keyword in MODEL_TAGS) for private in identity):
            entry.tags[keyword] = value
    entry.has_dummy_device = dicom_header.device_tags_are_dummies(dataset)
    entry.other_view, entry.spacing = dicom_header.other_view(dataset), dicom_header.pixel_spacing(dataset)
    entry.grid, entry.is_mirrored = dicom_header.itk_grid(dataset), dicom_header.is_mirrored(dataset)
    entry.spacing_kind, view = dicom_header.spacing_kind(dataset), text(dataset, "ViewPosition").upper()
    entry.view = next((it for it in ("PA", "AP") if re.match(rf"{it}\b", view)), "")
    entry.acquired = dicom_header.acquisition_day(dataset)
    dicom_header.check_radiograph(dataset)


def _repeats(value: str, private: str, names_a_make: bool) -> bool:
    """Some anonymisers write the patient's ID over the device's. A chance likeness must not rename a scanner."""
    if len(private) >= 8:
        return private in value
    is_a_plain_word = private.isalpha() and (names_a_make or private != value)
    return len(private) > 3 and not is_a_plain_word and bool(re.search(rf"(?<!\w){re.escape(private)}(?!\w)", value))


def _uid(value: str) -> str:
    """What is not a UID could be anything, so only its hash is kept."""
    return value if not value or _UID.fullmatch(value) else "invalid-" + hashlib.sha256(value.encode()).hexdigest()[:16]


def _content_key(file: IO[bytes], size: int) -> str:
    start = file.tell() if file.tell() < size else 0
    key = hashlib.sha256()
    for quarter in (1, 2, 3):
        file.seek(start + (size - start) * quarter // 4)
        key.update(file.read(4096))
    return key.hexdigest()[:16]


@contextmanager
def quiet_pydicom() -> Iterator[None]:
    """pydicom's warnings and log lines quote header values, which must not reach a log."""
    logger = logging.getLogger("pydicom")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="pydicom|highdicom|PIL")
            yield
    finally:
        logger.disabled = was_disabled
