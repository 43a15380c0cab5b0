"""Reads a picture file as a viewer would show it."""

import numpy as np
from PIL import Image, ImageOps


def read_picture(path):
    """RGB bytes of shape (height, width, 3): upright, and white where it was transparent."""
    with Image.open(path) as file:
        picture = ImageOps.exif_transpose(file)
    if picture.mode.startswith("I;16"):  # converting 16-bit grey would clip it, not scale it
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    white = Image.new("RGBA", picture.size, "white")
    return np.asarray(Image.alpha_composite(white, picture.convert("RGBA")).convert("RGB"))
