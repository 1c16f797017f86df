"""From stored values to what a viewer shows (DICOM PS3.4 N.2.1): modality LUT, VOI, polarity, then shutters."""

from collections.abc import Callable, Iterator

import numpy as np
from PIL import Image, ImageDraw
from pydicom import Dataset
from pydicom.pixels import apply_color_lut

from medtta.errors import NotRadiograph
from medtta.io.codecs import stored_values
from medtta.io.dicom_header import numbers, text
from medtta.io.grey_range import own_range, sampled
from medtta.io.shrink import Shrink, recentred, shrink_factor, shrunk

Curve = Callable[[np.ndarray], np.ndarray]

COLOURED_SHARE = 0.002
LEAST_GRADED = 0.25
"""A window that leaves fewer of the pixels between black and white misses the picture."""
LEAST_CONTRAST = 0.08
"""One that squeezes them into less of the grey scale is far too wide."""
LEAST_OPENING = 0.01
"""A shutter that shows less of the picture is a placeholder, such as all zeros."""


def grey_values(dataset: Dataset, shrink: Shrink) -> np.ndarray:
    """As they are stored. JPEG 2000 may come smaller."""
    factor = 1 if _hides_pixels(dataset) else shrink.of_jpeg_2000((dataset.Rows, dataset.Columns))
    return _grey(stored_values(dataset, factor), dataset)


def displayed(values: np.ndarray, dataset: Dataset, min_side: int | None, inverted: bool | None) -> np.ndarray:
    """The picture of these `grey_values` from 0 (black) to 1, with its shorter side shrunk towards `min_side`."""
    shape = dataset.Rows, dataset.Columns
    hidden = _padding(dataset, values) | _shuttered(dataset) if _hides_pixels(dataset) else None
    exposed = values if hidden is None or hidden.all() else values[~hidden]
    low, high = _display_range(exposed, dataset)
    modality, sample = _modality(dataset, (low + high) / 2), sampled(exposed)
    offered = _vois(dataset, modality(np.array((low + high) / 2)))
    if voi := next((it for it in offered if _shows(it, modality, sample, dataset)), None):
        low, high = int(exposed.min()), int(exposed.max())
    else:
        values, voi = values.clip(low, high), _full_range(dataset, modality, low, high)
    is_inverted = _is_inverted(dataset) if inverted is None else inverted

    def curve(stored: np.ndarray) -> np.ndarray:
        return 1 - voi(modality(stored)) if is_inverted else voi(modality(stored))

    factor = shrink_factor(values.shape, min_side)
    if hidden is None and _is_straight(curve, low, high):
        picture = curve(shrunk(values, factor))
    else:
        picture = _through_table(curve, values)
        picture = shrunk(picture if hidden is None else picture * ~hidden, factor)
    picture = picture.astype(np.float32)
    return picture if values.shape == shape else recentred(picture, shape, min_side)


def _hides_pixels(dataset: Dataset) -> bool:
    return "PixelPaddingValue" in dataset or "ShutterShape" in dataset


def _grey(values: np.ndarray, dataset: Dataset) -> np.ndarray:
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        values = apply_color_lut(values, dataset)[..., :3]
    if values.ndim == 2:
        return values
    return values[..., _grey_channel(values)]


