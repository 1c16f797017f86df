"""labelmap.txt, in which CVAT or the user says what each value or colour of a label means."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from medtta.anatomy.names import is_background
from medtta.errors import MedttaError, Unreadable
from medtta.io.labels.values import Segment

FILE = "labelmap.txt"
HOW_TO_SAY = f"say what its values mean in a {FILE} among the labels, with lines such as `lung: 1` or `heart: 255,0,0`"
_LINE = re.compile(r"(.+?)\s*:\s*(-?\d+|\d+\s*,\s*\d+\s*,\s*\d+)\s*(:.*)?")


@dataclass(frozen=True)
class Legend:
    meanings: tuple[tuple[str, tuple[int, ...]], ...]
    """A class, and one of its values or colours."""

    @classmethod
    def read(cls, path: Path) -> Legend:
        meanings: dict[tuple[int, ...], str] = {}
        for number, line in enumerate(path.read_text("utf-8-sig", "replace").splitlines(), 1):
            if (line := line.strip()) and not line.startswith("#"):
                if not (found := _LINE.fullmatch(line)):
                    raise MedttaError(f"{path}, line {number}: give a class and its value or colour, as `lung: 1`")
                if (other := meanings.setdefault(tuple(map(int, found[2].split(","))), found[1])) != found[1]:
                    raise MedttaError(f"{path}, line {number}: {found[2]} already means {other}")
        return cls(tuple((name, value) for value, name in meanings.items()))

    def of_picture(self, stored: Image.Image) -> list[Segment]:
        image = ImageOps.exif_transpose(stored)
        is_grey = len(image.getbands()) == 1
        if is_grey and (image.mode != "P" or not self._has_colours):
            return self.of_values(np.asarray(image).astype(np.int64))
        colours = np.asarray(image.convert("RGB")).astype(np.int32) @ [2**16, 2**8, 1]
        codes = [(name, int(np.resize(value, 3) @ [2**16, 2**8, 1])) for name, value in self.meanings]
        return _segments(colours, codes, lambda it: f"colour {it >> 16},{it >> 8 & 255},{it & 255}")

    def of_values(self, values: np.ndarray) -> list[Segment]:
        """Where only colours are given, a number is that of a line, as in CVAT's indexed masks."""
        greys = [(name, it[0]) for name, it in self.meanings if len(set(it)) == 1]
        is_indexed = self._has_colours and not np.isin(values, [0, *(it for _, it in greys)]).all()
        codes = [(name, place) for place, (name, _) in enumerate(self.meanings)] if is_indexed else greys
        return _segments(values, codes, lambda it: f"value {it:g}")

    def renamed(self, segments: list[Segment]) -> list[Segment]:
        """Where a table or a tool gives its classes as numbers."""
        names = {str(value[0]): name for name, value in self.meanings if len(value) == 1}
        return [(names.get(name, name), mask) for name, mask in segments]

    @property
    def _has_colours(self) -> bool:
        return all(len(value) == 3 for _, value in self.meanings)


def _segments(values: np.ndarray, codes: list[tuple[str, int]], called: Callable[[int], str]) -> list[Segment]:
    if len(strange := values[~np.isin(values, [0, *(code for _, code in codes)])]):
        raise Unreadable(f"it has the {called(strange[0])}, which {FILE} doesn't list")
    names = dict.fromkeys(name for name, _ in codes if not is_background(name))
    return [(it, np.isin(values, [code for name, code in codes if name == it])) for it in names] or [
        ("", np.zeros(values.shape, bool))
    ]
