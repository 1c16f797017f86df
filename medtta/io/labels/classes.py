"""Labels of several classes, such as right lung, left lung and heart."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np

from medtta.anatomy.names import kind_of, names_lung
from medtta.errors import Unreadable
from medtta.imaging.dice import dice
from medtta.io.labels.matching import Matches, match_labels
from medtta.io.labels.reading import Label, Subject, read_label
from medtta.io.labels.values import Segment, choose_lungs
from medtta.io.names import SIDE_WORD, words


class ClassLabels:
    """Finds each class in a folder of its own name under `folder`, in a segment of its name, or by its number.

    Args:
        names: the classes, in the order of their numbers.
        lungs: the names of those that are lung.
        findings: the names of those that a radiograph may lack.
    """

    def __init__(
        self,
        folder: Path,
        sop_uids: Mapping[str, str],
        names: Sequence[str],
        lungs: Sequence[str],
        findings: Collection[str] = (),
    ) -> None:
        self.names, self.lungs, self.findings = names, lungs, findings
        self.has_lungs = bool(lungs or not names)
        folders = {name: it for it in sorted(folder.glob("*/")) for name in names if _is_named(it.name, name)}
        self.own_files = {name: match_labels(it, sop_uids, any_organ=True).labels for name, it in folders.items()}
        others = [it.name for name, it in folders.items() if name not in lungs]
        self.shared = (
            match_labels(folder, sop_uids, any_organ=not self.has_lungs, leave_out=others)
            if self.has_lungs or not folders
            else Matches()
        )
        """Each radiograph's label of all classes, or of the lungs."""
        self.files = {*self.shared.labels, *(file for paths in self.own_files.values() for file in paths)}

    def label(self, file: str, subject: Subject) -> Label | None:
        """The radiograph's label of all classes, or of the lungs."""
        return read_label(self.shared.labels[file], subject) if file in self.shared.labels else None

    def read(self, file: str, subject: Subject, label: Label | None = None) -> dict[str, np.ndarray]:
        """The classes that this radiograph has labels for. A finding that a label of all classes lacks is empty."""
        if found := {name: read_label(it[file], subject).region for name, it in self.own_files.items() if file in it}:
            return found
        return self._from_one(file, label) if (label := label or self.label(file, subject)) else {}

    def lungs_in(self, file: str, label: Label) -> np.ndarray:
        """By their names and shapes; or where those don't tell, by their numbers."""
        try:
            return label.lungs()
        except Unreadable:
            found = self._from_one(file, label) if len(self.names) > len(self.lungs) else {}
            if sum(it.any() for it in found.values()) < 2 or not found.keys() >= set(self.lungs):
                raise
        return np.logical_or.reduce([found[name] for name in self.lungs])

    def _from_one(self, file: str, label: Label) -> dict[str, np.ndarray]:
        segments, paths = label.segments, [it.path for it in self.shared.labels[file]]
        if len(paths) > 1 and len(paths) == len(segments):  # A file for each lung
            segments = [
                (f"{path.parent.name} {path.name} lung", it[1]) for path, it in zip(paths, segments, strict=True)
            ]
        found = named_classes(segments, self.names) or self._numbered(segments)
        return dict.fromkeys(self.findings, np.zeros_like(segments[0][1])) | found if found else {}

    def _numbered(self, segments: list[Segment]) -> dict[str, np.ndarray]:
        numbers = {str(number): name for number, name in enumerate(self.names, 1)}
        if any(kind_of(label) != "unknown" for label, _ in segments):  # It names other classes than the model's.
            return {}
        if len(segments) == len(self.names):
            numbered = {name: mask for name, (_, mask) in zip(self.names, segments, strict=True)}
        elif all(label in numbers for label, _ in segments):
            numbered = {numbers[label]: mask for label, mask in segments}
        else:
            return {}
        if set(self.names) - numbered.keys() - set(self.findings):
            return {}
        if self.lungs and not _may_be_lungs(np.logical_or.reduce([numbered[it] for it in self.lungs]), segments):
            raise Unreadable(f"its classes are not numbered in the order {', '.join(self.names)}")
        return numbered


def named_classes(segments: Sequence[Segment], names: Sequence[str]) -> dict[str, np.ndarray]:
    """Those of `names` that any segment is named for."""
    parts = {name: [mask for called, mask in segments if _is_named(called, name, False)] for name in names}
    return {name: np.logical_or.reduce(masks) for name, masks in parts.items() if masks}


def _may_be_lungs(mask: np.ndarray, segments: list[Segment]) -> bool:
    """Other classes may cover much of them."""
    try:
        chosen = choose_lungs(segments)
    except Unreadable:  # Their shapes don't tell, and so don't contradict the numbers.
        return True
    return bool(dice(mask, chosen & mask) >= 0.9 and mask.sum() >= 0.1 * chosen.sum())


def _is_named(label: str, name: str, exactly: bool = True) -> bool:
    """`RightLung` and `lung_right` are both the right lung. A segment's label may say more: `lung` has two sides."""
    given, wanted = ({word.removesuffix("s") for word in words(it)} - {"mask", "label"} for it in (label, name))
    if exactly or not wanted:
        return given == wanted or (wanted == given | {"lung"} and any(map(SIDE_WORD.fullmatch, given)))
    is_other_kind = kind_of(name) == "lung" and not names_lung(label)
    return wanted <= given and not is_other_kind
