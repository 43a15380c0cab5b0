"""Turns Python values into ONNX types, tensors and attributes, for the builder."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx.helper
from numpy.typing import ArrayLike, DTypeLike

from .._errors import InvalidInputError, InvalidModelError
from .._tensors import ELEMENT_NAMES, Dimension, Feature, FeatureKind
from .._values import clean
from ._proto import pb
from ._stored import element_type_of, make_tensor
from ._wire import Payloads

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_MESSAGES = {"sparse_tensor": pb.SparseTensorProto, "type_proto": pb.TypeProto}


def element_type(dtype: DTypeLike) -> int:
    if isinstance(dtype, str) and dtype in ELEMENT_NAMES[1:]:
        return ELEMENT_NAMES.index(dtype)
    try:
        found = None if dtype is None else element_type_of(np.dtype(dtype))
    except TypeError:
        found = None
    if found is None:
        raise InvalidModelError(f"{dtype!r} is not an ONNX element type")
    return found


def shape_proto(shape: Sequence[Dimension]) -> pb.TensorShapeProto:
    if isinstance(shape, str) or not np.iterable(shape):
        raise InvalidModelError(f"a shape is a list of sizes, not {shape!r}")
    proto = pb.TensorShapeProto()
    for size in shape:
        if size is None or size in (-1, "", "?"):
            proto.dim.add()
        elif isinstance(size, str):
            proto.dim.add(dim_param=size)
        elif isinstance(size, numbers.Integral) and 0 <= size < 2**63:
            proto.dim.add(dim_value=int(size))
        else:
            raise InvalidModelError(f"a size is a whole number, a name or None, not {size!r}")
    return proto


def type_proto(feature: Feature) -> pb.TypeProto:
    if feature.element is None:
        sparse = feature.kind is FeatureKind.SPARSE_TENSOR
        proto = pb.TypeProto()
        tensor = proto.sparse_tensor_type if sparse else proto.tensor_type
        tensor.elem_type = feature.element_type
        if feature.shape is not None:
            tensor.shape.CopyFrom(shape_proto(feature.shape))
        for axis, denotation in zip(tensor.shape.dim, feature.dimension_denotations, strict=False):
            if denotation:
                axis.denotation = denotation
    elif feature.kind is FeatureKind.MAP:
        proto = onnx.helper.make_map_type_proto(feature.key_type, type_proto(feature.element))
    elif feature.kind is FeatureKind.SEQUENCE:
        proto = onnx.helper.make_sequence_type_proto(type_proto(feature.element))
    else:
        proto = onnx.helper.make_optional_type_proto(type_proto(feature.element))
    if feature.denotation:
        proto.denotation = feature.denotation
    return proto


def tensor(
    model: str, name: str, value: ArrayLike, dtype: DTypeLike | None, payloads: Payloads
) -> pb.TensorProto:
    """A tensor that owns its data. Python's floats become float32, as models mostly want."""
    try:
        if dtype is None:
            dtype = clean(model, Feature(name), value).dtype
            if dtype == np.float64 and not hasattr(value, "dtype"):
                dtype = np.float32
        array = clean(model, Feature(name, element_type=element_type(dtype)), value)
    except InvalidInputError as error:
        raise InvalidModelError(str(error)) from error
    return make_tensor(name, array.copy(), payloads)


def attribute(
    name: str, kind: str | None, value: Any, convert: dict[str, Callable[[Any], Any]]
) -> pb.AttributeProto:
    """`value` as an attribute of the schema's type, or of its own if there is no schema.

    `convert` gives the way to make a `"tensor"` and a `"graph"`, and raises `TypeError` as this
    does if the value is not one.
    """
    kind = kind or _kind_of(value)
    single = kind.removesuffix("s")

    def one(item: Any) -> Any:
        if single in convert:
            return convert[single](item)
        if isinstance(item, np.ndarray | np.generic) and item.ndim == 0:
            item = item.item()
        if single == "int" and isinstance(item, type | np.dtype):
            return element_type(item)
        whole = isinstance(item, int) or (isinstance(item, float) and item.is_integer())
        if single == "int" and whole and -(2**63) <= item < 2**63:
            return int(item)
        if single == "float" and isinstance(item, int | float):
            if _FLOAT32_MAX < abs(item) < np.inf:
                raise TypeError
            return float(item)
        if single == "type_proto" and isinstance(item, Feature):
            return type_proto(item)
        if isinstance(item, str | bytes if single == "string" else _MESSAGES.get(single, ())):
            return item
        raise TypeError

    if kind != single and (isinstance(value, str | bytes) or not np.iterable(value)):
        raise TypeError
    converted = one(value) if kind == single else [*map(one, value)]
    number = pb.AttributeProto.AttributeType.Value(kind.upper())
    return onnx.helper.make_attribute(name, converted, attr_type=number)


def _kind_of(value: Any) -> str:
    if isinstance(value, list | tuple):
        kinds = {*map(_kind_of, value)}
        if kinds == {"int", "float"}:
            return "floats"
        if len(kinds) != 1 or (kind := kinds.pop()).endswith("s"):
            raise TypeError
        return kind + "s"
    kinds_by_type: dict[Any, str] = {
        numbers.Integral | np.bool_ | type | np.dtype: "int",
        numbers.Real: "float",
        str | bytes: "string",
        np.ndarray | pb.TensorProto: "tensor",
        pb.SparseTensorProto: "sparse_tensor",
        pb.TypeProto | Feature: "type_proto",
    }
    return next((kind for cls, kind in kinds_by_type.items() if isinstance(value, cls)), "graph")
