"""Reads a model into OpenVINO, if it can be trusted with it."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import openvino as ov

from ..._errors import AsyncInferError, UnsupportedError
from ..._model._source import ModelSource
from .._contract import Backend, BackendInfo, Call, Session
from .._files import Snapshot, private_copy
from .._options import LoadOptions
from ._guards import Guards, Unguardable, add_guards
from ._screen import refusal
from ._session import OpenVinoSession, core, last_lines


class OpenVinoBackend(Backend):
    load_options = frozenset({"intra_op_threads", "precision", "config"})

    @functools.cached_property
    def info(self) -> BackendInfo:
        features = core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        return BackendInfo(
            name="openvino",
            vendor="Intel",
            version=ov.__version__.partition("-")[0],
            device=core().get_property("CPU", "FULL_DEVICE_NAME").strip(),
            capabilities=frozenset({"cancel_run"}),
            attributes={"optimizations": ", ".join(features)},
            backend=self,
        )

    def load(self, source: ModelSource, options: LoadOptions, call: Call) -> Session:
        model, guards = _read(source, call)
        return OpenVinoSession(source, model, guards, options, call)

    def differs(self, source: ModelSource) -> str | None:
        try:
            _, guards = _read(source, Call())
        except AsyncInferError as error:
            return str(error)
        if source.overridable_inputs:
            return f"it cannot override {source.overridable_inputs[0].name!r}"
        return guards.differs


def _read(source: ModelSource, call: Call) -> tuple[Any, Guards]:
    refused = f"{source.name}: OpenVINO cannot run this model"
    if reason := refusal(source):
        raise UnsupportedError(f"{refused}: {reason}")
    try:
        with contextlib.ExitStack() as stack:
            location = source.location
            if source.external_files:
                # It refuses weights behind a symlink, which is how model caches keep them.
                snapshot = stack.enter_context(contextlib.closing(Snapshot(source)))
                location = stack.enter_context(private_copy(snapshot, b"", call))
            model = core().read_model(location)
        return model, add_guards(model)
    except Unguardable as error:
        raise UnsupportedError(f"{refused}: {error}") from None
    except (RuntimeError, TypeError) as error:
        raise UnsupportedError(f"{refused}: {last_lines(error)}") from error
