"""Carries bfloat16 and the smaller types, which the engine's numpy bridge does not know.

They go in as raw engine values. They come out through a `Cast` to float32 added to the model,
which holds each of them exactly. Reading raw values instead would rule out strings, sequences and
maps in the same call.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnxruntime as ort

from ..._errors import UnsupportedError
from ..._model._proto import pb
from ..._model._source import ModelSource
from ..._tensors import ELEMENT_NAMES, FIRST_EXTENDED_TYPE, Array, Feature, FeatureKind, Value

PACKED_BITS = {"int4": 4, "uint4": 4, "float4_e2m1fn": 4, "int2": 2, "uint2": 2}


def _extended(model: str, features: Sequence[Feature]) -> dict[str, Feature]:
    found = {each.name: each for each in features if each.element_type >= FIRST_EXTENDED_TYPE}
    for feature in found.values():
        if feature.kind is not FeatureKind.TENSOR:
            raise UnsupportedError(
                f"{model}: ONNX Runtime cannot pass {feature.name!r}, a {feature.type_text}, "
                "to or from Python"
            )
    return found


class ExtendedTypes:
    """Converts those of a model's inputs and outputs that need it. False if none does."""

    def __init__(self, source: ModelSource) -> None:
        self._inputs = _extended(source.name, (*source.inputs, *source.overridable_inputs))
        self._outputs = _extended(source.name, source.outputs)

    def __bool__(self) -> bool:
        return bool(self._inputs or self._outputs)

    def model_suffix(self) -> bytes:
        """Bytes that add the casts when appended to the model: protobuf merges repeated fields."""
        addition = pb.ModelProto()
        for name in self._outputs:
            cast = addition.graph.node.add(op_type="Cast", input=[name], output=[self.fetch(name)])
            cast.attribute.add(name="to", type=pb.AttributeProto.INT, i=pb.TensorProto.FLOAT)
            output = addition.graph.output.add(name=self.fetch(name))
            output.type.tensor_type.elem_type = pb.TensorProto.FLOAT
        return bytes(addition.SerializeToString())

    def fetch(self, output: str) -> str:
        """The name to ask the engine for."""
        return f"{output}/asyncinfer.float32" if output in self._outputs else output

    def feed(self, name: str, value: Value) -> Value:
        """An input as the engine takes it."""
        feature = self._inputs.get(name)
        if feature is None or not isinstance(value, np.ndarray):
            return value
        return _raw_value(value, feature.element_type)

    def result(self, name: str, value: Value) -> Value:
        """A fetched value as the model declares it."""
        feature = self._outputs.get(name)
        return value if feature is None else value.astype(feature.dtype)


def _raw_value(array: Array, element_type: int) -> Any:
    array = np.asarray(array, order="C")
    if bits := PACKED_BITS.get(ELEMENT_NAMES[element_type]):
        # The engine takes the shape from the array, and packed elements from the start of it.
        each = np.unpackbits(array.reshape(-1, 1).view(np.uint8), 1, bits, bitorder="little")
        packed = np.packbits(each, bitorder="little")
        array = np.zeros(array.shape, np.uint8)
        array.reshape(-1)[: packed.size] = packed
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array, element_type)
