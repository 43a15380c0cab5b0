"""A backend that runs a Python function in place of a model."""

from __future__ import annotations

import collections
import copy
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeAlias

import attrs
import numpy as np
from numpy.typing import DTypeLike

from .._errors import AsyncInferError, RunError
from .._model._proto import pb
from .._tensors import ELEMENT_NAMES, STRING, Dimension, Value
from ..backends import Backend, BackendInfo, Call, LoadOptions, ModelSource, RunOptions, Session

Signature: TypeAlias = Mapping[str, tuple[DTypeLike | None, Sequence[Dimension] | None]]

_POLL_SECONDS = 0.001


class Hold:
    """Keeps a `FakeBackend`'s calls waiting, until `release()` or the end of its `with` block."""

    def __init__(self, release: Callable[[Hold], None]) -> None:
        self._release = release

    def release(self) -> None:
        """Let the calls go on. A second time does nothing."""
        self._release(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.release()


class FakeBackend(Backend):
    """Runs a function in place of any model, so that an app can be tested with no model file.

    Args:
        fn: Takes the dict of inputs, and returns a dict of outputs. It runs on worker threads.
        name: The backend's name.
        inputs: The `(dtype, shape)` of each input of `model`, where None allows any. By default
            there is one input, `x`, of any type and shape.
        outputs: The same for its outputs. By default there is one, `y`.

    Attributes:
        calls: A copy of the inputs of each engine call, recorded as it begins.
    """

    load_options = frozenset(attrs.fields_dict(LoadOptions))
    run_options = frozenset(attrs.fields_dict(RunOptions))

    def __init__(
        self,
        fn: Callable[[dict[str, Any]], Mapping[str, Any]],
        *,
        name: str = "fake",
        inputs: Signature | None = None,
        outputs: Signature | None = None,
    ) -> None:
        self.calls: list[dict[str, Any]] = []
        self._fn = fn
        self._info = BackendInfo(name=name, vendor="asyncinfer", device="Python", backend=self)
        self._model = _signature_only(
            name,
            {"x": (None, None)} if inputs is None else inputs,
            {"y": (None, None)} if outputs is None else outputs,
        )
        self._changed = threading.Condition()
        self._holds: set[Hold] = set()
        self._failures: collections.deque[BaseException] = collections.deque()

    @property
    def info(self) -> BackendInfo:
        return self._info

    @property
    def model(self) -> bytes:
        """A model with nothing but a signature, for `runtime.load`.

        Nothing can be proved of it, so it is unbatched unless `Batching(axes=...)` is given.
        """
        return self._model

    def hold(self) -> Hold:
        """Make calls wait, from now until the hold is released. A cancelled call gives up."""
        hold = Hold(self._release)
        with self._changed:
            self._holds.add(hold)
        return hold

    def fail_next(self, error: BaseException | None = None) -> None:
        """Make the next call to begin fail, with a `RunError` by default. Failures queue up."""
        with self._changed:
            self._failures.append(error or RunError(f"{self._info.name}: failed on request"))

    async def wait_for_calls(self, count: int = 1) -> None:
        """Wait until `count` calls have begun in all."""
        import anyio.lowlevel

        await anyio.lowlevel.checkpoint()
        while len(self.calls) < count:
            await anyio.sleep(_POLL_SECONDS)

    def wait_for_calls_sync(self, count: int = 1, *, timeout: float | None = None) -> None:
        """`wait_for_calls` for plain threads. Raises `TimeoutError` after `timeout` seconds."""
        with self._changed:
            if not self._changed.wait_for(lambda: len(self.calls) >= count, timeout):
                raise TimeoutError(f"{len(self.calls)} of {count} calls have begun")

    def load(self, source: ModelSource, options: LoadOptions, call: Call) -> Session:
        return _FakeSession(self, source.name)

    def _release(self, hold: Hold | None = None) -> None:
        with self._changed:
            self._holds -= {hold}
            self._changed.notify_all()

    def _answer(self, model: str, inputs: dict[str, Value], call: Call) -> Mapping[str, Any]:
        recorded = copy.deepcopy(inputs)
        call.on_stop(self._release)  # releases no hold, but wakes this call
        with self._changed:
            failure = self._failures.popleft() if self._failures else None
            self.calls.append(recorded)
            self._changed.notify_all()
            self._changed.wait_for(lambda: call.stopped or not self._holds)
        if call.stopped:
            raise RunError(f"{model}: the run was stopped")
        if failure is not None:
            raise failure
        return self._fn(copy.deepcopy(inputs))


class _FakeSession(Session):
    def __init__(self, backend: FakeBackend, name: str) -> None:
        self._backend = backend
        self._name = name

    def run(self, inputs: dict[str, Value], outputs: Sequence[str], call: Call) -> list[Value]:
        try:
            results = self._backend._answer(self._name, inputs, call)
            if not isinstance(results, Mapping):
                raise RunError(f"{self._name}: fn must return a dict, got {type(results).__name__}")
            if missing := [name for name in outputs if name not in results]:
                raise RunError(f"{self._name}: fn returned {list(results)}, not {missing[0]!r}")
            return [_owned(results[name]) for name in outputs]
        except AsyncInferError:
            raise
        except Exception as error:
            raise RunError(f"{self._name}: {type(error).__name__}: {error}") from error


def _owned(value: Value) -> Value:
    is_tensor = isinstance(value, np.ndarray | np.generic | int | float)
    return np.array(value) if is_tensor else copy.deepcopy(value)


def _signature_only(name: str, inputs: Signature, outputs: Signature) -> bytes:
    """A valid model whose one node is an operator that only the fake runs."""
    model = pb.ModelProto(ir_version=10)
    model.opset_import.add(domain="", version=21)
    model.opset_import.add(domain="asyncinfer.testing", version=1)
    graph = model.graph
    graph.name = name
    computed = [output for output in outputs if output not in inputs]
    graph.node.add(op_type="Fake", domain="asyncinfer.testing", input=inputs, output=computed)
    for features, signature in ((graph.input, inputs), (graph.output, outputs)):
        for feature, (dtype, shape) in signature.items():
            tensor = features.add(name=feature).type.tensor_type
            tensor.elem_type = _element_type(dtype)
            if shape is not None:
                tensor.shape.SetInParent()
            for size in shape or ():
                dimension = tensor.shape.dim.add()
                if isinstance(size, str):
                    dimension.dim_param = size
                elif size is not None:
                    dimension.dim_value = size
    return bytes(model.SerializeToString())


def _element_type(dtype: DTypeLike | None) -> int:
    if dtype is None:
        return 0
    return STRING if np.dtype(dtype).kind in "OSUT" else ELEMENT_NAMES.index(np.dtype(dtype).name)
