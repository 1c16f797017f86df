"""The synthetic hospital export in sample_data.

python -m medtta.synthetic.sample sample_data
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy import ndimage

from medtta.imaging.phantoms import Shape, chest, lateral_chest, limb
from medtta.io.atomic import write_atomically
from medtta.io.masks import png
from medtta.synthetic.dicom import save, synthetic_dicom

EACH = 6
README = """# Synthetic sample

Drawn by `python -m medtta.synthetic.sample sample_data`. No picture or header comes from a person, and scores on
these phantoms say nothing of real radiographs.

`dicom/` holds three scanners that differ in look; `labels/` holds their lungs as drawn. The plate's chests lie small
in a corner, which the unadapted model finds hard. Of the files in `dicom/*/odd/`, the upside-down chest and the
negative are put right. The others ought to be flagged: a limb, a blank, a chest with one lung whited out, and one
whose bases are cut off. `lateral.dcm`, whose header says what it is, and `export.log` are skipped.
"""


def _flat(picture: np.ndarray) -> np.ndarray:
    coarse = ndimage.gaussian_filter(picture, 12)
    return 0.25 + 0.45 * coarse + 1.1 * (picture - coarse)


def _dark_and_grainy(picture: np.ndarray) -> np.ndarray:
    grainy = picture**2 + np.random.default_rng(0).normal(0, 0.02, picture.shape)
    grainy[-len(picture) // 7 :] = 0
    return grainy


@dataclass(frozen=True)
class _Scanner:
    name: str
    shape: Shape
    look: Callable[[np.ndarray], np.ndarray]
    bits: int
    inverted: bool
    margins: tuple[tuple[int, int], tuple[int, int]] = ((0, 0), (0, 0))
    """Of unexposed plate, around the collimated chest."""

    def write(self, folder: Path, file: str, picture: np.ndarray, lungs: np.ndarray | None = None, **tags: Any) -> None:
        tags = {"ManufacturerModelName": self.name, "BodyPartExamined": "CHEST", "ViewPosition": "PA"} | tags
        name, picture = f"{self.name.lower()}/{file}", np.pad(picture, self.margins)
        save(
            synthetic_dicom(picture, name, bits=self.bits, inverted=self.inverted, **tags),
            folder / "dicom" / f"{name}.dcm",
        )
        if lungs is not None:
            write_atomically(folder / "labels" / f"{name}.png", png(np.pad(lungs, self.margins)))


def write_sample(folder: Path) -> None:
    room = _Scanner("Room", (288, 256), lambda picture: picture, 12, inverted=False)
    mobile = _Scanner("Mobile", (240, 288), _flat, 10, inverted=True)
    plate = _Scanner("Plate", (200, 170), _dark_and_grainy, 8, inverted=False, margins=((15, 190), (185, 15)))
    for number, scanner in enumerate((room, mobile, plate)):
        for index in range(EACH):
            picture, lungs = chest(100 * number + index, scanner.shape)
            scanner.write(folder, f"chest{index + 1}", scanner.look(picture), lungs)

    picture, lungs = chest(50, room.shape)
    room.write(folder, "odd/upside_down", picture[::-1, ::-1], lungs[::-1, ::-1])
    room.write(folder, "lateral", lateral_chest(0, room.shape), ViewPosition="LL")
    picture, lungs = chest(51, room.shape)
    left = ndimage.gaussian_filter(ndimage.maximum_filter(lungs * (np.arange(room.shape[1]) > 128), 9).astype(float), 2)
    room.write(folder, "odd/white_out", picture + left * (0.8 - picture), lungs)
    mobile.write(folder, "odd/negative", 1 - mobile.look(chest(52, mobile.shape)[0]))
    mobile.write(folder, "odd/cut_off", mobile.look(chest(53, mobile.shape)[0])[:125])
    mobile.write(folder, "odd/blank", np.zeros(mobile.shape))
    plate.write(folder, "odd/limb", plate.look(limb(3, plate.shape)))
    write_atomically(folder / "dicom" / "export.log", "Synthetic export complete.\n")
    write_atomically(folder / "README.md", README)


if __name__ == "__main__":
    write_sample(Path(sys.argv[1]))
