"""Labels of several classes, such as right lung, left lung and heart."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from medtta.errors import Unreadable
from medtta.imaging.dice import dice
from medtta.io.labels.matching import match_labels
from medtta.io.labels.reading import Subject, read_region, read_segments
from medtta.io.labels.values import choose_lungs
from medtta.io.names import SIDE_WORD, words


class ClassLabels:
    """Finds each class in a folder of its own name under `folder`, in a segment of its name, or by its number.

    Args:
        names: the classes, in the order of their numbers.
        lungs: the names of those that are lung.
    """

    def __init__(self, folder: Path, sop_uids: Mapping[str, str], names: Sequence[str], lungs: Sequence[str]) -> None:
        self.names, self.lungs = names, lungs
        folders = {name: it for it in sorted(folder.glob("*/")) for name in names if _is_named(it.name, name)}
        self.own_files = {name: match_labels(it, sop_uids).labels for name, it in folders.items()}

    def read(self, file: str, shared: Sequence[Path], subject: Subject) -> dict[str, np.ndarray]:
        """The classes that this radiograph has labels for. `shared` is its label of all classes, or of the lungs."""
        found = {name: read_region(paths[file], subject) for name, paths in self.own_files.items() if file in paths}
        return found or self._from_one(shared, subject)

    def _from_one(self, paths: Sequence[Path], subject: Subject) -> dict[str, np.ndarray]:
        segments = read_segments(paths, subject)
        if len(paths) > 1 and len(paths) == len(segments):  # A file for each lung
            segments = [
                (f"{path.parent.name} {path.name} lung", it[1]) for path, it in zip(paths, segments, strict=True)
            ]
        if named := {name: mask for label, mask in segments for name in self.names if _is_named(label, name, False)}:
            return named
        if len(segments) != len(self.names):
            return {}
        numbered = {name: mask for name, (_, mask) in zip(self.names, segments, strict=True)}
        if self.lungs and dice(np.logical_or.reduce([numbered[it] for it in self.lungs]), choose_lungs(segments)) < 0.9:
            raise Unreadable(f"its classes are not numbered in the order {', '.join(self.names)}")
        return numbered


def _is_named(label: str, name: str, exactly: bool = True) -> bool:
    """`RightLung` and `lung_right` are both the right lung. A segment's label may say more, but no other side."""
    given, wanted = ({word.removesuffix("s") for word in words(it)} - {"mask", "label"} for it in (label, name))
    if exactly or not wanted:
        return given == wanted or (wanted == given | {"lung"} and any(map(SIDE_WORD.fullmatch, given)))
    return wanted <= given and not any(map(SIDE_WORD.fullmatch, given - wanted))
