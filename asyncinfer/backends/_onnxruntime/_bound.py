"""Makes a tiny call that keeps recurring on buffers that stay bound to the engine.

Wrapping inputs and outputs afresh is a fifth of such a call. Copying them costs far less.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnxruntime as ort
from onnxruntime.capi import _pybind_state as native

from ..._model._source import ModelSource
from ..._model._walk import nodes
from ..._tensors import Array, Value

MOST_BYTES = 16 << 10
_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")

NEVER_STOPPED = ort.RunOptions()  # passing None takes two microseconds longer
_copy = np.ndarray.copy


class BoundCall:
    """For one set of input shapes, and one thread at a time.

    The engine raises if an output comes out in another shape than its buffer's.
    """

    def __init__(
        self, session: Any, inputs: dict[str, Array], names: Sequence[str], results: list[Array]
    ) -> None:
        self._session = session
        self._binding = native.SessionIOBinding(session)
        self._inputs = {name: _spoiled(value) for name, value in inputs.items()}
        self._outputs = [*map(_spoiled, results)]
        for name, buffer in self._inputs.items():
            self._binding.bind_ortvalue_input(name, _wrapped(buffer))
        for name, buffer in zip(names, self._outputs, strict=True):
            self._binding.bind_ortvalue_output(name, _wrapped(buffer))

    def run(self, inputs: dict[str, Value]) -> list[Value]:
        buffers = self._inputs
        for name in buffers:
            buffers[name][...] = inputs[name]
        self._session.run_with_iobinding(self._binding, NEVER_STOPPED)
        return [*map(_copy, self._outputs)]


def may_bind(source: ModelSource) -> bool:
    """`bind` makes a call of its own, which would take a draw from a seeded model's sequence."""
    return not any(node.op_type.startswith(_RANDOM) for node in nodes(source.skeleton))


def bind(
    session: Any, inputs: dict[str, Value], names: Sequence[str], results: list[Value]
) -> BoundCall | None:
    """A bound form of the call that just gave `results`, if it gives them too."""
    values = [*inputs.values(), *results]
    if not all(type(v) is np.ndarray and v.dtype.kind in "biuf" and v.size for v in values):
        return None
    if sum(value.nbytes for value in values) > MOST_BYTES:
        return None
    try:
        bound = BoundCall(session, inputs, names, results)
        again = bound.run(inputs)
    except Exception:
        return None
    agrees = all(a.tobytes() == b.tobytes() for a, b in zip(again, results, strict=True))
    return bound if agrees else None


def _spoiled(array: Array) -> Array:
    """With every bit wrong, to show up a buffer that the engine leaves alone.

    It does not fill that of an output which is also an input.
    """
    return np.ndarray(array.shape, array.dtype, ~np.frombuffer(array.tobytes(), np.uint8))


def _wrapped(buffer: Array) -> Any:
    value = ort.OrtValue.ortvalue_from_numpy(buffer)
    if value.data_ptr() != buffer.ctypes.data:
        raise BufferError("the engine made a copy")
    return value._ortvalue
