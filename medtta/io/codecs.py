"""A DICOM file's stored values, from any transfer syntax that radiographs use."""

import contextlib
import io
import struct

import imagecodecs
import numpy as np
from PIL import Image
from pydicom import Dataset, uid
from pydicom.encaps import get_frame
from pydicom.pixels import convert_color_space, pixel_array

from medtta.errors import Unreadable
from medtta.io.pictures import check_jpeg_is_whole
from medtta.io.stored_bits import keep_stored_bits

_LOSSY_JPEG = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit)
_START_OF_FRAME = (0xC0, 0xC1, 0xC2, 0xC3, 0xF7)
_END_OF_IMAGE = b"\xff\xd9"
_START_OF_JPEG_2000 = b"\xff\x4f\xff\x51"


def can_decode(syntax: uid.UID) -> bool:
    compressed = uid.RLELossless, *uid.JPEG2000TransferSyntaxes, *uid.JPEGTransferSyntaxes, *uid.JPEGLSTransferSyntaxes
    return syntax in (*uid.UncompressedTransferSyntaxes, *compressed)


def is_lossless(syntax: uid.UID) -> bool:
    return syntax in uid.UncompressedTransferSyntaxes or ("Lossless" in syntax.keyword and "Near" not in syntax.keyword)


def stored_values(dataset: Dataset, shrink: int = 1) -> np.ndarray:
    """(rows, columns) grey values, or (rows, columns, 3) RGB. JPEG 2000 may come up to `shrink` times smaller."""
    if "PixelData" not in dataset:
        raise Unreadable("no pixel data: the file is cut short, or holds only a header")
    if dataset.SamplesPerPixel not in (1, 3):
        raise Unreadable(f"{dataset.SamplesPerPixel} samples a pixel is neither grey nor colour")
    syntax, is_grey = dataset.file_meta.TransferSyntaxUID, dataset.SamplesPerPixel == 1
    if not syntax.is_compressed or (syntax == uid.RLELossless and not is_grey):
        values = pixel_array(dataset, index=0, correct_unused_bits=False, view_only=is_grey)
        return keep_stored_bits(values, dataset) if is_grey else values

    frame, shape = get_frame(dataset.PixelData, 0, number_of_frames=1), (dataset.Rows, dataset.Columns)
    if syntax == uid.RLELossless:
        dtype = np.dtype(f"<u{dataset.BitsAllocated // 8}")
        decoded = imagecodecs.dicomrle_decode(frame, dtype, out=shape[0] * shape[1] * dtype.itemsize)
        values = np.frombuffer(decoded, dtype).reshape(shape)
    elif syntax in uid.JPEG2000TransferSyntaxes:
        values = _jpeg_2000(frame, shape, shrink if is_grey else 1, dataset.PixelRepresentation)
    elif syntax in (*uid.JPEGTransferSyntaxes, *uid.JPEGLSTransferSyntaxes):
        values = _jpeg(frame, shape, is_ls=syntax in uid.JPEGLSTransferSyntaxes)
    else:
        raise Unreadable(f"transfer syntax {syntax.name[:64]} is not supported")

    if values.ndim == 3:
        is_ybr = dataset.PhotometricInterpretation.startswith("YBR_FULL") and syntax not in _LOSSY_JPEG
        return convert_color_space(values, "YBR_FULL", "RGB") if is_ybr else values
    # These streams know their own depth, and hold no overlays. Only a sign that they lack is the header's to give.
    knows_its_depth = syntax in (*uid.JPEG2000TransferSyntaxes, *_LOSSY_JPEG)
    if knows_its_depth and (values.dtype.kind == "i") == bool(dataset.PixelRepresentation):
        return values
    return keep_stored_bits(values, dataset)


def _check_stream(frame: bytes, start: int, found: tuple[int, ...], expected: tuple[int, int]) -> None:
    """Decoders allocate whatever a stream asks for, and some paint a missing end grey."""
    if found != expected:
        raise Unreadable(f"the compressed picture is {found[1]} x {found[0]} pixels, not the header's size")
    if frame.rfind(_END_OF_IMAGE, start) < 0:  # Padding may follow it.
        raise Unreadable("the compressed picture is cut short")


def _jpeg(frame: bytes, shape: tuple[int, int], is_ls: bool) -> np.ndarray:
    at = 2
    while frame[at + 1] not in _START_OF_FRAME:
        at += 1 if frame[at + 1] == 0xFF else 2 + int.from_bytes(frame[at + 2 : at + 4])
    bits, *found = struct.unpack_from(">BHH", frame, at + 4)
    _check_stream(frame, at, tuple(found), shape)
    if is_ls:
        return imagecodecs.jpegls_decode(frame)
    values = imagecodecs.jpeg8_decode(frame)
    check_jpeg_is_whole(values, bits)
    if values.ndim == 2:
        return values
    # A stream need not say whether it is RGB or YCbCr, and headers err. Read the wrong way, grey turns to colour.
    readings = [values]
    for space in ("RGB", "YCbCr"):
        with contextlib.suppress(imagecodecs.Jpeg8Error):
            readings.append(imagecodecs.jpeg8_decode(frame, colorspace=space, outcolorspace="RGB"))
    return min(readings, key=lambda reading: np.ptp(reading[::4, ::4], axis=-1).mean())


def _jpeg_2000(frame: bytes, shape: tuple[int, int], shrink: int, signed: bool) -> np.ndarray:
    frame = frame[frame.index(_START_OF_JPEG_2000) :]
    right, bottom, left, top = struct.unpack_from(">4I", frame, 8)
    _check_stream(frame, 0, (bottom - top, right - left), shape)
    depth = frame[42]  # Bits less one; the top bit marks a signed stream.
    if shrink > 1 and depth < 16 and not signed:
        with contextlib.suppress(OSError, ValueError):  # The stream may hold too few resolutions.
            return _reduced_jpeg_2000(frame, shrink.bit_length() - 1, depth + 1)
    return imagecodecs.jpeg2k_decode(frame)


def _reduced_jpeg_2000(frame: bytes, halvings: int, bits: int) -> np.ndarray:
    """Skipping the finest wavelet levels is over ten times as fast as decoding them."""
    image = Image.open(io.BytesIO(frame), formats=["JPEG2000"])
    # The codec rounds the reduced size up. Pillow rounds it to nearest and then fails, so hand it an exact multiple.
    image._size = tuple(-(-side >> halvings) << halvings for side in image.size)  # type: ignore[assignment]
    image.reduce = halvings  # type: ignore[method-assign, assignment]
    values = np.asarray(image)
    return values >> (8 * values.itemsize - bits)
