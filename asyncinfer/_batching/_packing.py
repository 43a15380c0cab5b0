"""Merges the steps of many streams without making an array for each stream's state.

Once a stream's shapes have stopped changing, all that it carries (state, overlap and any constants
that have rows) is one fixed-size *record* of bytes. A batch's records are joined and read as one
structured array, and the new ones are cut from another. Each stream still has its own copy.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .._errors import RunError
from .._tensors import Array, Value
from ._plan import Form, Plan
from ._rows import SMALL_ARRAY_BYTES, Uncut, check_rows, fold, stack, unfold

# Where a step's result holds its stream's next record. No output can have this name.
RECORD = ""


class Packing:
    """How the steps of streams with one set of shapes are merged. Each is `(*inputs, record)`.

    Args:
        feeds: All inputs of one such step, overlap included.
        given: The names that the caller gives at each step.
        links: Each state input, with the output that feeds it.
    """

    def __init__(
        self,
        plan: Plan,
        form: Form,
        feeds: Mapping[str, Array],
        given: Sequence[str],
        links: Mapping[str, str],
        overlap: Mapping[str, int],
    ) -> None:
        self._plan = plan
        self._form = form
        self._links = links
        self._overlap = overlap
        self._given = []
        fields = []
        for name, value in feeds.items():
            shape = value.shape
            if name in overlap:
                fields.append((name, value.dtype, (*shape[:-1], overlap[name])))
                shape = (*shape[:-1], shape[-1] - overlap[name])
            if name in given:
                self._given.append((name, shape, value.dtype))
            elif name not in form.shared:
                fields.append((name, value.dtype, shape))
        self._record = np.dtype(fields, align=True)
        self._carried = [name for name, _, _ in fields if name not in overlap]

    @staticmethod
    def suits(
        plan: Plan,
        feeds: Mapping[str, Array],
        given: Sequence[str],
        links: Mapping[str, str],
        overlap: Mapping[str, int],
    ) -> bool:
        axes = plan.layout.inputs
        return (
            plan.proved
            and bool(links)
            and not plan.paddings
            and all(axes[name] is not None for name in (*given, *links))
            and all(axes[name] == plan.layout.outputs[output] for name, output in links.items())
            and all(axes[name] != feeds[name].ndim - 1 for name in overlap)
            and all(value.dtype.kind in "biufc" for value in feeds.values())
            and all(feeds[name].nbytes <= SMALL_ARRAY_BYTES for name in feeds.keys() - given)
        )

    def pack(self, carried: Mapping[str, Array], tails: Mapping[str, Array]) -> bytes:
        record = np.zeros((), self._record)
        for name in (*self._carried, *self._overlap):
            record[name] = tails[name] if name in tails else carried[name]
        return record.tobytes()

    def unpack(self, record: bytes) -> tuple[dict[str, Array], dict[str, Array]]:
        """What `pack` was given, less the shared constants."""
        fields = np.frombuffer(record, self._record)[0]
        carried, tails = ({n: fields[n] for n in names} for names in (self._carried, self._overlap))
        return carried, tails

    def step(self, inputs: dict[str, Any], record: bytes) -> tuple[Value, ...] | None:
        """A request's values, if these inputs are just like those that this was made for."""
        values = []
        for name, shape, dtype in self._given:
            value = inputs.get(name)
            if type(value) is not np.ndarray or value.shape != shape or value.dtype is not dtype:
                return None
            values.append(value)
        return (*values, record) if len(inputs) == len(values) else None

    def run(
        self,
        steps: Sequence[tuple[Value, ...]],
        outputs: Sequence[str],
        engine: Callable[[dict[str, Value]], list[Value]],
    ) -> Uncut:
        layout, count = self._plan.layout, len(steps)
        records = np.frombuffer(bytearray().join([step[-1] for step in steps]), self._record)
        blocks = {name: records[name] for name in self._carried}
        for index, (name, _, _) in enumerate(self._given):
            blocks[name] = stack([step[index] for step in steps])
        for name, size in self._overlap.items():
            blocks[name] = np.concatenate((records[name], blocks[name]), -1)
            records[name] = blocks[name][..., -size:]
        feeds = {name: fold(block, layout.inputs[name] or 0) for name, block in blocks.items()}

        results = dict(zip(outputs, engine({**self._form.shared, **feeds}), strict=True))
        for name, value in results.items():
            check_rows(self._plan, name, value, count * self._form.rows)
        for name, output in self._links.items():
            if results[output].shape != feeds[name].shape:
                raise RunError(f"{self._plan.signature.model}: {output!r} has changed its shape")
            records[name] = unfold(results[output], layout.inputs[name] or 0, count)
        visible: Any = {
            name: (value, layout.outputs[name], {})
            for name, value in results.items()
            if name not in self._links.values()
        }
        next_records = records.view(f"V{self._record.itemsize}").tolist()
        return Uncut([(self._form, steps)], count, visible, {RECORD: next_records})
