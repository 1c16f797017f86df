"""A contact sheet: each film with each class outlined, for a person to look at."""

import io
from collections.abc import Sequence
from itertools import cycle

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps
from scipy import ndimage
from torch.nn import functional as F

from medtta.checking.films import Film
from medtta.checking.trial import Trial
from medtta.io.thumbnail import COLOURS

TILE, ACROSS, TEXT = 384, 4, 18


def contact_sheet(films: Sequence[Film], trial: Trial, names: Sequence[str]) -> bytes:
    classes = [(channel, name) for channel, name in enumerate(names) if name != "background"]
    rows, key = -(-len(films) // ACROSS), -(-len(classes) // ACROSS)
    sheet = Image.new("RGB", (ACROSS * TILE, rows * TILE + 2 * TEXT * key))
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(TEXT)
    for place, (film, chances) in enumerate(zip(films, trial.chances, strict=True)):
        grey = ImageOps.contain(Image.fromarray(film.pixels.clip(0, 255).astype(np.uint8)), (TILE - 4, TILE - 4))
        corner, masks = (
            (place % ACROSS * TILE, place // ACROSS * TILE),
            F.interpolate(chances[None], grey.size[::-1], mode="bilinear")[0].numpy() > 0.5,
        )
        sheet.paste(grey, corner)
        for (channel, _), colour in zip(classes, cycle(COLOURS)):
            sheet.paste(colour, corner, Image.fromarray(masks[channel] & ~ndimage.minimum_filter(masks[channel], 5)))
        draw.text((corner[0] + 6, corner[1] + 4), "R", "white", font, stroke_width=2, stroke_fill="black")
    for place, ((channel, name), colour) in enumerate(zip(classes, cycle(COLOURS))):
        at = place % ACROSS * TILE + 6, rows * TILE + 2 * TEXT * (place // ACROSS) + 6
        draw.text(at, f"Output {channel}: {name}", colour, font)
    sheet.save(content := io.BytesIO(), "PNG")
    return content.getvalue()
