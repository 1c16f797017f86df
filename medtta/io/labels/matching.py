"""Which label files belong to which radiograph."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from medtta.errors import MedttaError, Unreadable
from medtta.io.formats import file_format
from medtta.io.inventory import quiet_pydicom
from medtta.io.labels import exports
from medtta.io.labels.drawings import Drawing
from medtta.io.labels.legend import FILE as LEGEND
from medtta.io.labels.legend import Legend
from medtta.io.labels.reading import LabelFile
from medtta.io.labels.seg import source_uids
from medtta.io.names import (
    IMAGE_WORD,
    LABEL_WORD,
    OTHER_ORGAN,
    SIDE_WORD,
    SPLIT_WORD,
    is_generic,
    is_named_as_label,
    words,
)
from medtta.io.walk import walk

_FILE_SUFFIX = re.compile(
    r"(\.seg)?\.(png|jpe?g|gif|tiff?|bmp|webp|p[bgp]m|jp2|nii|nii\.gz|nrrd|nhdr|mha|mhd|dcm|dicom|ima|img)$"
)
_TAG = f"({LABEL_WORD.pattern}|{IMAGE_WORD.pattern}|{SIDE_WORD.pattern}|{OTHER_ORGAN.pattern})+"
_NAME_TAG = re.compile(rf"([-_ .]({_TAG}))+$|_0000$|^(({_TAG})[-_ ])+(?=.)")
"""Such as `_mask`, `_left_lung`, or nnU-Net's channel number."""
_VOC_FOLDERS = {"SegmentationClass": "masks", "JPEGImages": "images"}
_VOC_EXTRAS = {"SegmentationObject", "ImageSets", LEGEND}
"""Pascal VOC's layout, which CVAT's masks have too."""
_UNREAD_FORMATS = {".npy": "NumPy's", ".npz": "NumPy's"}


@dataclass
class Matches:
    """By the radiograph's relative path."""

    labels: dict[str, tuple[LabelFile, ...]] = field(default_factory=dict)
    """One file, or one for each lung."""
    ambiguous: dict[str, str] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)
    """Where more can be said than that nothing matches."""
    unused: dict[str, str] = field(default_factory=dict)
    """By the label's name, with the cause if there is a special one."""


@dataclass(frozen=True)
class _Name:
    """A relative path, taken apart."""

    path: str
    folders: tuple[str, ...]
    """Those that tell one case from another: not `images` or `masks`."""
    stem: str
    core: str
    """The stem without its tags."""
    tags: frozenset[str]
    """The words of those tags, and of the other folders."""

    @classmethod
    def of(cls, path: str) -> _Name:
        *folders, name = [_VOC_FOLDERS.get(it, it) for it in path.split("/")]
        stem = _bare(_bare(name))
        generic = [it for it in folders if is_generic(it) or OTHER_ORGAN.search(it.casefold())]
        tags = words(" ".join([*generic, *(found[0] for found in _NAME_TAG.finditer(stem))]))
        splits = {folder: " ".join(filter(SPLIT_WORD.fullmatch, words(folder))) for folder in generic}
        telling = tuple(filter(None, (splits.get(folder, folder.casefold()) for folder in folders)))
        return cls(path, telling, stem, _NAME_TAG.sub("", stem), frozenset(tags))

    def has(self, pattern: re.Pattern) -> bool:
        return any(map(pattern.fullmatch, self.tags))


def match_labels(
    folder: Path, sop_uids: Mapping[str, str], any_organ: bool = False, leave_out: Collection[str] = ()
) -> Matches:
    """Match by relative path, then by SOP Instance UID, then by file stem. The first way that finds any decides.

    Args:
        any_organ: take a label that is named for another organ than the lungs.
        leave_out: folders directly under `folder`.
    """
    radiographs = [*map(_Name.of, sop_uids)]
    found = _Listing(
        folder, leave_out, {*sop_uids.values(), *(it for name in radiographs for it in (name.stem, name.core))}
    )
    files, sources = found.files, found.sources
    labels = _without_radiographs([_Name.of(it) for it in files if not files[it].drawing], found.drawn) + found.drawn
    matcher = _Matcher(files, radiographs, labels, sop_uids, sources, any_organ)

    matcher.match(lambda it: it.path.casefold(), lambda it: [_bare(it.path)])
    matcher.match(lambda it: _bare(it.path), lambda it: [_bare(it.path)])
    matcher.match(lambda it: sop_uids[it.path], lambda it: {*sources[it.path], it.stem, it.core})
    for part in (lambda it: it.stem), (lambda it: it.core):
        matcher.match(lambda it, part=part: (it.folders, part(it)), lambda it, part=part: [(it.folders, part(it))])
        matcher.match(part, lambda it, part=part: [part(it)], folders_must_agree=True)

    unlisted = matcher.used | (sources.keys() - {label.path for label in labels})
    matcher.matches.unused = {path: _why_unused(path) for path in found.paths if path not in unlisted} | found.unused
    return matcher.matches