def _grey_channel(colours: np.ndarray) -> int:
    """A film's base or a screen may tint a radiograph, but its colours then lie on one line from dark to light."""
    step = max(min(colours.shape[:2]) // 256, 4)
    sample = colours[::step, ::step].reshape(-1, 3).astype(np.float64)
    brightness = np.stack([sample.mean(1), np.ones(len(sample))], 1)
    line = np.linalg.lstsq(brightness, sample)[0]
    off_the_line = np.ptp(sample - brightness @ line, axis=1) > 0.1 * colours.max()
    if off_the_line.mean() > COLOURED_SHARE or line[0].min() < -0.1:
        raise NotRadiograph("a colour picture, not a radiograph")
    return 1 if line[0, 1] > 0.5 else int(line[0].argmax())


def _is_inverted(dataset: Dataset) -> bool:
    """The two tags describe one inversion."""
    return (
        text(dataset, "PhotometricInterpretation") == "MONOCHROME1"
        or text(dataset, "PresentationLUTShape").upper() == "INVERSE"
    )


def _display_range(exposed: np.ndarray, dataset: Dataset) -> tuple[int, int]:
    """Eight bits were made for display, with their burnt-in text, and stay as they are."""
    low, high = (exposed.min(), exposed.max()) if dataset.BitsStored <= 8 else own_range(exposed)
    return int(low), int(high)


def _full_range(dataset: Dataset, modality: Curve, low: int, high: int) -> Curve:
    as_stored = dataset.BitsStored == 8 and 0 <= low <= high <= 255
    levels = modality(np.linspace(*((0, 255) if as_stored else (low, high)), 4096))
    return _ramp(levels.min(), levels.max())


def _shows(voi: Curve, modality: Curve, sample: np.ndarray, dataset: Dataset) -> bool:
    """Whether a window or LUT was meant for these pixels. The extremes are left out, being mostly air and borders."""
    inner = sample[(sample > sample.min()) & (sample < sample.max())].astype(np.float64)
    if not len(inner):
        return True
    shown = voi(modality(inner))
    is_graded = (shown > 0.002) & (shown < 0.998)
    is_deeper_than_header = np.quantile(inner, 0.99) > 1.1 * 2**dataset.BitsStored
    enough = 0.9 if is_deeper_than_header else LEAST_GRADED
    return bool(is_graded.mean() >= enough and np.ptp(np.quantile(shown, [0.002, 0.998])) >= LEAST_CONTRAST)


def _modality(dataset: Dataset, typical: float) -> Curve:
    if dataset.get("ModalityLUTSequence"):
        return _lookup(dataset.ModalityLUTSequence[0], dataset, typical)
    slope, intercept = (sum(numbers(dataset, keyword)[:1]) for keyword in ("RescaleSlope", "RescaleIntercept"))
    return lambda values: values * float(slope or 1) + intercept


def _vois(dataset: Dataset, typical: np.ndarray) -> Iterator[Curve]:
    """Each LUT, then each window."""
    for item in dataset.get("VOILUTSequence") or ():
        if item.get("LUTData") is not None:
            yield _lookup(item, dataset, float(typical), to_unit=True)
    function = text(dataset, "VOILUTFunction").upper()
    for centre, width in zip(numbers(dataset, "WindowCenter"), numbers(dataset, "WindowWidth"), strict=False):
        if width > 0 and function == "SIGMOID":
            yield _sigmoid(centre, width)
        elif width > 0:
            yield _ramp(centre - width / 2, centre + width / 2 - (function != "LINEAR_EXACT"))


def _sigmoid(centre: float, width: float) -> Curve:
    return lambda values: 0.5 + 0.5 * np.tanh(2 * (values - centre) / width)


def _ramp(black: float, white: float) -> Curve:
    return lambda values: np.clip((values - black) / max(white - black, 1e-6), 0, 1)


def _lookup(item: Dataset, dataset: Dataset, typical: float, to_unit: bool = False) -> Curve:
    """pydicom's own wraps its index on a long table of 8-bit entries. `typical` is a value that will be looked up."""
    entries, first, bits = item.LUTDescriptor
    entries, data = entries % 2**16 or 2**16, item.LUTData
    # With implicit VR nothing says whether the first value is signed, so take the reading that meets the pixels.
    first = min(first % 2**16, first % 2**16 - 2**16, key=lambda start: abs(start + entries / 2 - typical))
    if isinstance(data, bytes):
        order = "<" if dataset.file_meta.TransferSyntaxUID.is_little_endian else ">"
        data = np.frombuffer(data, f"{order}u2", len(data) // 2)
    if bits <= 8 and np.size(data) == (entries + 1) // 2:  # Two entries a word, the first in the low byte
        data = np.asarray(data).astype("<u2").view("u1")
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
        y, x, radius = circle[0], circle[1], max(circle[2] + 1, 0)
        openings.append(("ellipse", [x - radius, y - radius, x + radius, y + radius]))
    if "POLYGONAL" in shapes and len(corners := places("VerticesOfThePolygonalShutter")) >= 6:
        openings.append(("polygon", corners[::-1]))

    hidden = np.zeros((dataset.Rows, dataset.Columns), bool)
    for shape, coordinates in openings:
        cover = Image.new("1", hidden.shape[::-1], 1)
        getattr(ImageDraw.Draw(cover), shape)(coordinates, fill=0)
        if np.asarray(cover).mean() < 1 - LEAST_OPENING:
            hidden |= np.asarray(cover)
    return hidden
