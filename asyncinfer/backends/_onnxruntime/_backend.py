"""ONNX Runtime on the CPU, or on the execution providers that a load's options name."""

from __future__ import annotations

import bisect
import functools
import platform
from collections.abc import Callable
from typing import Any

import attrs
import onnxruntime as ort
from onnxruntime.capi import _pybind_state as native

from ..._model._proto import pb
from ..._model._source import ModelSource
from .._contract import Backend, BackendInfo, Call, Session
from .._options import LoadOptions, RunOptions
from ._providers import CPU, chosen_providers
from ._rewriting import load_rewritten
from ._session import OnnxRuntimeSession
from ._settings import Opener

_CAPABILITIES = frozenset(
    "cancel_run cancel_load float16 bfloat16 strings sequences maps optionals custom_ops".split()  # noqa: SIM905
)


class OnnxRuntimeBackend(Backend):
    load_options = frozenset(attrs.fields_dict(LoadOptions))
    run_options = frozenset(attrs.fields_dict(RunOptions))

    @functools.cached_property
    def info(self) -> BackendInfo:
        ir_version, opsets = _newest_versions()
        return BackendInfo(
            name="onnxruntime",
            vendor="Microsoft",
            version=ort.__version__,
            device=f"{platform.machine()} CPU",
            ir_version=ir_version,
            opsets=opsets,
            capabilities=_CAPABILITIES,
            attributes={"provider": CPU},
            backend=self,
        )

    def load(self, source: ModelSource, options: LoadOptions, call: Call) -> Session:
        opener = Opener(source.name, options, chosen_providers(options, CPU))
        return load_rewritten(source, opener, call) or OnnxRuntimeSession(source, opener, call)


def trivial_model(ir_version: int = 8, domain: str = "", opset: int = 13) -> bytes:
    model = pb.ModelProto(ir_version=ir_version)
    for features in (model.graph.input, model.graph.output):
        features.add(name="x").type.tensor_type.elem_type = pb.TensorProto.FLOAT
    model.opset_import.add(domain=domain, version=opset)
    return bytes(model.SerializeToString())


@functools.cache
def _newest_versions() -> tuple[int, dict[str, int]]:
    """The newest IR version and opsets. The engine does not state them, so they are tried."""
    settings = ort.SessionOptions()
    settings.intra_op_num_threads = 1
    settings.log_severity_level = 4

    def refuses(*versions: Any) -> bool:
        try:
            native.InferenceSession(settings, trivial_model(*versions), False, False)
        except Exception:
            return True
        return False

    def newest(is_refused: Callable[[int], bool]) -> int:
        return bisect.bisect_left(range(64), True, lo=1, key=is_refused) - 1

    domains = ("", "ai.onnx.ml")
    return newest(refuses), {each: newest(functools.partial(refuses, 8, each)) for each in domains}
