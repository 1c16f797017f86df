"""Which bits of a DICOM pixel cell are the picture (PS3.5 8.1.1). Headers err here, so the pixels have a say."""

import numpy as np
from pydicom import Dataset

from medtta.io.dicom_header import numbers


def keep_stored_bits(cells: np.ndarray, dataset: Dataset) -> np.ndarray:
    """Codecs know nothing of DICOM's sign or high bit, nor of overlays in the unused bits."""
    cells = cells.astype(cells.dtype.newbyteorder("="), copy=False)
    width, bits, signed = 8 * cells.itemsize, dataset.BitsStored, bool(dataset.PixelRepresentation)
    unsigned, whole = cells.view(f"u{cells.itemsize}"), cells.view(f"{'i' if signed else 'u'}{cells.itemsize}")
    if bits >= width:
        return whole
    fits_low_bits = int(unsigned.max()) < 2**bits
    if fits_low_bits and not signed and not _lies_higher(unsigned, dataset):
        return whole

    top = _top_bit(dataset) if not fits_low_bits or _lies_higher(unsigned, dataset) else bits
    stored = whole << (width - min(top, width)) >> (width - bits)
    if top > bits or fits_low_bits:
        return stored
    # High bits are an overlay, or else BitsStored is too low. The wrong reading is torn by steps of half the range.
    return whole if _tears(whole, bits) < _tears(stored, bits) else stored


def _top_bit(dataset: Dataset) -> int:
    """HighBit, counted from 1."""
    return max(int(sum(numbers(dataset, "HighBit")[:1])) + 1, dataset.BitsStored)


def _lies_higher(unsigned: np.ndarray, dataset: Dataset) -> bool:
    """Whether the bits under the stored ones are empty, as they are when a high HighBit is true."""
    unused = min(_top_bit(dataset), 8 * unsigned.itemsize) - dataset.BitsStored
    return unused > 0 and not (unsigned[::4] & (2**unused - 1)).any()


def _tears(values: np.ndarray, bits: int) -> int:
    return int(np.count_nonzero(np.abs(np.diff(values[::4].astype(np.int64))) > 2 ** (bits - 1)))
