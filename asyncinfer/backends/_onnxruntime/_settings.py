"""Turns our options into ONNX Runtime's, opens its sessions, and translates its load errors."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Mapping
from typing import Any, get_args

import attrs
import onnxruntime as ort
from onnxruntime.capi import _pybind_state as native

from ..._errors import AsyncInferError, InvalidModelError, RunError, UnsupportedError
from ..._model._proto import pb
from .._contract import Call
from .._native import denormals_as_zero
from .._options import LoadOptions, RunOptions, Severity
from ._providers import Providers

# Long enough to bridge the gap between a caller's back-to-back requests. The engine's own default
# keeps a core busy at 50 requests a second.
_SPIN_MICROSECONDS = 1000
_SEVERITIES = get_args(Severity)
_LEVELS = {
    "none": ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
    "basic": ort.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    "extended": ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    "all": ort.GraphOptimizationLevel.ORT_ENABLE_ALL,
}
# The engine raises one class of error for these and for broken models.
_VALID_BUT_UNSUPPORTED = re.compile(
    "Unsupported model IR version|official support for domain|is not a registered function/op"
    "|Failed to find kernel|NOT_IMPLEMENTED|fallback to CPU EP|contains compiled nodes"
    "|not currently registered or supported"
)


def fixed_threads(options: LoadOptions) -> int | None:
    """The threads inside each call, if the options settle that."""
    if options.affinity is None:
        return options.intra_op_threads or (1 if options.inter_op_threads else None)
    threads = len(options.affinity) + 1
    if options.intra_op_threads not in (None, threads):
        raise UnsupportedError(
            f"affinity needs one entry fewer than intra_op_threads ({options.intra_op_threads}), "
            f"got {len(options.affinity)}"
        )
    return threads


def run_options(options: RunOptions | None) -> Any:
    settings = ort.RunOptions()
    if options is not None:
        if options.log_tag is not None:
            settings.logid = options.log_tag
        if options.log_severity is not None:
            settings.log_severity_level = _SEVERITIES.index(options.log_severity)
        for key, value in (options.config or {}).items():
            settings.add_run_config_entry(key, str(value))
    return settings


@attrs.frozen
class Opener:
    """Opens engine sessions for one model."""

    name: str
    options: LoadOptions
    providers: Providers
    device: Any = None  # an `OrtEpDevice` of the one provider
    weights: Mapping[str, Any] = attrs.field(factory=dict)  # engine values to use in place

    def changed(self, *, config: Mapping[str, str] | None = None, **changes: Any) -> Opener:
        config = {**(self.options.config or {}), **(config or {})}
        return attrs.evolve(self, options=attrs.evolve(self.options, config=config, **changes))

    def open(self, model: str | bytes, threads: int, call: Call) -> Any:
        try:
            settings = self._session_options(threads)
        except Exception as error:
            raise UnsupportedError(
                f"{self.name}: ONNX Runtime refused an option: {error}"
            ) from error
        call.on_stop(lambda: settings.set_load_cancellation_flag(True))
        # The engine sets this mode on the loading thread and leaves it set, which we undo.
        mode = denormals_as_zero() if self.options.denormals_as_zero else contextlib.nullcontext()
        by_name = list(self.providers.items()) if self.device is None else None
        try:
            with mode:
                session = ort.InferenceSession(model, settings, by_name, enable_fallback=False)
        except Exception as error:
            raise self._load_error(error, call) from error
        finally:
            call.on_stop(None)
        if missing := [name for name in self.providers if name not in session.get_providers()]:
            raise UnsupportedError(
                f"{self.name}: {missing[0]} did not start, and ONNX Runtime would have run the "
                "model without it. LoadOptions(log_severity='warning') shows why"
            )
        # The arena never gives back its first region, so that must not be a huge call's.
        session.create_ortvalue_from_shape_and_type([1], pb.TensorProto.FLOAT, "cpu")
        return session

    def _load_error(self, error: Exception, call: Call) -> AsyncInferError:
        if call.stopped:
            return RunError(f"{self.name}: the load was stopped")
        is_provider_at_fault = isinstance(error, native.EPFail | RuntimeError | ValueError)
        if is_provider_at_fault or _VALID_BUT_UNSUPPORTED.search(str(error)):
            return UnsupportedError(f"{self.name}: ONNX Runtime cannot run this model: {error}")
        return InvalidModelError(f"{self.name}: ONNX Runtime could not load it: {error}")

    def _session_options(self, threads: int) -> Any:
        options = self.options
        settings = ort.SessionOptions()
        settings.intra_op_num_threads = threads
        settings.inter_op_num_threads = options.inter_op_threads or 1
        if settings.inter_op_num_threads > 1:
            settings.execution_mode = ort.ExecutionMode.ORT_PARALLEL
        settings.graph_optimization_level = _LEVELS[options.optimization or "all"]
        settings.log_severity_level = _SEVERITIES.index(options.log_severity or "fatal")
        settings.logid = options.log_id or ""
        if options.optimized_model_path is not None:
            open(options.optimized_model_path, "ab").close()  # the engine's error names no file
            settings.optimized_model_filepath = os.fspath(options.optimized_model_path)
        for key, value in self._config().items():
            settings.add_session_config_entry(key, str(value))
        for library in options.custom_op_libraries or ():
            settings.register_custom_ops_library(os.fspath(library))
        for name, value in self.weights.items():
            settings.add_initializer(name, value)
        if self.device is not None:
            settings.add_provider_for_devices([self.device], self.providers[self.device.ep_name])
        return settings

    def _config(self) -> dict[str, object]:
        options = self.options
        config: dict[str, object] = {}
        for pool in ("intra_op", "inter_op"):
            if options.spinning is None:
                config[f"session.{pool}.spin_duration_us"] = _SPIN_MICROSECONDS
            else:
                config[f"session.{pool}.allow_spinning"] = int(options.spinning)
        if options.affinity:
            config["session.intra_op_thread_affinities"] = ";".join(
                ",".join(str(cpu + 1) for cpu in cpus) for cpus in options.affinity
            )
        if options.denormals_as_zero is not None:
            config["session.set_denormal_as_zero"] = int(options.denormals_as_zero)
        if options.precision == "bfloat16":
            config["mlas.enable_gemm_fastmath_arm64_bfloat16"] = 1
        return config | dict(options.config or {})
