"""`LoadRadiograph`: the command line's reader, as a MONAI transform."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import Transform

from medtta.errors import MedttaError
from medtta.io.inventory import quiet_pydicom, read_entry
from medtta.io.radiograph import read_radiograph
from medtta.io.scanners import assign_scanners, tags_to_read
from medtta.transforms.dictionary import EachKey

__all__ = ["LoadRadiograph", "LoadRadiographd"]


class LoadRadiograph(Transform):
    """Read DICOM, PNG, JPEG or 2D NIfTI as a viewer shows it: (1, H, W), from 0 to 255.

    The metadata gains `scanner` and `study_uid`, which `AdaptiveInferer` and `ScannerDice` use.

    Args:
        columns_first: transpose, as MONAI's `LoadImage` does by default. Match the model's training.
        min_side: shrink while decoding, to no less than this. Much faster, but the grid is then not the file's.
        scanner_tags: the DICOM keywords that name a scanner. One file can't show that a serial number is a dummy.

    Example:
        >>> LoadRadiograph()("chest.dcm").meta["scanner"]
    """

    def __init__(
        self, *, columns_first: bool = False, min_side: int | None = None, scanner_tags: Sequence[str] = ()
    ) -> None:
        self.columns_first, self.min_side = columns_first, min_side
        self.tags, self.tags_chosen = tags_to_read(scanner_tags), bool(scanner_tags)

    def __call__(self, data: str | Path) -> MetaTensor:
        path = Path(data).absolute()
        with quiet_pydicom():
            entry = read_entry(path.parent, path.name, self.tags)
            try:
                radiograph = read_radiograph(path, self.min_side)
            except MedttaError as error:
                raise type(error)(f"{path}: {error}") from None
        assign_scanners([entry], path.parent, tags_chosen=self.tags_chosen, table=None)

        pixels = torch.from_numpy(radiograph.pixels.T if self.columns_first else radiograph.pixels).contiguous()
        meta = {
            "filename_or_obj": str(path),
            "scanner": entry.scanner,
            "study_uid": entry.study_uid,
            "content_key": entry.key,
            "columns_first": self.columns_first,
            "original_channel_dim": 0,
            "spatial_shape": np.array(pixels.shape),
            "original_affine": np.eye(4),
        }
        return MetaTensor(pixels[None], meta=meta)


class LoadRadiographd(EachKey):
    """Dictionary wrapper of `LoadRadiograph`."""

    def __init__(
        self,
        keys: KeysCollection,
        *,
        columns_first: bool = False,
        min_side: int | None = None,
        scanner_tags: Sequence[str] = (),
        allow_missing_keys: bool = False,
    ) -> None:
        transform = LoadRadiograph(columns_first=columns_first, min_side=min_side, scanner_tags=scanner_tags)
        super().__init__(keys, transform, allow_missing_keys)
