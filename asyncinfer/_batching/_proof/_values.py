"""What the proof knows about a value.

Think of several requests, each run alone, and of their batch. A tensor is one of three things:

- *Shared*: the same in all of those runs.
- *Rows*: one axis has the length `ROWS * k`, and the batch's tensor is the requests' tensors
  joined along it. With `k > 1` other axes have been folded in; `outer` says how much of `k` comes
  before the rows, so the axis reads as `(outer, ROWS, k / outer)`.
- *A row count*: a small vector of sizes, some of which depend on `ROWS`. It is neither shared nor
  joined, so it may be used as a shape but never as data.

A rule that returns a value claims this of it, given that its inputs are as they claim.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from asyncinfer._model._proto import pb
from asyncinfer._tensors import Array

from . import _sizes
from ._sizes import Polynomial, Size, has_rows
from ._verdict import Refusal

Shape: TypeAlias = tuple[Size, ...]

MAX_RANK = 32
# The elements of a tensor are followed only up to this many: enough for the pads of any rank.
MAX_CONTENT = 64
_MAX_LENGTH = 2**63


@attrs.frozen(eq=False)
class Tensor:
    """Made by `tensor` and `known`, which work out the derived fields.

    Attributes:
        dims: Its shape; None for a shared value of unknown rank.
        axis: The axis that holds the rows, if any.
        outer: See the module's account.
        content: For a small tensor without rows, its elements as an array of objects: sizes, and
            floats in a float tensor. Booleans are 0 and 1.
        integer: Whether `content` is of an integer or boolean type.
        counts_rows: Whether `content` depends on the row count.
        below: If given, every element is at least 0 and less than this.
    """

    dims: Shape | None
    axis: int | None = None
    outer: Size = 1
    content: Array | None = None
    integer: bool = False
    counts_rows: bool = False
    below: Size | None = None

    @property
    def shape(self) -> Shape:
        if self.dims is None:
            raise Refusal("uses a value whose rank is not known")
        return self.dims

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def shared(self) -> bool:
        return self.axis is None and not self.counts_rows

    @property
    def single(self) -> bool:
        """Whether it has exactly one element."""
        return all(size == 1 for size in self.shape)

    def with_shape(self, shape: Iterable[Size]) -> Tensor:
        """A result that keeps this tensor's rows, wherever `shape` puts them."""
        return tensor(shape, self.outer)

    def with_size(self, axis: int, size: Size) -> Tensor:
        """The result of working along one axis, which then has this size."""
        axis = self.along(axis)
        return self.with_shape((*self.shape[:axis], size, *self.shape[axis + 1 :]))

    def data(self) -> Tensor:
        """Other elements in the same arrangement."""
        if self.content is None and self.below is None:
            return self
        return Tensor(self.dims, self.axis, self.outer)

    def along(self, axis: int) -> int:
        """Checks that work along an axis stays within each row. Returns the axis, from 0."""
        axis = position(axis, self.rank)
        if axis == self.axis:
            raise Refusal("works along the batch axis, so one row affects another")
        return axis

    def expect_rows(self, axis: int) -> None:
        """For operators with a batch axis of their own: any rows must be on it."""
        if self.axis not in (None, axis):
            raise Refusal(f"keeps only axis {axis} apart, and the rows are on axis {self.axis}")

    def elements(self) -> Array:
        """`content`, with new unknowns if a small shared tensor has none."""
        if self.content is not None:
            return self.content
        shape = small_shape(self.shape)
        if shape is None:
            raise Refusal("takes sizes from a tensor whose length is not known")
        return objects([_sizes.some_integer() for _ in range(math.prod(shape))], shape)


@attrs.frozen(eq=False)
class TensorList:
    """An ONNX sequence of a known length."""

    items: tuple[Tensor, ...]

    @property
    def shared(self) -> bool:
        return all(item.shared for item in self.items)


@attrs.frozen(eq=False)
class MapList:
    """ZipMap's output: a map for each row."""

    shared = False


@attrs.frozen(eq=False)
class RowNumbers:
    """Integers made from each row's place in the batch; see `_row_numbers`.

    Attributes:
        form: Their shape, with one axis of exactly `ROWS`.
        stride: Each is its row's number times this. None if only the shape is known.
        offset: Whether something in `range(stride)` has been added.
        coordinates: Whether only the first along the last axis is a row number, and the rest data.
    """

    form: Tensor
    stride: Size | None = 1
    offset: bool = False
    coordinates: bool = False

    shared = False


Value: TypeAlias = Tensor | TensorList | MapList | RowNumbers

# Any shared value at all, tensor or not.
UNKNOWN = Tensor(None)


