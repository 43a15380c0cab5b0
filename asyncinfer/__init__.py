"""Await ONNX models from trio and asyncio, with proved batching and real cancellation."""

import importlib
import logging
from typing import TYPE_CHECKING, Any

from ._api import Binding, Function, Graph, Runtime, open_runtime
from ._batching import Batching, BatchingVerdict
from ._errors import (
    AsyncInferError,
    BackendUnavailableError,
    BatchingError,
    BrokenFenceError,
    ClosedError,
    InvalidInputError,
    InvalidModelError,
    InvalidStateError,
    OverloadedError,
    RunError,
    UnsupportedError,
)
from ._flow import Pipeline, Results, Stream, branch, each, keep
from ._model._model import Float16Use, Model
from ._scheduler import (
    BackendStatus,
    Event,
    Fence,
    FenceState,
    Lane,
    PendingOutput,
    Run,
    Statistics,
)
from ._tensors import DeviceTensor, Feature, FeatureKind
from .backends import (
    Backend,
    BackendInfo,
    LoadOptions,
    RunOptions,
    Support,
    SupportLevel,
    discover_backends,
)

if TYPE_CHECKING:
    from ._model._builder import ModelBuilder, Symbol
    from ._model._schema import Attribute, Operand, OperatorSchema, operator_schema
    from .backends import RayBackend

# These need the `onnx` package or the remote workers, which most programs can do without.
_IMPORTED_ON_USE = {
    "Attribute": "._model._schema",
    "Operand": "._model._schema",
    "Symbol": "._model._builder",
    "ModelBuilder": "._model._builder",
    "OperatorSchema": "._model._schema",
    "operator_schema": "._model._schema",
    "RayBackend": ".backends",
}

logging.getLogger(__name__).addHandler(logging.NullHandler())

__all__ = [
    "AsyncInferError",
    "Attribute",
    "Backend",
    "BackendInfo",
    "BackendStatus",
    "BackendUnavailableError",
    "Batching",
    "BatchingError",
    "BatchingVerdict",
    "Binding",
    "BrokenFenceError",
    "ClosedError",
    "DeviceTensor",
    "Event",
    "Feature",
    "FeatureKind",
    "Fence",
    "FenceState",
    "Float16Use",
    "Function",
    "Graph",
    "InvalidInputError",
    "InvalidModelError",
    "InvalidStateError",
    "Lane",
    "LoadOptions",
    "Model",
    "ModelBuilder",
    "Operand",
    "OperatorSchema",
    "OverloadedError",
    "PendingOutput",
    "Pipeline",
    "RayBackend",
    "Results",
    "Run",
    "RunError",
    "RunOptions",
    "Runtime",
    "Statistics",
    "Stream",
    "Support",
    "SupportLevel",
    "Symbol",
    "UnsupportedError",
    "branch",
    "discover_backends",
    "each",
    "keep",
    "open_runtime",
    "operator_schema",
]


def __getattr__(name: str) -> Any:
    if name not in _IMPORTED_ON_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_IMPORTED_ON_USE[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
