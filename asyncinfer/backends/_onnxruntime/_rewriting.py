"""Loads a convolutional model in the forms that the engine's CPU kernels run most quickly."""

from __future__ import annotations

import contextlib
from functools import partial

from ..._errors import AsyncInferError
from ..._model._proto import pb
from ..._model._source import ModelSource, edited, open_source
from ..._model._walk import nodes
from .._contract import Call, Session
from ._fusions import fuse
from ._loading import small_model
from ._providers import CPU
from ._rows_last import put_rows_last
from ._session import OnnxRuntimeSession
from ._settings import Opener


def load_rewritten(source: ModelSource, opener: Opener, call: Call) -> Session | None:
    """None leaves it to a load of the model as it is, whose errors name the user's own nodes."""
    if [*opener.providers] != [CPU] or opener.options.optimization not in (None, "all"):
        return None
    operators = {node.op_type for node in nodes(source.skeleton)}
    # Quantisation would turn a change in the last bit into a whole step.
    if "Conv" not in operators or any("Quantize" in operator for operator in operators):
        return None
    with contextlib.suppress(AsyncInferError, OSError), edited(source, fuse) as fused:
        session = OnnxRuntimeSession(fused, opener, call)
        if (model := small_model(fused)) is not None:
            again = opener.changed(optimized_model_path=None)
            session.load_for_batches = partial(_load_for_batches, model, again)
        return session
    return None


def _load_for_batches(model: bytes, opener: Opener) -> Session | None:
    whole = pb.ModelProto.FromString(model)  # a skeleton would lack the weights
    if not put_rows_last(whole):
        return None
    with open_source(whole, name=opener.name) as turned:
        return OnnxRuntimeSession(turned, opener, Call())
