"""One backend for each device that an execution provider offers."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np
import onnxruntime as ort

from ..._errors import AsyncInferError, BackendUnavailableError, UnsupportedError
from ..._model._source import ModelSource
from ..._model._walk import initializer_names, label, nodes
from ..._tensors import ELEMENT_NAMES, Array, DeviceTensor
from .._contract import Backend, BackendInfo, Call, Support, SupportLevel
from .._discovery import Unavailable, install_hint
from .._options import LoadOptions
from ._backend import OnnxRuntimeBackend, trivial_model
from ._device_session import DeviceSession
from ._memory import EngineTensor, host_view, new_value
from ._providers import CPU, CUDA, WEBGPU, chosen_providers, register_plug_ins
from ._settings import Opener

_ABSENT = {
    "webgpu": install_hint("the WebGPU provider", "webgpu"),
    "cuda": "this build of ONNX Runtime has no CUDA provider; in its place, run: "
    "pip install onnxruntime-gpu",
}
_INDEXING = frozenset({"Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND"})


def device_backends() -> Iterator[Backend]:
    absent = _ABSENT | register_plug_ins()
    devices = collections.defaultdict(list)
    for device in ort.get_ep_devices():
        devices[device.ep_name].append(device)
    for provider in sorted({*ort.get_available_providers(), *devices} - {CPU}):
        kind = provider.removesuffix("ExecutionProvider").lower()
        absent.pop(kind, None)
        if kind == "azure":
            yield Unavailable("onnxruntime:azure", "it calls remote services, and is no device")
            continue
        # CUDA numbers its devices itself. A provider that lists none is chosen by its name.
        listed = sorted(
            devices[provider], key=lambda each: int(each.ep_options.get("device_id", 0))
        )
        for index, device in enumerate(listed or [None]):
            yield DeviceBackend(f"onnxruntime:{kind}", index, provider, device)
    for kind, reason in sorted(absent.items()):
        yield Unavailable(f"onnxruntime:{kind}", reason, device_type="gpu")


class DeviceBackend(OnnxRuntimeBackend):
    def __init__(self, kind: str, index: int, provider: str, device: Any) -> None:
        self._name = f"{kind}:{index}" if index else kind
        self._index = index
        self._provider = provider
        self._device = device
        memory = ort.OrtDeviceMemoryType
        self._memory = device and device.memory_info(memory.DEFAULT)
        self._pinned_memory = device and device.memory_info(memory.HOST_ACCESSIBLE)

    @functools.cached_property
    def info(self) -> BackendInfo:
        memories = {"host": True, "device": self._memory, "pinned": self._pinned_memory}
        info = attrs.evolve(
            OnnxRuntimeBackend().info,
            name=self._name,
            device=self._provider,
            device_type="gpu",
            memory_types=tuple(kind for kind, memory in memories.items() if memory),
            attributes={"provider": self._provider, "auto": "false"},
            backend=self,
        )
        if self._device is None:
            return info
        hardware = self._device.device
        device_type = hardware.type.name.lower()
        is_software = device_type == "cpu"
        attributes = {
            **self._device.ep_metadata,
            **hardware.metadata,
            "provider": self._provider,
            "vendor_id": hex(hardware.vendor_id),
            "device_id": hex(hardware.device_id),
            "auto": "false" if is_software else "true",
        }
        # Hardware is not started just to be listed, but a software adapter may have no driver.
        problem = self._start_problem() if is_software else ""
        return attrs.evolve(
            info,
            available=not problem,
            reason=problem,
            device=hardware.metadata.get("Description", f"{hardware.vendor} {device_type.upper()}"),
            device_type=device_type,
            attributes=attributes,
        )

    def _opener(self, model: str, options: LoadOptions) -> Opener:
        providers = dict(chosen_providers(options, self._provider))
        if list(providers) not in ([self._provider], [self._provider, CPU]):
            raise UnsupportedError(
                f"{self._name} runs on {self._provider}; to choose other providers, load on "
                "the 'onnxruntime' backend"
            )
        own = dict(providers[self._provider])
        if self._provider == WEBGPU and self._index:
            own["adapterIndex"] = str(self._index)
        if self._provider == CUDA and self._device is not None:
            own |= self._device.ep_options
        return Opener(model, options, {self._provider: own}, self._device)

    def _start_problem(self) -> str:
        try:
            self._opener(self._name, LoadOptions()).open(trivial_model(), 1, Call())
        except AsyncInferError as error:
            return f"the device did not start: {error.__cause__ or error}"
        return ""

    def load(self, source: ModelSource, options: LoadOptions, call: Call) -> DeviceSession:
        opener = self._opener(source.name, options)
        try:
            return DeviceSession(source, opener, call, self._name, self._memory)
        except UnsupportedError as error:
            if problem := self._start_problem():
                raise BackendUnavailableError(f"{self._name}: {problem}") from error
            raise

    def supports(self, source: ModelSource) -> Support:
        options = LoadOptions(config={"session.record_ep_graph_assignment_info": "1"})
        try:
            with contextlib.closing(self.load(source, options, Call())) as session:
                on_cpu = session.operators_on_cpu()
        except AsyncInferError as error:
            return Support(SupportLevel.NO, str(error))
        if on_cpu:
            return Support(SupportLevel.FALLBACK, f"the CPU runs {', '.join(on_cpu)}")
        return Support(SupportLevel.NATIVE)

    def differs(self, source: ModelSource) -> str | None:
        every = list(nodes(source.skeleton))
        constants = initializer_names(source.skeleton.graph)
        constants.update(node.output[0] for node in every if node.op_type == "Constant")
        takes_integers = any("int" in ELEMENT_NAMES[each.element_type] for each in source.inputs)
        for node in every:
            if len(node.input) < 2 or node.input[1] in constants:
                continue
            if node.op_type in _INDEXING:
                return f"it does not check the indices of {node.op_type} {label(node)!r}"
            if node.op_type in ("Div", "Mod") and takes_integers:
                return f"it does not check {node.op_type} {label(node)!r} for a zero divisor"
        return None

    def allocate(
        self, shape: tuple[int, ...], dtype: np.dtype[Any], *, pinned: bool
    ) -> DeviceTensor | Array:
        memory = self._pinned_memory if pinned else self._memory
        if memory is None:
            return super().allocate(shape, dtype, pinned=pinned)
        value = new_value(self._name, memory, shape, np.dtype(dtype))
        return host_view(value) if pinned else EngineTensor(self._name, value)
