"""Which scanner made each radiograph."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from pydicom.datadict import dictionary_VR, keyword_dict

from medtta.errors import MedttaError, NotRadiograph
from medtta.io.inventory import Entry
from medtta.io.scanner_table import read_scanner_table
from medtta.io.text import printable

MODEL_TAGS = ("Manufacturer", "ManufacturerModelName")
DEVICE_TAGS = ("DeviceSerialNumber", "StationName", "DetectorID")
UNKNOWN = "unknown scanner"
FEWEST_DUMMIES = 4
DUMMY_SHARE = 0.8
_PATIENT_GROUPS = (0x0010, 0x0012, 0x0038)


@dataclass
class Grouping:
    identified_by: dict[str, dict[str, str]] = field(default_factory=dict)
    """For each scanner, the tags (or `folder`, or `table`) that made its name."""
    notes: list[str] = field(default_factory=list)


def tags_to_read(chosen: Sequence[str]) -> list[str]:
    """The chosen tags as DICOM spells them, or the default ones."""
    known = {keyword.casefold(): keyword for keyword in keyword_dict} if chosen else {}
    for name in chosen:
        if name.casefold() not in known:
            raise MedttaError(f"scanner tag {name!r} is not a DICOM keyword, such as StationName")
        tag = keyword_dict[known[name.casefold()]]
        if tag >> 16 in _PATIENT_GROUPS or dictionary_VR(tag) in ("PN", "SQ") or name.casefold() == "accessionnumber":
            raise MedttaError(f"scanner tag {name!r} could identify a person, and scanner names go into tables")
    return [known[name.casefold()] for name in chosen] or [*MODEL_TAGS, *DEVICE_TAGS]


def assign_scanners(entries: Sequence[Entry], root: Path, *, tags_chosen: bool, table: Path | None) -> Grouping:
    """Set `scanner` on every radiograph, read or not. Spellings that differ in case are one scanner."""
    grouping = Grouping()
    radiographs = [entry for entry in entries if entry.format and not isinstance(entry.problem, NotRadiograph)]
    listed = read_scanner_table(table, [entry.file for entry in entries], grouping.notes) if table else {}
    if not tags_chosen:
        _keep_one_device_tag([entry for entry in radiographs if entry.file not in listed], grouping.notes)

    members: dict[str, list[Entry]] = defaultdict(list)
    for entry in radiographs:
        if entry.file in listed:
            entry.tags = {"table": listed[entry.file]}
        elif entry.format != "dicom":
            entry.tags = {"folder": folder_scanner(entry.file, root)}
        members[scanner_name(entry.tags.values()).casefold()].append(entry)
    for group in members.values():
        tags = min((entry.tags for entry in group), key=lambda tags: scanner_name(tags.values()))
        name = scanner_name(tags.values())
        grouping.identified_by[name] = tags
        for entry in group:
            entry.scanner, entry.tags = name, tags
    return grouping


def scanner_name(parts: Iterable[str]) -> str:
    return printable(" ".join(" ".join(parts).replace("\0", " ").split())) or UNKNOWN


def folder_scanner(file: str, root: Path) -> str:
    return str(PurePosixPath(file).parent) if "/" in file else root.name


def _keep_one_device_tag(entries: list[Entry], notes: list[str]) -> None:
    """Within a make and model, the first device tag that isn't a dummy tells the machines apart."""
    by_model: dict[str, list[Entry]] = defaultdict(list)
    for entry in entries:
        by_model[scanner_name(entry.tags.get(tag, "") for tag in MODEL_TAGS).casefold()].append(entry)
    for model, group in by_model.items():
        dummies = [tag for tag in DEVICE_TAGS if _differs_by_patient(group, tag)]
        notes += [
            f"{tag} differs for nearly every patient of {model}, as after de-identification, so it is not used."
            for tag in dummies
        ]
        for entry in group:
            device = [tag for tag in DEVICE_TAGS if tag in entry.tags and tag not in dummies][:1]
            entry.tags = {tag: entry.tags[tag] for tag in (*MODEL_TAGS, *device) if tag in entry.tags}


def _differs_by_patient(group: list[Entry], tag: str) -> bool:
    has_patients = len({entry.patient for entry in group}) > 1
    patients: dict[str, set] = defaultdict(set)
    for entry in group:
        if tag in entry.tags:
            patients[entry.tags[tag].casefold()].add((has_patients and entry.patient) or entry.study_uid or entry.file)
    alone = sum(len(seen) == 1 for seen in patients.values())
    return alone >= max(FEWEST_DUMMIES, DUMMY_SHARE * len(patients))
