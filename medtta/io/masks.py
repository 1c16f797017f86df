"""Masks and probability maps as PNG and NIfTI."""

import gzip
import struct
import zlib
from typing import Any

import imagecodecs
import numpy as np

from medtta.io.grid import Grid


def png(values: np.ndarray, level: int = 2) -> bytes:
    """8-bit grey, in which a mask is 0 and 255.

    Unfiltered rows go through zlib-ng, which on a full-size mask is several times as fast as any PNG library.
    """
    rows = np.empty((len(values), 1 + values.shape[1]), np.uint8)
    rows[:, 0] = 0  # The filter type
    np.multiply(values.view(np.uint8), 255 if values.dtype == bool else 1, out=rows[:, 1:])
    header = struct.pack(">IIBBBBB", values.shape[1], len(values), 8, 0, 0, 0, 0)
    packed = imagecodecs.zlibng_encode(rows.ravel().data, level=level)
    chunks = b"IHDR" + header, b"IDAT" + packed, b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join((len(it) - 4).to_bytes(4) + it + zlib.crc32(it).to_bytes(4) for it in chunks)


def nifti(values: np.ndarray, grid: Grid, like: Any = None) -> bytes:
    """A gzipped NIfTI on the grid of the NIfTI `like`, or else laid out as ITK reads the radiograph."""
    import nibabel  # Slow to import, and not a default output.

    values = values.view(np.uint8) if values.dtype == bool else values
    if like is None:
        is_axial = not (grid.origin[2] or grid.across[2] or grid.down[2])  # Otherwise ITK needs a third axis.
        image = nibabel.Nifti1Image(values.T if is_axial else values.T[..., None], grid.ras_affine)
        image.header.set_xyzt_units("unknown" if grid.spacing == (1, 1) else "mm")
    else:
        image = nibabel.Nifti1Image(values.T.reshape(like.shape), None)
        image.header.set_zooms(like.header.get_zooms())
        image.set_qform(*like.get_qform(coded=True))
        image.set_sform(*like.get_sform(coded=True))
        image.header.set_xyzt_units(*like.header.get_xyzt_units())
    return gzip.compress(image.to_bytes(), compresslevel=1, mtime=0)
