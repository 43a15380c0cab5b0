"""Learns from the probe which axes of an output grow with padding.

Models seldom name their output dimensions truthfully, so the shapes are observed: an axis either
equals a padded length in every request, or is the same in all. Anything else, such as an eighth
of the width, cannot be trimmed.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs
import numpy as np

from .._tensors import Feature, Value


@attrs.frozen
class Trim:
    """How one output is cut back, and the lengths for which that has been seen to be right.

    Attributes:
        follows: For each axis that grows, the padding groups that it could be following.
        seen: For each group, its least length to its greatest, in the widest step that meets
            them all. Even lengths alone say nothing of a model that rounds up to even.
        rest_fixed: Whether the model declares every other axis as fixed.
    """

    shape: tuple[int, ...]
    follows: dict[int, tuple[int, ...]]
    seen: tuple[range, ...]
    rest_fixed: bool

    def covers(self, lengths: Sequence[tuple[int, ...]]) -> bool:
        if self.rest_fixed and not self.follows:
            return True
        for request in lengths:
            if any(len({request[g] for g in groups}) > 1 for groups in self.follows.values()):
                return False
            # Sizes never fall as lengths grow: one that was equal at both ends is so in between.
            # Beyond the greatest, `fits` sees in each batch whether an axis still follows.
            for length, seen in zip(request, self.seen, strict=True):
                stop = length + 1 if self.rest_fixed else seen.stop
                if length not in range(seen.start, stop, seen.step):
                    return False
        return True

    def fits(self, merged: Value, batch_axis: int | None, padded: tuple[int, ...]) -> bool:
        expected = [
            padded[self.follows[axis][0]] if axis in self.follows else size
            for axis, size in enumerate(self.shape)
        ]
        return _sizes(merged, batch_axis) == tuple(expected)

    @property
    def axes(self) -> dict[int, int]:
        return {axis: groups[0] for axis, groups in self.follows.items()}


def _sizes(value: Value, batch_axis: int | None) -> tuple[int, ...]:
    shape = value.shape if isinstance(value, np.ndarray) else ()
    return tuple(0 if axis == batch_axis else size for axis, size in enumerate(shape))


def learn_trim(
    feature: Feature,
    batch_axis: int | None,
    alone: Sequence[Value],
    lengths: Sequence[tuple[int, ...]],
    earlier: Trim | None,
) -> Trim | None:
    """The rule that fits each request's own result, or None if there is none."""
    shapes = [_sizes(value, batch_axis) for value in alone]
    if len({len(shape) for shape in shapes}) > 1:
        return None
    by_group = list(zip(*lengths, strict=True))
    follows, declared_fixed = {}, True
    for axis, sizes in enumerate(zip(*shapes, strict=True)):
        if len(set(sizes)) > 1:
            follows[axis] = tuple(group for group, own in enumerate(by_group) if own == sizes)
            if not follows[axis] or batch_axis is None:
                return None
        elif axis != batch_axis:
            declared = feature.shape or ()
            declared_fixed &= axis < len(declared) and declared[axis] == sizes[0]
    shape = tuple(0 if axis in follows else size for axis, size in enumerate(shapes[0]))
    if earlier and (earlier.shape, earlier.follows) == (shape, follows):
        by_group = [
            (*own, *known[:2], known[-1]) for own, known in zip(by_group, earlier.seen, strict=True)
        ]
    return Trim(shape, follows, tuple(map(_span, by_group)), declared_fixed)


def _span(lengths: Sequence[int]) -> range:
    least = min(lengths)
    return range(least, max(lengths) + 1, math.gcd(*[length - least for length in lengths]) or 1)
