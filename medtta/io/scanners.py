"""Which scanner made each radiograph."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from statistics import median

from pydicom.datadict import dictionary_VR, keyword_dict

from medtta.errors import MedttaError, NotRadiograph
from medtta.io.inventory import MODEL_TAGS, Entry
from medtta.io.names import is_generic, is_one_case
from medtta.io.scanner_table import read_scanner_table
from medtta.io.text import printable

DEVICE_TAGS = ("DeviceSerialNumber", "StationName", "DetectorID")
UNKNOWN = "unknown scanner"
FEWEST_DUMMIES = 6
FEW_IN_A_FOLDER = 3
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


def assign_scanners(
    entries: Sequence[Entry],
    root: Path,
    *,
    tags_chosen: bool,
    table: Path | None,
    is_known: Callable[[str], bool] = lambda _: False,
) -> Grouping:
    """Set `scanner` on every radiograph, read or not. Spellings that differ in case are one scanner.

    A scanner that `is_known` from an earlier run is never taken for a dummy.
    """
    grouping = Grouping()
    radiographs = [entry for entry in entries if entry.format and not isinstance(entry.problem, NotRadiograph)]
    listed = read_scanner_table(table, [entry.file for entry in entries], grouping.notes) if table else {}
    if not tags_chosen:
        _keep_one_device_tag([entry for entry in radiographs if entry.file not in listed], is_known, grouping.notes)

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
    sizes = [len(group) for group in members.values() if "folder" in group[0].tags]
    if len(sizes) >= FEWEST_DUMMIES and median(sizes) <= FEW_IN_A_FOLDER:
        grouping.notes.append(
            f"{len(sizes)} folders of a few pictures each count as a scanner each. If they are patients or studies, "
            "group them with --scanner-table."
        )
    return grouping


def scanner_name(parts: Iterable[str]) -> str:
    return printable(" ".join(" ".join(parts).replace("\0", " ").split())) or UNKNOWN


def folder_scanner(file: str, root: Path) -> str:
    """A picture's folders, down to the first that is one patient's or study's.

    Where those say nothing, as `images` doesn't, the folders above them are added until one does.
    """
    folders = list(takewhile(lambda folder: not is_one_case(folder), file.split("/")[:-1]))
    for above in reversed(root.parts[1:]):
        if not all(map(is_generic, folders)):
            break
        folders = [] if is_one_case(above) else [above, *folders]
    return "/".join(folders)


def _keep_one_device_tag(entries: list[Entry], is_known: Callable[[str], bool], notes: list[str]) -> None:
    """Within a make and model, the first device tag that isn't a dummy tells the machines apart."""
    by_model: dict[str, list[Entry]] = defaultdict(list)
    for entry in entries:
        by_model[scanner_name(entry.tags.get(tag, "") for tag in MODEL_TAGS).casefold()].append(entry)
    for model, group in by_model.items():
        dummies = [tag for tag in DEVICE_TAGS if _differs_for_every_patient(group, tag)]
        notes += [
            f"{tag} differs for every patient of {model}, as after de-identification, so it is not used."
            for tag in dummies
        ]
        for entry in group:
            make = {tag: entry.tags[tag] for tag in MODEL_TAGS if tag in entry.tags}
            choices = {tag: make | {tag: entry.tags[tag]} for tag in DEVICE_TAGS if tag in entry.tags}
            suspect = DEVICE_TAGS if entry.has_dummy_device else dummies
            usable = (it for tag, it in choices.items() if tag not in suspect or is_known(scanner_name(it.values())))
            entry.tags = next(usable, make)


def _differs_for_every_patient(group: list[Entry], tag: str) -> bool:
    """One value that two patients share shows the tag to be real, however many small units there are."""
    has_patients = len({entry.patient for entry in group}) > 1
    patients: dict[str, set] = defaultdict(set)
    for entry in group:
        if tag in entry.tags:
            patients[entry.tags[tag].casefold()].add((has_patients and entry.patient) or entry.study_uid or entry.file)
    return len(patients) >= FEWEST_DUMMIES and all(len(seen) == 1 for seen in patients.values())
