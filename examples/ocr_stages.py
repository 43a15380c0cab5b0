"""The plain functions between PP-OCR's three models. `ocr.py` shows the order they go in."""

import functools

import cv2
import numpy as np

import asyncinfer
from examples.real_models import ppocr

LONGEST_SIDE = 1600
LINE_HEIGHT, CLASSIFIER_WIDTH = 48, 192


def as_input(picture, width, height):
    """Resized, and laid out as the models want: one row of blue, green and red, from -1 to 1."""
    return cv2.dnn.blobFromImage(picture, 1 / 127.5, (width, height), (127.5,) * 3, swapRB=True)


def for_detector(picture):
    """Takes RGB bytes of shape (height, width, 3). The detector wants multiples of 32."""
    height, width, _ = picture.shape
    scale = min(1, LONGEST_SIDE / max(height, width))
    size = (max(1, round(side * scale / 32)) * 32 for side in (width, height))
    return {"picture": picture, "x": as_input(picture, *size)}


def crop_lines(page):
    """A level picture of each line in `page["detected"]`, in reading order."""
    heat = page["detected"]["sigmoid_0.tmp_0"][0, 0]
    scale = np.divide(page["picture"].shape[1::-1], heat.shape[::-1])
    blobs, _ = cv2.findContours(np.uint8(heat > 0.3), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    boxes = [cv2.minAreaRect(np.float32(blob * scale)) for blob in blobs]
    boxes = [box for box in boxes if min(box[1]) >= 3]
    return [cut_out(page["picture"], *box) for box in in_reading_order(boxes)]


def in_reading_order(boxes):
    """Top to bottom, and left to right among boxes at the same height."""
    placed, row = [], -np.inf
    for box in sorted(boxes, key=lambda box: box[0][1]):
        (x, y), size, _ = box
        if y - row > min(size):
            row = y
        placed.append((row, x, box))
    return [box for *_, box in sorted(placed)]


def cut_out(picture, centre, size, angle):
    width, height = size
    if width < height:
        width, height, angle = height, width, angle + 90
    angle = (angle + 90) % 180 - 90
    if width < 1.5 * height and abs(angle) > 45:  # one tall character, not a line on its side
        width, height, angle = height, width, angle - np.copysign(90, angle)
    # The detector marks only the core of a line, and in a tight crop the recogniser drops spaces.
    margin = 2.2 * width * height / (width + height)
    size = np.array([width + margin, height + margin]).round().astype(int)
    transform = cv2.getRotationMatrix2D(centre, angle, 1)
    transform[:, 2] += size / 2 - centre
    return cv2.warpAffine(picture, transform, size, borderMode=cv2.BORDER_REPLICATE)


def for_classifier(crop):
    height, width, _ = crop.shape
    x = as_input(crop, max(16, round(width * LINE_HEIGHT / height)), LINE_HEIGHT)
    start = x[..., :CLASSIFIER_WIDTH]
    padding = [(0, 0)] * 3 + [(0, CLASSIFIER_WIDTH - start.shape[-1])]
    return {"line": x, "x": np.pad(start, padding)}


def for_recogniser(item):
    """The line, turned if `item["direction"]` is sure that it is upside down."""
    _, upside_down = item["direction"]["save_infer_model/scale_0.tmp_1"][0]
    return {"x": item["line"][..., ::-1, ::-1].copy() if upside_down > 0.9 else item["line"]}


@functools.cache
def alphabet():
    """The text of each class. Class 0 is the blank that separates characters."""
    return ["", *asyncinfer.Model.load(ppocr("recognise")).metadata["character"].split("\n"), " "]


def decode(outputs):
    """The likeliest class at each position, with repeats merged."""
    classes = outputs["softmax_11.tmp_0"][0].argmax(axis=1)
    changes = np.diff(classes, prepend=0) != 0
    return "".join(alphabet()[index] for index in classes[changes]).strip()
