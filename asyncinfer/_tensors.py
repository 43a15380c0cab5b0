"""The shared vocabulary: what a model's inputs and outputs are, and the values that fill them."""

from __future__ import annotations

import abc
import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

# Inside the library a value is *clean*. A tensor is a plain ndarray of exactly the declared dtype
# in native byte order (strings: dtype object, holding str), or a DeviceTensor. A sequence is a
# list, a map is a dict, and an empty optional is None.
Value: TypeAlias = Any

# A fixed size, the name of a symbolic size, or None for a size that is free and unnamed.
Dimension: TypeAlias = int | str | None

# Indexed by ONNX's TensorProto.DataType.
ELEMENT_NAMES = (
    *("undefined", "float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "string"),
    *("bool", "float16", "float64", "uint32", "uint64", "complex64", "complex128", "bfloat16"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "uint4", "int4"),
    *("float4_e2m1fn", "float8_e8m0fnu", "uint2", "int2", "float6_e2m3fn", "float6_e3m2fn"),
)
STRING = ELEMENT_NAMES.index("string")
FIRST_EXTENDED_TYPE = ELEMENT_NAMES.index("bfloat16")


@functools.cache
def element_dtype(element_type: int) -> np.dtype[Any]:
    """The numpy dtype of an ONNX element type."""
    if element_type == STRING:
        return np.dtype(object)
    if element_type < FIRST_EXTENDED_TYPE:
        return np.dtype(ELEMENT_NAMES[element_type])
    # This import holds the GIL for over half a second, so only models that need it pay.
    import ml_dtypes

    scalar: type[np.generic] = getattr(ml_dtypes, ELEMENT_NAMES[element_type])
    return np.dtype(scalar)


class FeatureKind(enum.StrEnum):
    """What sort of value an input or output holds."""

    TENSOR = "tensor"
    SPARSE_TENSOR = "sparse_tensor"
    SEQUENCE = "sequence"
    MAP = "map"
    OPTIONAL = "optional"


@attrs.frozen(repr=False)
class Feature:
    """One input or output of a model.

    For a sequence, map or optional, `element` describes what it holds, and `dtype` and `shape`
    are those of the innermost tensor.

    Attributes:
        name: Its name in the graph.
        kind: Tensor, sequence, map or optional.
        element_type: The ONNX `TensorProto.DataType` number; 0 if the model does not say.
        shape: An int, a symbolic name or None for each axis. `()` is a scalar, and None is an
            unknown rank.
        description: The model's own words on it.
        denotation: What the value stands for, such as `"IMAGE"`.
        dimension_denotations: What each axis stands for, such as `"DATA_BATCH"`.
        key_type: For a map, the ONNX element type of its keys.
        element: For a sequence, map or optional, what it holds.
    """

    name: str
    kind: FeatureKind = FeatureKind.TENSOR
    element_type: int = 0
    shape: tuple[Dimension, ...] | None = None
    description: str = ""
    denotation: str = ""
    dimension_denotations: tuple[str, ...] = ()
    key_type: int = 0
    element: Feature | None = None

    @property
    def dtype(self) -> np.dtype[Any] | None:
        """The numpy dtype of its elements (object for strings); None if the model does not say."""
        return element_dtype(self.element_type) if self.element_type else None

    @property
    def type_text(self) -> str:
        """The type as people write it: `float32[batch, 3]`, `sequence<map<int64, float32>>`."""
        if self.element is not None:
            key = f"{ELEMENT_NAMES[self.key_type]}, " if self.kind is FeatureKind.MAP else ""
            return f"{self.kind}<{key}{self.element.type_text}>"
        return ELEMENT_NAMES[self.element_type] + shape_text(self.shape)

    def __repr__(self) -> str:
        return f"<Feature {self.name!r}: {self.type_text}>"


def shape_text(shape: tuple[Dimension, ...] | None) -> str:
    if shape is None:
        return "[...]"
    return "[" + ", ".join("?" if size is None else str(size) for size in shape) + "]"


class DeviceTensor(abc.ABC):
    """A tensor in a device's memory. Graphs on that device read and fill it with no copy.

    Attributes:
        backend: The name of the backend whose device holds it.
        shape: As for an ndarray.
        dtype: As for an ndarray.
    """

    backend: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @abc.abstractmethod
    def numpy(self) -> Array:
        """Copy it to a new host array. Blocks until the copy is done."""

    @abc.abstractmethod
    def write(self, array: Array) -> None:
        """Fill it from a host array of the same shape and dtype. Blocks until the copy is done."""


def namer(names: Sequence[str]) -> Callable[..., dict[str, Value]]:
    """Makes a dict of these names from as many arguments, five times as fast as `dict(zip())`."""
    match names:
        case [first]:
            return lambda a: {first: a}
        case [first, second]:
            return lambda a, b: {first: a, second: b}
        case [first, second, third]:
            return lambda a, b, c: {first: a, second: b, third: c}
    return lambda *values: dict(zip(names, values, strict=True))