class _Listing:
    """The labels in a folder, or in one tool's export. Of an export, only pictures with a `wanted` name are kept."""

    def __init__(self, place: Path, leave_out: Collection[str], wanted: Collection[str]) -> None:
        if not (place.is_dir() or (place.is_file() and place.suffix.lower() in exports.SUFFIXES)):
            raise MedttaError(
                f"{place} is neither a folder nor a labelling tool's export"
                if place.exists()
                else f"the folder {place} does not exist"
            )
        self.folder, self.wanted = place if place.is_dir() else place.parent, wanted
        every = [path for path, problem in walk(place) if not problem] if place.is_dir() else [place.name]
        every = [it for it in every if not (it.rpartition("/")[2].startswith(".") or it.partition("/")[0] in leave_out)]
        self._legends = {
            str(PurePosixPath(it).parent): Legend.read(self.folder / it)
            for it in every
            if PurePosixPath(it).name == LEGEND
        }
        self.paths, self.files, self.sources = list[str](), dict[str, LabelFile](), dict[str, list[str]]()
        self.drawn, self.unused = list[_Name](), dict[str, str]()
        with quiet_pydicom():
            for path in (it for it in every if _VOC_EXTRAS.isdisjoint(it.split("/"))):
                (self._add_export if PurePosixPath(path).suffix.lower() in exports.SUFFIXES else self._add_file)(path)

    def _add_file(self, path: str) -> None:
        self.paths.append(path)
        if (uids := _sources(self.folder / path)) is not None:
            self.files[path], self.sources[path] = self._file(path), uids

    def _add_export(self, path: str) -> None:
        drawings, others = dict[_Name, Drawing](), set[str]()
        try:
            for picture, drawing in exports.drawings_in(self.folder / path):
                name = _Name.of(str(PurePosixPath(path).parent / picture.replace("\\", "/").lstrip("/")))
                if name.stem not in self.wanted and name.core not in self.wanted:
                    others.add(picture)
                elif (
                    known := drawings.setdefault(replace(name, path=f"{path} ({picture})", tags=frozenset()), drawing)
                ) is not drawing:
                    for called, marks in drawing.classes.items():
                        known.classes.setdefault(called, []).extend(marks)
        except Unreadable as error:
            self.unused[path] = str(error)
            return
        if others:
            self.unused[path] = f"{len(others)} of its pictures, such as {min(others)}, match no radiograph"
        for name, drawing in drawings.items():
            self.files[name.path], self.sources[name.path] = self._file(path, drawing), []
            self.paths.append(name.path)
            self.drawn.append(name)

    def _file(self, path: str, drawing: Drawing | None = None) -> LabelFile:
        legends = (self._legends.get(str(it)) for it in PurePosixPath(path).parents)
        return LabelFile(self.folder / path, next(filter(None, legends), None), drawing)


