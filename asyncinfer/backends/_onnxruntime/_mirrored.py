"""Halves the work of a bank of filters that read the same, or negated, from either end.

Audio models begin with one: a Fourier transform spelled as a convolution, with cosines and then
sines. The two samples that share a weight are added, or subtracted, before they are multiplied.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..._model._editing import Editor
from ..._model._proto import pb
from ..._tensors import Array

# With fewer filters or taps, fetching the pairs costs more than it saves.
_FEWEST = 32
# The pairs of all frames are laid out at once, which takes more memory the more they overlap.
_MOST_OVERLAP = 8
# What rounding leaves between two weights that were meant to be equal: in proportion to them and,
# where they were meant to be zero, to the filter's largest.
_TOLERANCE, _TOLERANCE_AT_ZERO = 2.0**-22, 2.0**-40
_USUAL_SETTINGS = {"dilations": [1], "pads": [0, 0]}


class _Bank(NamedTuple):
    """Each tap of `near` is paired with that of `far`. The weights have a column for each pair."""

    near: Array
    far: Array
    for_sums: Array
    for_differences: Array


def convolve_mirrored(editor: Editor, node: pb.NodeProto, image: str) -> str | None:
    """`node` on a `[1, 1, length, rows]` image, or None if it is not such a bank."""
    settings = {attribute.name: attribute for attribute in node.attribute}
    filters = editor.float_values(node.input[1])
    if editor.opset < 13 or any(node.input[2:]) or filters is None or not _is_plain(settings):
        return None
    count, channels, taps = filters.shape
    stride = settings["strides"].ints[0] if "strides" in settings else 1
    pays = channels == 1 and count >= _FEWEST and _FEWEST <= taps <= _MOST_OVERLAP * stride
    if not (pays and np.isfinite(filters).all()):
        return None
    # A periodic window has its middle one tap later, and leaves the first without a partner.
    bank = _paired(filters[:, 0], taps - 1) or _paired(filters[:, 0], taps)
    if bank is None:
        return None

    def integers(value: object) -> str:
        return editor.constant(np.asarray(value), np.int64)

    signal = editor.add_on_axes("Squeeze", image, [0, 1])
    length = editor.add("Gather", editor.add("Shape", signal), integers(0))
    # One frame at least, so that a signal which is too short is an error here too.
    end = editor.add("Max", editor.add("Sub", length, integers(taps - 1)), integers(1))
    starts = editor.add("Range", integers(0), end, integers(stride))
    near, far = (
        editor.add("Gather", signal, editor.add("Add", integers(side[:, None]), starts))
        for side in (bank.near, bank.far)
    )
    products = [
        editor.add("MatMul", editor.constant(weights), editor.add("Flatten", pairs))
        for weights, operator in ((bank.for_sums, "Add"), (bank.for_differences, "Sub"))
        if len(weights) and (pairs := editor.add(operator, near, far))
    ]
    frames_and_rows = editor.add("Gather", editor.add("Shape", near), integers([1, 2]))
    shape = editor.add("Concat", integers([1, count]), frames_and_rows, axis=0)
    return editor.add("Reshape", editor.add("Concat", *products, axis=0), shape)


def _is_plain(settings: dict[str, pb.AttributeProto]) -> bool:
    return (
        all(settings[k].ints == usual for k, usual in _USUAL_SETTINGS.items() if k in settings)
        and ("group" not in settings or settings["group"].i == 1)
        and ("auto_pad" not in settings or settings["auto_pad"].s in (b"NOTSET", b"VALID"))
    )


def _paired(filters: Array, span: int) -> _Bank | None:
    """Pair the taps whose places add up to `span`, if even filters are followed by odd ones."""
    near = np.arange(span // 2 + 1)
    far = (span - near) % filters.shape[1]
    ours, theirs = filters[:, near].astype(np.float64), filters[:, far].astype(np.float64)
    slack = _TOLERANCE * abs(ours) + _TOLERANCE_AT_ZERO * abs(filters).max(axis=1, keepdims=True)
    is_even, is_odd = ((abs(ours - other) <= slack).all(axis=1) for other in (theirs, -theirs))
    evens = int(np.cumprod(is_even).sum())
    if not is_odd[evens:].all():
        return None
    for_sums = (ours + theirs)[:evens] / np.where(near == far, 4, 2)
    return _Bank(near, far, for_sums, (ours - theirs)[evens:] / 2)
