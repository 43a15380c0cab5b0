"""Moves rows into a batch and out again.

Requests come in groups of one form, so nearly all of the work is done once for a group.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from .._errors import RunError
from .._tensors import Array, Value, namer
from ._plan import Form, Plan

# A form, and the values of each request that has it.
Group: TypeAlias = tuple[Form, Sequence[tuple[Value, ...]]]

# Above this, the copy outweighs the cost for each array, and should not hold the GIL.
SMALL_ARRAY_BYTES = 16 << 10
# Up to these, cutting up a batch takes under a millisecond.
QUICK_PIECES = 2048
QUICK_BYTES = 1 << 20


def padded_lengths(groups: Sequence[Group]) -> tuple[int, ...]:
    return tuple(map(max, zip(*(form.lengths for form, _ in groups), strict=True)))


def merge(plan: Plan, groups: Sequence[Group]) -> dict[str, Value]:
    feeds = dict(groups[0][0].shared)
    lengths = padded_lengths(groups) if len(groups) > 1 else ()
    for name, axis in plan.layout.inputs.items():
        if axis is None:
            continue
        blocks = []
        for form, requests in groups:
            index = form.names.index(name)
            block = _concatenate([values[index] for values in requests], axis)
            for padding in plan.paddings.get(name, ()) if lengths else ():
                block = _pad(block, padding.axis, lengths[padding.group], padding.fill)
            blocks.append(block)
        feeds[name] = blocks[0] if len(blocks) == 1 else np.concatenate(blocks, axis)
    return feeds


def _concatenate(arrays: list[Any], axis: int) -> Array:
    if arrays[0].nbytes > SMALL_ARRAY_BYTES:
        return np.concatenate(arrays, axis)
    return fold(stack(arrays), axis)


def stack(arrays: list[Any]) -> Array:
    """`np.stack`. Joining the bytes of small arrays is several times quicker."""
    first: Array = arrays[0]
    if first.nbytes <= SMALL_ARRAY_BYTES and first.dtype.kind in "biufc":
        try:
            data = bytearray().join(arrays)
            return np.frombuffer(data, first.dtype).reshape(len(arrays), *first.shape)
        except TypeError:
            pass  # one of them is not contiguous
    return np.concatenate(arrays).reshape(len(arrays), *first.shape)


def fold(stacked: Array, axis: int) -> Array:
    """From one entry for each request to one batch, with their rows along `axis`."""
    count, *shape = stacked.shape
    if axis:
        stacked = stacked.transpose(*range(1, axis + 1), 0, *range(axis + 1, stacked.ndim))
    return stacked.reshape(*shape[:axis], count * shape[axis], *shape[axis + 1 :])


def unfold(batch: Array, axis: int, count: int) -> Array:
    """The reverse of `fold`, as a view."""
    shape = batch.shape
    stacked = batch.reshape(*shape[:axis], count, shape[axis] // count, *shape[axis + 1 :])
    if axis:
        stacked = stacked.transpose(axis, *range(axis), *range(axis + 1, stacked.ndim))
    return stacked


def _pad(block: Array, axis: int, length: int, fill: Array) -> Array:
    shape = block.shape
    if shape[axis] == length:
        return block
    padded = np.full((*shape[:axis], length, *shape[axis + 1 :]), fill, block.dtype)
    _cut(padded, axis, 0, shape[axis])[...] = block
    return padded


def _cut(array: Array, axis: int, start: int, stop: int) -> Array:
    return array[(slice(None),) * axis + (slice(start, stop),)]


def row_count(value: Value, axis: int) -> int | None:
    if isinstance(value, list):
        return len(value)
    return value.shape[axis] if isinstance(value, np.ndarray) and axis < value.ndim else None


def check_rows(plan: Plan, name: str, value: Value, rows: int) -> None:
    """An engine's optimiser can misshape an output even where the proof holds."""
    axis = plan.layout.outputs[name]
    if axis is not None and row_count(value, axis) != rows:
        raise RunError(f"{plan.signature.model}: {name!r} did not come out with {rows} rows")


@attrs.define
class Uncut:
    """The outputs of a merged call, each with its batch axis and its trims.

    Attributes:
        ready: Values that are cut already, one for each request.
    """

    groups: Sequence[Group]
    requests: int
    outputs: Mapping[str, tuple[Value, int | None, Mapping[int, int]]]
    ready: Mapping[str, list[Value]] = attrs.field(factory=dict)
    _columns: list[list[Value]] | None = None

    @property
    def is_quick_to_cut(self) -> bool:
        size = 0
        for value, axis, _ in self.outputs.values():
            if axis is None:  # it is copied whole for each request
                return False
            size += getattr(value, "nbytes", 0)
        return self.requests * len(self.outputs) <= QUICK_PIECES and size <= QUICK_BYTES

    def cut(self, start: int = 0, stop: int | None = None) -> Iterator[dict[str, Value]]:
        """The result of each request, or of these."""
        if self._columns is None:
            self._columns = [
                _split(value, axis, self.groups, trims)
                for value, axis, trims in self.outputs.values()
            ] + [*self.ready.values()]
        columns = [column[start:stop] for column in self._columns]
        return map(namer((*self.outputs, *self.ready)), *columns)


def _split(
    value: Value, axis: int | None, groups: Sequence[Group], trims: Mapping[int, int]
) -> list[Value]:
    """Each request's own copy of its part of one output. `trims` maps axes to padding groups."""
    if axis is None:
        return [copy.deepcopy(value) for _, requests in groups for _ in requests]
    parts: list[Value] = []
    stop = 0
    for form, requests in groups:
        rows = form.rows
        start, stop = stop, stop + rows * len(requests)
        if isinstance(value, list):
            parts += [value[at : at + rows] for at in range(start, stop, rows)]
            continue
        block = value if len(groups) == 1 else _cut(value, axis, start, stop)
        for trimmed, group in trims.items():
            block = _cut(block, trimmed, 0, form.lengths[group])
        block = unfold(block, axis, len(requests))
        parts += map(np.ndarray.copy, block)
    return parts


def slice_rows(plan: Plan, values: Mapping[str, Value], start: int, stop: int) -> dict[str, Value]:
    """Some rows of one request, as a request of their own."""
    axes = plan.layout.inputs
    return {
        name: value if (axis := axes[name]) is None else _cut(value, axis, start, stop)
        for name, value in values.items()
    }


def join_parts(plan: Plan, results: Sequence[Mapping[str, Value]], rows: int) -> dict[str, Value]:
    """The result of a whole request, from those of its slices."""
    whole = dict(results[0])
    for name, first in whole.items():
        axis = plan.layout.outputs[name]
        parts = [result[name] for result in results]
        if isinstance(first, list) and axis is not None:
            whole[name] = [item for part in parts for item in part]
        elif axis is not None:
            whole[name] = np.concatenate(parts, axis)
        check_rows(plan, name, whole[name], rows)
    return whole