class _Matcher:
    def __init__(
        self,
        files: Mapping[str, LabelFile],
        radiographs: list[_Name],
        labels: list[_Name],
        sop_uids: Mapping[str, str],
        sources: Mapping[str, list[str]],
        any_organ: bool,
    ) -> None:
        # An input that holds its own labels lists them as if they were radiographs.
        pictured = {it.core for it in radiographs if not is_named_as_label(it.path)}
        self.radiographs = [it for it in radiographs if not (is_named_as_label(it.path) and it.core in pictured)]
        self.files, self.labels, self.sop_uids, self.any_organ = files, labels, sop_uids, any_organ
        known = set(sop_uids.values())
        self.subjects = {path: known.intersection(uids) for path, uids in sources.items()}
        self.matches, self.used = Matches(), set[str]()

    def match(self, key_of_radiograph: Callable, keys_of_label: Callable, folders_must_agree: bool = False) -> None:
        claims, offers = defaultdict(list), defaultdict(list)
        for radiograph in self.radiographs:
            if radiograph.path not in self.matches.labels and radiograph.path not in self.matches.ambiguous:
                claims[key_of_radiograph(radiograph)].append(radiograph)
        for label in self.labels:
            for key in keys_of_label(label) if label.path not in self.used else ():
                offers[key].append(label)
        for key in filter(None, claims.keys() & offers.keys()):
            # A SEG that says which radiographs it is of belongs to no other, whatever its name.
            uids = {self.sop_uids[radiograph.path] for radiograph in claims[key]}
            offered = [it for it in offers[key] if not self.subjects[it.path] or self.subjects[it.path] & uids]
            if offered:
                (self._settle_by_folder if folders_must_agree else self._settle)(claims[key], offered)

    def _settle_by_folder(self, radiographs: list[_Name], labels: list[_Name]) -> None:
        """A name such as IM0001 recurs, so one path's folders must be the other's, less some at the start or end."""
        by_folders, within = defaultdict(list), defaultdict(list)
        for label in labels:
            by_folders[label.folders].append(label)
            for part in _shortened(label.folders):
                within[part].append(label)
        rivals = defaultdict(list)
        for radiograph in radiographs:
            shorter = [label for part in _shortened(radiograph.folders) for label in by_folders.get(part, ())]
            if agreeing := tuple(dict.fromkeys(shorter + within.get(radiograph.folders, []))):
                rivals[agreeing].append(radiograph)
            else:
                self.matches.missing[radiograph.path] = f"{labels[0].path} has its name, but lies in another folder"
        claimed: dict[_Name, list[_Name]] = defaultdict(list)
        for agreeing, claimants in rivals.items():
            for label in agreeing:
                claimed[label] += claimants
        for agreeing in rivals:
            self._settle(list(dict.fromkeys(it for label in agreeing for it in claimed[label])), list(agreeing))

    def _settle(self, radiographs: list[_Name], labels: list[_Name]) -> None:
        lungs = [label for label in labels if self.any_organ or not label.has(OTHER_ORGAN)]
        if not lungs:
            return
        self.used.update(label.path for label in labels)
        chosen = [label for label in lungs if not label.has(SIDE_WORD)] or lungs
        sides = sorted(word for label in chosen for word in label.tags if SIDE_WORD.fullmatch(word))
        names = ", ".join(label.path for label in chosen[:3])
        if len(radiographs) > 1:
            why = f"{len(radiographs)} radiographs match {names}"
        elif len(chosen) == 1 and len(sides) == 1:
            why = f"{names} is named as the {sides[0]} lung alone"
        elif len(chosen) > 1 and (len(chosen), sides) != (2, ["left", "right"]):
            why = f"{names} all match"
        else:
            self.matches.labels[radiographs[0].path] = tuple(self.files[label.path] for label in chosen)
            return
        self.matches.ambiguous |= {radiograph.path: why for radiograph in radiographs}


def _shortened(folders: tuple[str, ...]) -> set[tuple[str, ...]]:
    return {part for length in range(len(folders) + 1) for part in (folders[:length], folders[length:])}


def _without_radiographs(names: list[_Name], drawn: list[_Name]) -> list[_Name]:
    """Where labels lie beside their radiographs, as `masks/` beside `images/` or `a.json` beside `a.png`."""
    labelled = {name.core for name in names if name.has(LABEL_WORD)} | {name.core for name in drawn}
    has_images = any(name.has(IMAGE_WORD) and not name.has(LABEL_WORD) and name.core in labelled for name in names)

    def is_radiograph(name: _Name) -> bool:
        return not name.has(LABEL_WORD) and (name.core in labelled or (has_images and name.has(IMAGE_WORD)))

    return [name for name in names if not is_radiograph(name)]


def _bare(name: str) -> str:
    """Only known suffixes go: a file named by its UID has dots, but no suffix."""
    return _FILE_SUFFIX.sub("", name.casefold())


def _sources(path: Path) -> list[str] | None:
    """The images that a SEG refers to; nothing for other labels; None for a file that is no label."""
    try:
        return source_uids(path) if file_format(path) == "dicom" else []
    except Exception:  # A damaged label still matches by name, and is reported when it is read.
        return [] if _FILE_SUFFIX.search(path.name.casefold()) else None


def _why_unused(path: str) -> str:
    kind = _UNREAD_FORMATS.get(Path(path).suffix.lower())
    return f"its format, {kind}, is not one that masks are read from; save each as a picture or a SEG" if kind else ""
