"""ONNX's reference evaluator: slow numpy code that defines what each operator means."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from .._errors import InvalidModelError, RunError, UnsupportedError
from .._model._model import Model
from .._model._source import ModelSource
from .._tensors import STRING, Feature, FeatureKind, Value
from ._contract import Backend, BackendInfo, Call, Session
from ._options import LoadOptions

_current_call = contextvars.ContextVar[Call]("call")


class Optional(OpRun):
    """The evaluator's own wraps the value in a list, which its other operators do not unwrap."""

    def _run(self, value: Value = None, type: object = None) -> tuple[Value]:
        return (value,)

    def _check_and_fix_outputs(self, results: tuple[Value, ...]) -> tuple[Value, ...]:
        return results


class Identity(Optional):
    """The evaluator's own refuses an empty optional."""


class _Evaluator(ReferenceEvaluator):
    def _log(self, level: int, pattern: str, *args: Any) -> None:
        # The one hook that runs before every node, in subgraphs and functions too.
        call = _current_call.get(None)
        if call is not None and call.stopped:
            raise InterruptedError


class ReferenceBackend(Backend):
    @functools.cached_property
    def info(self) -> BackendInfo:
        return BackendInfo(
            name="reference",
            vendor="ONNX",
            version=onnx.__version__,
            device="numpy",
            ir_version=onnx.IR_VERSION,
            opsets={
                "": onnx.defs.onnx_opset_version(),
                "ai.onnx.ml": onnx.defs.onnx_ml_opset_version(),
            },
            capabilities=frozenset(
                {"cancel_run", "float16", "bfloat16", "strings", "sequences", "optionals"}
            ),
            attributes={"auto": "false"},
            backend=self,
        )

    def load(self, source: ModelSource, options: LoadOptions, call: Call) -> Session:
        return _ReferenceSession(source)


class _ReferenceSession(Session):
    def __init__(self, source: ModelSource) -> None:
        self._name = source.name
        self._outputs = {feature.name: feature for feature in source.outputs}
        self._model = Model.load(source.location).to_proto()
        # Some operators keep a run's state on themselves, so no two calls share an evaluator.
        self._idle = [self._new_evaluator()]

    def _new_evaluator(self) -> _Evaluator:
        try:
            return _Evaluator(self._model, new_ops=[Optional, Identity])
        except NotImplementedError as error:
            raise UnsupportedError(
                f"{self._name}: the reference evaluator cannot run this model: {_brief(error)}"
            ) from error
        except Exception as error:
            raise InvalidModelError(
                f"{self._name}: the reference evaluator could not load it: {_brief(error)}"
            ) from error

    def run(self, inputs: dict[str, Value], outputs: Sequence[str], call: Call) -> list[Value]:
        try:
            evaluator = self._idle.pop()
        except IndexError:
            evaluator = self._new_evaluator()
        token = _current_call.set(call)
        try:
            with np.errstate(all="ignore"):
                results = evaluator.run(list(outputs), inputs)
            return [*map(_as_declared, map(self._outputs.__getitem__, outputs), results)]
        except Exception as error:
            problem = "the run was stopped" if call.stopped else _brief(error)
            raise RunError(f"{self._name}: {problem}") from error
        finally:
            _current_call.reset(token)
            self._idle.append(evaluator)


def _as_declared(feature: Feature, value: Value) -> Value:
    """A copy of a result, which may be a view of an input or a weight, or of a wider dtype."""
    element = feature.element
    if element is None:
        if feature.element_type == STRING:
            return np.array(value, dtype=object)
        return np.array(value, dtype=feature.dtype, order="C")
    if feature.kind is FeatureKind.OPTIONAL:
        return None if value is None else _as_declared(element, value)
    if feature.kind is FeatureKind.SEQUENCE:
        return [_as_declared(element, item) for item in value]
    return dict(value)


def _brief(error: Exception) -> str:
    """The evaluator's messages can go on to print whole graphs."""
    return f"{type(error).__name__}: {str(error)[:300]}"
