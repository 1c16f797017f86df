"""From stored values to what a viewer shows (DICOM PS3.4 N.2.1): modality LUT, VOI, polarity, then shutters."""

from collections.abc import Callable

import numpy as np
from PIL import Image, ImageDraw
from pydicom import Dataset
from pydicom.pixels import apply_color_lut

from medtta.errors import NotRadiograph
from medtta.io.codecs import stored_values
from medtta.io.dicom_header import numbers, text
from medtta.io.shrink import recentred, shrink_factor, shrunk

Curve = Callable[[np.ndarray], np.ndarray]

COLOURED_SHARE = 0.002


def displayed(dataset: Dataset, min_side: int | None, inverted: bool | None) -> np.ndarray:
    """The picture from 0 (black) to 1, with its shorter side shrunk towards `min_side`."""
    shape = dataset.Rows, dataset.Columns
    has_hidden_pixels = "PixelPaddingValue" in dataset or "ShutterShape" in dataset
    values = _grey(stored_values(dataset, 1 if has_hidden_pixels else shrink_factor(shape, min_side)), dataset)
    hidden = _padding(dataset, values) | _shuttered(dataset) if has_hidden_pixels else None
    exposed = values if hidden is None or hidden.all() else values[~hidden]
    low, high = int(exposed.min()), int(exposed.max())
    curve = _display_curve(dataset, low, high, _is_inverted(dataset) if inverted is None else inverted)

    factor = shrink_factor(values.shape, min_side)
    if hidden is None and _is_straight(curve, low, high):
        picture = curve(shrunk(values, factor))
    else:
        picture = _through_table(curve, values)
        picture = shrunk(picture if hidden is None else picture * ~hidden, factor)
    picture = picture.astype(np.float32)
    return picture if values.shape == shape else recentred(picture, shape)


def _grey(values: np.ndarray, dataset: Dataset) -> np.ndarray:
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        values = apply_color_lut(values, dataset)[..., :3]
    if values.ndim == 2:
        return values
    if (np.ptp(values[::4, ::4], axis=-1) > 0.1 * values.max()).mean() > COLOURED_SHARE:
        raise NotRadiograph("a colour picture, not a radiograph")
    return values[..., 1]


def _is_inverted(dataset: Dataset) -> bool:
    """The two tags describe one inversion."""
    return (
        text(dataset, "PhotometricInterpretation") == "MONOCHROME1"
        or text(dataset, "PresentationLUTShape").upper() == "INVERSE"
    )


def _display_curve(dataset: Dataset, low: int, high: int, inverted: bool) -> Curve:
    modality = _modality(dataset)
    voi = _voi(dataset)
    if voi is None:
        as_stored = dataset.BitsStored == 8 and 0 <= low <= high <= 255
        levels = modality(np.linspace(*((0, 255) if as_stored else (low, high)), 4096))
        voi = _ramp(levels.min(), levels.max())
    return lambda values: 1 - voi(modality(values)) if inverted else voi(modality(values))


def _modality(dataset: Dataset) -> Curve:
    if dataset.get("ModalityLUTSequence"):
        return _lookup(dataset.ModalityLUTSequence[0], dataset)
    slope, intercept = (sum(numbers(dataset, keyword)[:1]) for keyword in ("RescaleSlope", "RescaleIntercept"))
    return lambda values: values * (slope or 1) + intercept


def _voi(dataset: Dataset) -> Curve | None:
    if dataset.get("VOILUTSequence") and dataset.VOILUTSequence[0].get("LUTData") is not None:
        return _lookup(dataset.VOILUTSequence[0], dataset, to_unit=True)
    windows = zip(numbers(dataset, "WindowCenter"), numbers(dataset, "WindowWidth"), strict=False)
    centre, width = next((window for window in windows if window[1] > 0), (0, 0))
    if not width:
        return None
    function = text(dataset, "VOILUTFunction").upper()
    if function == "SIGMOID":
        return lambda values: 0.5 + 0.5 * np.tanh(2 * (values - centre) / width)
    return _ramp(centre - width / 2, centre + width / 2 - (function != "LINEAR_EXACT"))


def _ramp(black: float, white: float) -> Curve:
    return lambda values: np.clip((values - black) / max(white - black, 1e-6), 0, 1)


def _lookup(item: Dataset, dataset: Dataset, to_unit: bool = False) -> Curve:
    """pydicom's own wraps its index on a long table of 8-bit entries."""
    entries, first, bits = item.LUTDescriptor
    entries, data = entries % 2**16 or 2**16, item.LUTData
    if dataset.PixelRepresentation and first >= 2**15:
        first -= 2**16
    if isinstance(data, bytes):
        order = "<" if dataset.file_meta.TransferSyntaxUID.is_little_endian else ">"
        data = np.frombuffer(data, f"{order}u2" if len(data) >= 2 * entries else "u1")
    table = np.asarray(data, np.float64).ravel()[:entries]
    if to_unit:
        table = table / max(2 ** min(bits, 16) - 1, table.max())
    return lambda values: np.interp(values, first + np.arange(len(table)), table)


def _is_straight(curve: Curve, low: int, high: int) -> bool:
    """Only a straight curve gives the same picture after averaging as before."""
    shown = curve(np.linspace(low, high, 256))
    return bool(np.abs(shown - np.linspace(shown[0], shown[-1], 256)).max() < 1 / 512)


def _through_table(curve: Curve, values: np.ndarray) -> np.ndarray:
    if values.itemsize > 2:
        return curve(values.astype(np.float32))
    codes = np.arange(256**values.itemsize, dtype=f"u{values.itemsize}")
    return curve(codes.view(values.dtype).astype(np.float64)).astype(np.float32)[values.view(codes.dtype)]


def _padding(dataset: Dataset, values: np.ndarray) -> np.ndarray:
    ends = numbers(dataset, "PixelPaddingValue") + numbers(dataset, "PixelPaddingRangeLimit")
    if not ends:
        return np.zeros(values.shape, bool)
    if dataset.PixelRepresentation:  # Often written as unsigned all the same.
        ends = [end - 2**16 if end >= 2**15 else end for end in ends]
    return (values >= int(min(ends))) & (values <= int(max(ends)))


def _shuttered(dataset: Dataset) -> np.ndarray:
    """Outside any of the display shutters (PS3.3 C.7.6.11), whose coordinates count from 1."""

    def places(*keywords: str) -> list[float]:
        return [value - 1 for keyword in keywords for value in numbers(dataset, keyword)]

    shapes, openings = text(dataset, "ShutterShape").upper(), []
    box = places(
        *(f"Shutter{side}Edge" for side in ("LeftVertical", "UpperHorizontal", "RightVertical", "LowerHorizontal"))
    )
    if "RECTANGULAR" in shapes and len(box) == 4 and box[0] < box[2] and box[1] < box[3]:
        openings.append(("rectangle", box))
    if "CIRCULAR" in shapes and len(circle := places("CenterOfCircularShutter", "RadiusOfCircularShutter")) == 3:
        y, x, radius = circle[0], circle[1], circle[2] + 1
        openings.append(("ellipse", [x - radius, y - radius, x + radius, y + radius]))
    if "POLYGONAL" in shapes and len(corners := places("VerticesOfThePolygonalShutter")) >= 6:
        openings.append(("polygon", corners[::-1]))

    hidden = np.zeros((dataset.Rows, dataset.Columns), bool)
    for shape, coordinates in openings:
        cover = Image.new("1", hidden.shape[::-1], 1)
        getattr(ImageDraw.Draw(cover), shape)(coordinates, fill=0)
        hidden |= np.asarray(cover)
    return hidden
