"""Draws pages of known text, for the OCR tests and benchmark."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

LINES = [
    "The night train leaves at eleven",
    "Invoice 20417 is due in March",
    "Keep this side up",
    "Fresh bread every morning",
    "Platform 9",
    "Please close the garden gate",
]


def draw_page(lines=LINES, *, upside_down=(), size=32, width=640):
    """An RGB array of black lines on white. `upside_down` holds the indices of lines to turn."""
    font = ImageFont.load_default(size)
    page = Image.new("RGB", (width, 2 * size * (len(lines) + 1)), "white")
    for index, line in enumerate(lines):
        strip = Image.new("RGB", (width, 2 * size), "white")
        ImageDraw.Draw(strip).text((size, size), line, "black", font, anchor="lm")
        page.paste(strip.rotate(180 if index in upside_down else 0), (0, size * (2 * index + 1)))
    return np.asarray(page)
