"""`LoadRadiograph`: the command line's reader, as a MONAI transform."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import Transform

from medtta.errors import MedttaError
from medtta.io.decoders import in_child_process
from medtta.io.grid import Spacing
from medtta.io.inventory import Entry, quiet_pydicom, read_entry
from medtta.io.radiograph import Radiograph, read_radiograph
from medtta.io.scanners import assign_scanners, tags_to_read
from medtta.io.shrink import Shrink
from medtta.transforms.dictionary import EachKey

__all__ = ["LoadRadiograph", "LoadRadiographd"]

AFFINES = ("identity", "physical", "itk", "unknown")
"""`unknown` is physical, for a bundle whose own reader gives an affine for some files and none for others."""


def loader_affine(kind: str, columns_first: bool, spacing: Spacing | None) -> np.ndarray:
    """Of an upright radiograph, whose rows run to the patient's left."""
    if kind == "identity":
        return np.eye(4)
    down, across = spacing or (1.0, 1.0)
    affine = np.diag([-across, -down, 1.0, 1.0])
    return affine if columns_first or kind == "itk" else affine[:, [1, 0, 2, 3]]


def decoded_spacing(entry: Entry, radiograph: Radiograph) -> Spacing:
    """Of the decoded pixels, which may be fewer than the file's. It is ITK's, where that finds one."""
    spacing = entry.grid.spacing if entry.grid.spacing != (1, 1) else entry.spacing or (1, 1)
    down, across = np.multiply(spacing, radiograph.shape) / radiograph.pixels.shape
    return float(down), float(across)


class LoadRadiograph(Transform):
    """Read a radiograph as a viewer shows it: (1, H, W), from 0 to 255.

    The metadata gains `scanner` and `study_uid`, which `AdaptiveInferer` and `ScannerDice` use.

    Args:
        columns_first: transpose, as MONAI's `LoadImage` does by default. Match the model's training.
        affine: `identity`, as `LoadImage` gives a PNG; or for `Spacing` and `Orientation` steps, `physical`, which is
            in RAS millimetres. `itk` is that without regard to the axis order, as `ITKReader` has it.
        min_side: shrink while decoding, to no less than this. Much faster, but the grid is then not the file's.
        scanner_tags: the DICOM keywords that name a scanner. One file can't show that a serial number is a dummy.

    Example:
        >>> LoadRadiograph()("chest.dcm").meta["scanner"]
    """

    def __init__(
        self,
        *,
        columns_first: bool = False,
        affine: str = "identity",
        min_side: int | None = None,
        scanner_tags: Sequence[str] = (),
    ) -> None:
        if affine not in AFFINES:
            raise ValueError(f"affine must be identity, physical or itk, not {affine!r}")
        self.columns_first, self.affine, self.min_side = columns_first, affine, min_side
        self.tags, self.tags_chosen = tags_to_read(scanner_tags), bool(scanner_tags)

    def __call__(self, data: str | Path) -> MetaTensor:
        path = Path(data).absolute()
        with quiet_pydicom():
            entry = read_entry(path.parent, path.name, self.tags)
            try:
                radiograph = in_child_process(read_radiograph, path, Shrink(self.min_side))
            except MedttaError as error:
                raise type(error)(f"{path}: {error}") from None
        assign_scanners([entry], path.parent, tags_chosen=self.tags_chosen, table=None)

        pixels = torch.from_numpy(radiograph.pixels.T if self.columns_first else radiograph.pixels).contiguous()
        affine = loader_affine(self.affine, self.columns_first, decoded_spacing(entry, radiograph))
        meta = {
            "filename_or_obj": str(path),
            "scanner": entry.scanner,
            "scanner_is_folder": "folder" in entry.tags,
            "study_uid": entry.study_uid,
            "content_key": entry.key,
            "columns_first": self.columns_first,
            "original_channel_dim": 0,
            "spatial_shape": np.array(pixels.shape),
            "original_affine": affine,
            "affine": torch.from_numpy(affine),
        }
        return MetaTensor(pixels[None], meta=meta)


class LoadRadiographd(EachKey):
    """Dictionary wrapper of `LoadRadiograph`."""

    def __init__(
        self,
        keys: KeysCollection,
        *,
        columns_first: bool = False,
        affine: str = "identity",
        min_side: int | None = None,
        scanner_tags: Sequence[str] = (),
        allow_missing_keys: bool = False,
    ) -> None:
        transform = LoadRadiograph(
            columns_first=columns_first, affine=affine, min_side=min_side, scanner_tags=scanner_tags
        )
        super().__init__(keys, transform, allow_missing_keys)
