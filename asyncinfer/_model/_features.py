"""Turns a graph's declared inputs and outputs into features."""

from __future__ import annotations

import attrs

from .._errors import InvalidModelError
from .._tensors import ELEMENT_NAMES, Dimension, Feature, FeatureKind
from ._proto import pb
from ._walk import initializer_names

# Before this IR version every initializer had to be listed as an input, and was constant anyway.
OVERRIDABLE_SINCE = 4


@attrs.frozen
class Signature:
    inputs: tuple[Feature, ...]
    outputs: tuple[Feature, ...]
    overridable_inputs: tuple[Feature, ...]


def signature(name: str, model: pb.ModelProto) -> Signature:
    stored = initializer_names(model.graph)
    inputs = [describe(name, value) for value in model.graph.input]
    overridable = stored if model.ir_version >= OVERRIDABLE_SINCE else set()
    return Signature(
        tuple(feature for feature in inputs if feature.name not in stored),
        tuple(describe(name, value) for value in model.graph.output),
        tuple(feature for feature in inputs if feature.name in overridable),
    )


def text(value: str | bytes) -> str:
    """Protobuf gives bytes for a string field that is not UTF-8."""
    return value if isinstance(value, str) else value.decode(errors="replace")


def describe(model: str, value: pb.ValueInfoProto) -> Feature:
    feature = _describe_type(model, value.name, value.type)
    return attrs.evolve(feature, description=text(value.doc_string))


def checked_type(model: str, name: str, element_type: int) -> int:
    if not 0 <= element_type < len(ELEMENT_NAMES):
        raise InvalidModelError(f"{model}: {name!r} has the unknown element type {element_type}")
    return element_type


def _describe_type(model: str, name: str, declared: pb.TypeProto) -> Feature:
    def holding(kind: FeatureKind, inner: pb.TypeProto, key_type: int = 0) -> Feature:
        element = _describe_type(model, name, inner)
        return attrs.evolve(
            element, kind=kind, element=element, key_type=key_type, denotation=denotation
        )

    denotation = text(declared.denotation)
    which = declared.WhichOneof("value")
    if which == "sequence_type":
        return holding(FeatureKind.SEQUENCE, declared.sequence_type.elem_type)
    if which == "optional_type":
        return holding(FeatureKind.OPTIONAL, declared.optional_type.elem_type)
    if which == "map_type":
        key_type = checked_type(model, name, declared.map_type.key_type)
        return holding(FeatureKind.MAP, declared.map_type.value_type, key_type)
    sparse = which == "sparse_tensor_type"
    tensor = declared.sparse_tensor_type if sparse else declared.tensor_type
    return Feature(
        name,
        FeatureKind.SPARSE_TENSOR if sparse else FeatureKind.TENSOR,
        checked_type(model, name, tensor.elem_type),
        tuple(map(dimension, tensor.shape.dim)) if tensor.HasField("shape") else None,
        denotation=denotation,
        dimension_denotations=tuple(text(axis.denotation) for axis in tensor.shape.dim),
    )


def dimension(axis: pb.TensorShapeProto.Dimension) -> Dimension:
    # Exporters write a free size as -1, "" or "?" too.
    if axis.HasField("dim_value"):
        return axis.dim_value if axis.dim_value >= 0 else None
    return None if axis.dim_param in ("", "?") else text(axis.dim_param)
