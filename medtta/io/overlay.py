"""A secondary capture with each class outlined and named, for the many viewers that show no SEG over a radiograph."""

import hashlib
import io
from collections.abc import Sequence
from datetime import datetime
from itertools import cycle

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps
from pydicom import Dataset, uid
from pydicom.sr.coding import Code
from scipy import ndimage

from medtta import __version__
from medtta.io.derived import (
    SIDES_IN_DOUBT,
    Edition,
    as_bytes,
    copy_patient_and_study,
    filed_under,
    minimal_source,
    reference,
    state_edition,
)
from medtta.io.dicom_header import read_dicom
from medtta.io.labels.values import Segment
from medtta.io.thumbnail import COLOURS

SIDE, TEXT, LINE = 1280, 26, 2
_SAYS = {
    "accepted": "Outlines made by a model (medtta). No person has checked them.",
    "abstained": "ABSTAINED, DO NOT USE. Outlines made by a model (medtta).",
    "checked": "Outlines made by a model (medtta), and checked by a person.",
    "corrected": "Outlines made by a model (medtta), and corrected by a person.",
}


def background(header: Dataset, upright: np.ndarray, mask: np.ndarray, doubts_sides: bool) -> bytes:
    """The picture in grey, under its source's identity. Each edition of the overlay is drawn on it."""
    mask_hash = hashlib.sha256(np.packbits(mask)).hexdigest()
    made = minimal_source(header, mask_hash)
    made.SourceImageSequence = [
        reference(
            made.SOPClassUID, made.SOPInstanceUID, Code("121322", "DCM", "Source image for image processing operation")
        )
    ]
    copy_patient_and_study(header, made)
    made.SOPInstanceUID = uid.generate_uid(entropy_srcs=[made.SOPInstanceUID, *filed_under(made), mask_hash, "overlay"])
    made.Modality, made.ConversionType, made.ImageType, made.InstanceNumber = "OT", "WSD", ["DERIVED", "SECONDARY"], 1
    made.Manufacturer, made.SoftwareVersions, made.Laterality = "medtta", __version__, ""
    made.SeriesDescription, now = SIDES_IN_DOUBT * doubts_sides, datetime.now()
    made.ContentDate, made.ContentTime = made.SeriesDate, made.SeriesTime = f"{now:%Y%m%d}", f"{now:%H%M%S}"
    grey = ImageOps.contain(Image.fromarray((upright + 0.5).clip(0, 255).astype(np.uint8)), (SIDE, SIDE))
    made.set_pixel_data(np.asarray(grey), "MONOCHROME2", 8, generate_instance_uid=False)
    return as_bytes(made)


def drawn(content: bytes, classes: Sequence[Segment], edition: Edition) -> bytes:
    """On a `background`. The masks lie upright, and are of any size."""
    made = read_dicom(io.BytesIO(content), pixels=True)
    grey, font = Image.fromarray(made.pixel_array), ImageFont.load_default(TEXT)
    doubt = " Right and left may be swapped." * made.SeriesDescription.endswith(SIDES_IN_DOUBT)
    lines = [_SAYS[edition.standing], f"Not a medical device.{doubt}"]
    picture = Image.new("RGB", (max(grey.width, 3 * SIDE // 4), grey.height + 2 * TEXT * len(lines)))
    picture.paste(grey)
    draw, labels = ImageDraw.Draw(picture), []
    for (name, mask), colour in zip(classes, cycle(COLOURS)):
        small = (
            np.asarray(Image.fromarray(255 * mask.astype(np.uint8)).resize(grey.size, Image.Resampling.BILINEAR)) > 127
        )
        picture.paste(colour, (0, 0), Image.fromarray(small & ~ndimage.minimum_filter(small, 2 * LINE + 1)))
        if small.any():  # Where it is thickest
            depth = ndimage.distance_transform_edt(np.pad(small[::4, ::4], 1))
            row, column = np.unravel_index(depth.argmax(), depth.shape)
            labels.append(((4 * int(column), 4 * int(row)), name[:1].upper() + name[1:], colour))
    for place, name, colour in labels:
        draw.text(place, name, colour, font, anchor="mm", stroke_width=2, stroke_fill="black")
    draw.multiline_text((TEXT // 2, grey.height + TEXT // 2), "\n".join(lines), "white", font, spacing=TEXT // 2)

    made.set_pixel_data(np.asarray(picture), "RGB", 8, generate_instance_uid=False)
    state_edition(made, edition, "outlines", root=made.SOPInstanceUID)
    made.SeriesNumber += 1000  # After the SEGs
    return as_bytes(made)
