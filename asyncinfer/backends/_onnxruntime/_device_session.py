"""A model on a device, whose inputs and outputs may stay in that device's memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnxruntime as ort
from onnxruntime.capi import _pybind_state as native

from ..._errors import RunError
from ..._model._source import ModelSource
from ..._tensors import FIRST_EXTENDED_TYPE, STRING, FeatureKind, Value
from .._contract import Call
from ._memory import EngineTensor
from ._providers import CPU
from ._session import OnnxRuntimeSession
from ._settings import Opener


class DeviceSession(OnnxRuntimeSession):
    def __init__(
        self, source: ModelSource, opener: Opener, call: Call, backend: str, memory: Any
    ) -> None:
        super().__init__(source, opener, call)
        self._backend = backend
        self._table_sizes = _table_sizes(source)
        inputs = (*source.inputs, *source.overridable_inputs)
        # The engine binds only numeric tensors, and hands back a passed-through input uncopied.
        can_bind = memory is not None and all(
            each.kind is FeatureKind.TENSOR and each.element_type != STRING
            for each in (*inputs, *source.outputs)
        )
        self._may_stay: set[str] = set()
        if can_bind:
            plain = {
                each.name for each in source.outputs if each.element_type < FIRST_EXTENDED_TYPE
            }
            self._may_stay = plain - {each.name for each in inputs}
            is_npu = opener.device.device.type == ort.OrtHardwareDeviceType.NPU
            self._device = ort.OrtDevice.make(
                "npu" if is_npu else "gpu", memory.device_id, memory.device_vendor_id
            )._get_c_device()

    def operators_on_cpu(self) -> list[str]:
        """Needs the configuration entry that makes the engine record it."""
        parts = self._narrow.get_provider_graph_assignment_info()
        return sorted(
            {node.op_type for part in parts if part.ep_name == CPU for node in part.get_nodes()}
        )

    def run(self, inputs: dict[str, Value], outputs: Sequence[str], call: Call) -> list[Value]:
        for name, size in self._table_sizes:
            indices = inputs[name]
            indices = indices.numpy() if isinstance(indices, EngineTensor) else indices
            if indices.size and not -size <= indices.min() <= indices.max() < size:
                raise RunError(f"{self._name}: {name!r} holds an index outside a table of {size}")
        feeds = {
            name: value.value if isinstance(value, EngineTensor) else value
            for name, value in inputs.items()
        }
        return super().run(feeds, outputs, call)

    def _compute(
        self, inputs: dict[str, Value], outputs: Sequence[str], settings: Any, call: Call
    ) -> list[Value]:
        staying = self._may_stay.intersection(call.keep_on_device)
        if not staying:
            return super()._compute(inputs, outputs, settings, call)
        binding = native.SessionIOBinding(self._narrow)
        # The binding reads host arrays in place, so this keeps any copies alive.
        values = {
            name: ort.OrtValue.ortvalue_from_numpy(np.asarray(value, order="C"))
            if isinstance(value, np.ndarray)
            else value
            for name, value in inputs.items()
        }
        for name, value in values.items():
            binding.bind_ortvalue_input(name, value._get_c_value())
        host = ort.OrtDevice.make("cpu", 0)._get_c_device()
        for name in outputs:
            binding.bind_output(name, self._device if name in staying else host)
        binding.synchronize_inputs()
        self._narrow.run_with_iobinding(binding, settings)
        binding.synchronize_outputs()
        return [
            # The value needs the session's allocator for as long as it lives.
            EngineTensor(self._backend, ort.OrtValue(value, session=self._narrow))
            if name in staying
            else np.array(value.numpy())
            for name, value in zip(outputs, binding.get_outputs(), strict=True)
        ]


def _table_sizes(source: ModelSource) -> list[tuple[str, int]]:
    """Inputs that index a stored table, with its size. A device gathers zeros past the end."""
    graph = source.skeleton.graph
    inputs = {feature.name for feature in source.inputs}
    tables = {tensor.name: tensor.dims for tensor in graph.initializer}
    for feature in source.overridable_inputs:
        tables.pop(feature.name, None)
    sizes = []
    for node in graph.node:
        if node.op_type == "Gather" and node.input[0] in tables and node.input[1] in inputs:
            axis = next((each.i for each in node.attribute if each.name == "axis"), 0)
            sizes.append((node.input[1], tables[node.input[0]][axis]))
    return sizes
