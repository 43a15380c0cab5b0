"""Runs a model on OpenVINO, around the engine's traps.

An error or a cancellation leaves a compiled model giving wrong answers. So each call in flight has
a compiled model to itself, a `_Replica`, which is thrown away if the call does not succeed. Calls
go through `start_async`, because `infer` swallows errors. Tensors are copied in and out, because
the engine keeps and reuses them.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import openvino as ov
from openvino import _pyopenvino as native

from ..._errors import AsyncInferError, RunError, UnsupportedError
from ..._model._source import ModelSource
from ..._tensors import Array, Value
from .._contract import Call, Session
from .._native import release_free_memory
from .._options import LoadOptions
from ._guards import EXACT_LIMIT, Guards, within_limit

_PRECISIONS = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
# A stopped call has between one and two of these to finish, as cancelling it costs a new replica.
_POLL_MILLISECONDS = 15
# numpy releases the GIL to copy, and up to this size getting it back takes longer than the copy.
_SMALL_COPY_BYTES = 2 << 20


@functools.cache
def core() -> Any:
    engine = ov.Core()
    engine.set_property({"ENABLE_MMAP": False})  # or answers would follow the user's file
    return engine


def last_lines(error: Exception) -> str:
    """An engine error without the lines that only say where it was rethrown."""
    lines = [line for line in str(error).splitlines() if not line.startswith("Exception from")]
    return " ".join(filter(None, lines))


class _Replica:
    def __init__(self, compiled: Any) -> None:
        self.request = native.CompiledModel.create_infer_request(compiled)

    def compute(self, tensors: dict[int, Any], call: Call) -> None:
        request = self.request
        request.start_async(tensors, None)
        is_overdue = False
        while not request.wait_for(_POLL_MILLISECONDS):
            if is_overdue:
                request.cancel()
                request.wait()
                raise InterruptedError
            is_overdue = call.stopped


class OpenVinoSession(Session):
    def __init__(
        self, source: ModelSource, model: Any, guards: Guards, options: LoadOptions, call: Call
    ) -> None:
        self.fixed_threads = options.intra_op_threads
        self._name = source.name
        self._model = model
        self._guards = guards
        self._options = options
        # By position, as the engine renames a tensor that is both an input and an output.
        self._inputs = {each.name: index for index, each in enumerate(source.inputs)}
        self._outputs = {each.name: (i, each.dtype) for i, each in enumerate(source.outputs)}
        if len(model.inputs) != len(self._inputs):
            raise UnsupportedError(f"{self._name}: OpenVINO reads other inputs from this model")
        self._narrow = self._wide = options.intra_op_threads or 1
        self._most_threads = options.intra_op_threads or call.threads
        self._compiling = threading.Lock()
        self._idle: dict[int, list[_Replica]] = {self._narrow: [], self._most_threads: []}
        if call.stopped:
            raise RunError(f"{self._name}: the load was stopped")
        self._idle[self._narrow].append(self._new_replica(self._narrow))

    def _new_replica(self, threads: int) -> _Replica:
        precision = self._options.precision or "float32"
        config = {
            "INFERENCE_PRECISION_HINT": _PRECISIONS[precision],
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
            "NUM_STREAMS": "1",
            "INFERENCE_NUM_THREADS": str(threads),
            "ENABLE_HYPER_THREADING": "YES",
            "ENABLE_CPU_PINNING": "NO",  # every replica would pick the same core
            **(self._options.config or {}),
        }
        try:
            with self._compiling:
                return _Replica(core().compile_model(self._model, "CPU", config))
        except RuntimeError as error:
            raise UnsupportedError(
                f"{self._name}: OpenVINO cannot compile this model: {last_lines(error)}"
            ) from error

    def run(self, inputs: dict[str, Value], outputs: Sequence[str], call: Call) -> list[Value]:
        if call.stopped:
            raise RunError(f"{self._name}: the run was stopped")
        tensors = self._tensors(inputs)
        threads = self._wide if call.threads > 1 else self._narrow
        idle = self._idle[threads]
        try:
            replica = idle.pop()
        except IndexError:
            replica = self._new_replica(threads)
        try:
            replica.compute(tensors, call)
        except Exception as error:
            del replica  # the traceback would keep its memory
            problem = "the run was stopped" if call.stopped else last_lines(error)
            raise RunError(f"{self._name}: {problem}") from error.with_traceback(None)
        try:
            call.seconds = replica.request.latency / 1000
            return self._results(replica.request, outputs)
        finally:
            idle.append(replica)

    def _tensors(self, inputs: dict[str, Value]) -> dict[int, Any]:
        if inputs.keys() != self._inputs.keys():
            # The engine would fill a gap from the call before, and has no overridable inputs.
            raise RunError(
                f"{self._name}: OpenVINO takes exactly {list(self._inputs)}, got {list(inputs)}"
            )
        tensors = {}
        for name, index in self._inputs.items():
            array = inputs[name]
            if not array.size:
                raise RunError(f"{self._name}: {name!r} is empty, which can crash OpenVINO")
            if index in self._guards.limited and not within_limit(array):
                raise RunError(
                    f"{self._name}: {name!r} holds integers too large for OpenVINO, which is "
                    f"exact only below {EXACT_LIMIT:,}"
                )
            if index in self._guards.clipped and not within_limit(array):
                array = np.asarray(array.clip(-EXACT_LIMIT, EXACT_LIMIT))
            tensors[index] = ov.Tensor(_copy(array), shared_memory=True)
        return tensors

    def _results(self, request: Any, outputs: Sequence[str]) -> list[Value]:
        if failures := self._guards.failures:
            passed = request.get_output_tensor(len(self._outputs)).data.tolist()
            if not all(passed):
                raise RunError(f"{self._name}: on OpenVINO, {failures[passed.index(False)]}")
        results = []
        for name in outputs:
            index, dtype = self._outputs[name]
            results.append(_copy(request.get_output_tensor(index).data).astype(dtype, copy=False))
        return results

    def widen(self) -> bool:
        if self._most_threads > self._narrow:
            try:
                self._idle[self._most_threads].append(self._new_replica(self._most_threads))
            except AsyncInferError:
                return False
            self._wide = self._most_threads
        return self._wide > self._narrow

    def trim(self) -> None:
        # Only a new compiled model lets go of its peak.
        for idle in self._idle.values():
            idle.clear()
        release_free_memory()

    def close(self) -> None:
        self.trim()
        self._model = None
        release_free_memory()


def _copy(array: Array) -> Array:
    if 0 < array.nbytes <= _SMALL_COPY_BYTES and array.flags.c_contiguous:
        return np.ndarray(array.shape, array.dtype, bytearray(array.data))
    return np.array(array, order="C")
