"""A model loaded on ONNX Runtime. `run` is the hot path of the whole library."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Sequence
from functools import partial
from time import thread_time
from typing import Any

import onnxruntime as ort
from onnxruntime.capi import _pybind_state as native

from ..._errors import AsyncInferError, BackendUnavailableError, RunError
from ..._model._source import ModelSource
from ..._tensors import Value
from .._contract import Call, Session
from .._files import Snapshot
from .._native import denormals_as_zero, release_free_memory
from . import _loading
from ._bound import NEVER_STOPPED, BoundCall, bind, may_bind
from ._providers import CPU
from ._settings import Opener, fixed_threads, run_options
from ._values import ExtendedTypes

# One call to compute while the next one's inputs are copied.
DEVICE_SLOTS = 2
_EngineRunOptions = ort.RunOptions
# Binding costs a few calls, so only one in this many of the recurring ones that lack it tries.
BINDING_PERIOD = 64
BOUND_CALLS_KEPT = 32


class OnnxRuntimeSession(Session):
    def __init__(self, source: ModelSource, opener: Opener, call: Call) -> None:
        options = opener.options
        on_cpu = next(iter(opener.providers)) == CPU
        threads = fixed_threads(options)
        if threads is not None:
            self.fixed_threads = threads + (options.inter_op_threads or 1) - 1
        self.slots = None if on_cpu else DEVICE_SLOTS
        stays_on_this_thread = on_cpu and self.fixed_threads in (None, 1)
        self.runs_inline = stays_on_this_thread
        # Windows counts a thread's time in ticks of 16 ms.
        self._is_timed = stays_on_this_thread and sys.platform != "win32"
        self._name = source.name
        self._any_output = source.outputs[0].name if source.outputs else ""
        self._opener = opener.changed(optimized_model_path=None)
        self._most_threads = call.threads
        extended = ExtendedTypes(source)
        self._extended = extended
        self._flushes_denormals = options.denormals_as_zero
        self._is_plain = not extended and not options.denormals_as_zero
        may_widen = on_cpu and threads is None and call.threads > 1
        session, self._spare = _loading.load(
            source, opener, extended.model_suffix(), threads or 1, call, spare=may_widen
        )
        # The Python wrapper only repeats checks that we have made, at 2 microseconds a call.
        self._narrow: Any = session._sess
        self._wide: Any = None
        self._bound: dict[Call, BoundCall] = {}  # one that is in use is taken out
        self._may_bind = may_bind(source)
        self._unbound_calls = 0

    def run(self, inputs: dict[str, Value], outputs: Sequence[str], call: Call) -> list[Value]:
        kept = self._bound
        if (bound := kept.pop(call, None)) is not None:
            try:
                results = bound.run(inputs)
                kept[call] = bound
                return results
            except Exception:
                pass  # an output has changed its shape, or the ordinary call will raise too
        try:
            if call.inline and call.options is None and self._is_plain:
                answers: list[Value] = self._narrow.run(outputs, inputs, NEVER_STOPPED)
                if call.recurs and self._may_bind:
                    self._consider_binding(inputs, outputs, answers, call)
                return answers
            # Each call has its own, as `terminate` may be set after the call has returned.
            settings = _EngineRunOptions() if call.options is None else run_options(call.options)
            call.on_stop(partial(setattr, settings, "terminate", True))
            if self._is_plain:
                return self._compute(inputs, outputs, settings, call)
            extended = self._extended
            feeds = {name: extended.feed(name, value) for name, value in inputs.items()}
            # The engine sets this mode on its own threads only.
            with denormals_as_zero() if self._flushes_denormals else contextlib.nullcontext():
                results = self._compute(feeds, [*map(extended.fetch, outputs)], settings, call)
            return [*map(extended.result, outputs, results)]
        except Exception as error:
            raise self._run_error(error, call) from error

    def _consider_binding(
        self, inputs: dict[str, Value], outputs: Sequence[str], results: list[Value], call: Call
    ) -> None:
        self._unbound_calls += 1
        if self._unbound_calls % BINDING_PERIOD:
            return
        kept = self._bound  # read first: `widen` replaces the session, and then this
        if (bound := bind(self._narrow, inputs, outputs, results)) is not None:
            if len(kept) >= BOUND_CALLS_KEPT:
                kept.clear()
            kept[call] = bound

    def _compute(
        self, inputs: dict[str, Value], outputs: Sequence[str], settings: Any, call: Call
    ) -> list[Value]:
        if call.threads > 1 and self._wide is not None:
            results: list[Value] = self._wide.run(outputs, inputs, settings)
        elif self._is_timed:
            start = thread_time()
            results = self._narrow.run(outputs, inputs, settings)
            call.seconds = thread_time() - start
        else:
            results = self._narrow.run(outputs, inputs, settings)
        return results

    def _run_error(self, error: Exception, call: Call) -> AsyncInferError:
        if call.stopped:
            return RunError(f"{self._name}: the run was stopped")
        if isinstance(error, native.EPFail | native.DeviceReset):
            return BackendUnavailableError(f"{self._name}: the device failed: {error}")
        return RunError(f"{self._name}: {error}")

    def widen(self) -> bool:
        spare, self._spare = self._spare, None
        # A full disk, or a graph that the engine cannot save, leaves the model as it is.
        with contextlib.suppress(AsyncInferError, OSError):
            if isinstance(spare, bytes):
                self._wide = self._opener.open(spare, self._most_threads, Call())._sess
            elif spare is not None:
                narrow, wide = _loading.open_pair(self._opener, spare, self._most_threads)
                self._narrow, self._wide, self._bound = narrow._sess, wide._sess, {}
        return self._wide is not None

    def trim(self) -> None:
        # The engine shrinks its arena only after a run, but one that stops at once will do.
        settings = ort.RunOptions()
        settings.terminate = True
        settings.log_severity_level = 4
        settings.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        for session in filter(None, (self._narrow, self._wide)):
            with contextlib.suppress(native.Fail, native.InvalidArgument):
                session.run([self._any_output], {}, settings)
        release_free_memory()

    def close(self) -> None:
        if isinstance(self._spare, Snapshot):
            self._spare.close()
        self._bound = {}
        self._narrow = self._wide = self._spare = self.load_for_batches = None