def tensor(shape: Iterable[Size], outer: Size = 1) -> Tensor:
    """A tensor of unknown elements. It has rows if its shape depends on the row count."""
    dims = tuple(shape)
    if len(dims) > MAX_RANK:
        raise Refusal(f"makes a tensor of more than {MAX_RANK} axes")
    axis = None
    for index, size in enumerate(dims):
        if not isinstance(size, Polynomial):
            if not isinstance(size, int) or not 0 <= size < _MAX_LENGTH:
                raise Refusal("makes a tensor of an impossible size")
        elif size.has_rows:
            if axis is not None:
                raise Refusal("pairs every row with every other row")
            if any(monomial.count(0) != 1 for monomial in size.terms):
                raise Refusal("makes an axis whose length is not in proportion to the rows")
            axis = index
    return Tensor(dims, axis, 1 if axis is None else outer)


def known(content: Array, *, integer: bool = True) -> Tensor:
    return Tensor(content.shape, None, 1, content, integer, any(map(has_rows, content.flat)))


def objects(items: Sequence[Any] | Array, shape: Sequence[int]) -> Array:
    return np.array(items, dtype=object).reshape(shape)


def small_shape(shape: Sequence[Size] | None) -> tuple[int, ...] | None:
    """The shape as ints, if a tensor of that shape is small enough to have `content`."""
    if shape is None or len(shape) > MAX_RANK:
        return None
    fixed = tuple(size for size in shape if isinstance(size, int) and 0 <= size <= MAX_CONTENT)
    # A zero must not hide the other sizes: numpy still loops over them.
    if len(fixed) < len(shape) or math.prod(filter(None, fixed)) > MAX_CONTENT:
        return None
    return fixed


def position(axis: int, rank: int) -> int:
    """An axis counted from 0."""
    if not -rank <= axis < rank:
        raise Refusal(f"names axis {axis} of a tensor with {rank} axes")
    return axis % rank


def common_outer(tensors: Iterable[Tensor]) -> Size:
    outers = [item.outer for item in tensors if item.axis is not None]
    if any(outer != outers[0] for outer in outers):
        raise Refusal("combines tensors whose rows are interleaved differently")
    return outers[0] if outers else 1


def broadcast_shapes(*shapes: Shape) -> Shape:
    result = max(shapes, key=len)
    for shape in shapes:
        if shape and shape is not result:
            lead = len(result) - len(shape)
            result = (*result[:lead], *map(_sizes.broadcast, result[lead:], shape))
    return result


def broadcast(*tensors: Tensor) -> Tensor:
    """The result of combining tensors element by element."""
    return tensor(broadcast_shapes(*(item.shape for item in tensors)), common_outer(tensors))


def same_rows(*placed: tuple[Tensor | None, int | None]) -> None:
    """For operators that pair up their inputs' batch axes, and do not broadcast them.

    Takes each input (None if absent) with its batch axis. Either all are shared, or all have the
    same rows there.
    """
    present = [(item, axis) for item, axis in placed if item is not None]
    if all(item.axis is None for item, _ in present):
        return
    lengths = set()
    for item, axis in present:
        if item.axis is None or axis is None:
            raise Refusal("pairs the rows with a tensor that has no batch axis")
        item.expect_rows(axis)
        lengths.add((item.shape[axis], item.outer))
    if len(lengths) > 1:
        raise Refusal("pairs tensors whose rows are folded differently")


_FOLLOWED_TYPES: dict[int, tuple[str, str]] = {
    pb.TensorProto.INT64: ("<i8", "int64_data"),
    pb.TensorProto.INT32: ("<i4", "int32_data"),
    pb.TensorProto.BOOL: ("u1", "int32_data"),
    pb.TensorProto.FLOAT: ("<f4", "float_data"),
}


def constant(proto: pb.TensorProto) -> Tensor:
    """A stored tensor. The data of a large one is never touched, and need not be there."""
    plain = tensor(proto.dims)
    shape = small_shape(plain.shape)
    if shape is None or proto.data_type not in _FOLLOWED_TYPES:
        return plain
    dtype, field = _FOLLOWED_TYPES[proto.data_type]
    stored = np.frombuffer(proto.raw_data, dtype) if proto.raw_data else getattr(proto, field)
    if len(stored) != math.prod(shape) or proto.data_location == pb.TensorProto.EXTERNAL:
        return plain
    if proto.data_type == pb.TensorProto.BOOL:
        stored = [int(item != 0) for item in stored]
    integer = proto.data_type != pb.TensorProto.FLOAT
    return Tensor(shape, content=objects(stored, shape), integer=integer)
