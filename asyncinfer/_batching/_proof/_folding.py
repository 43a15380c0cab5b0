"""Follows the elements of small tensors, which is how exporters compute shapes.

This is the only code that handles the row count as a number. What it declines goes to the
operator's rule, where the row count is refused as data.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from asyncinfer._model._proto import pb
from asyncinfer._tensors import Array

from ._node import RULES, Node
from ._rules._indexing import slice_indices
from ._sizes import Polynomial, Size, at_least, divide, opaque, product, some_length
from ._values import Tensor, Value, constant, known, objects, small_shape

# Types are not tracked, so a result is trusted only if int32 would hold it too.
_INT32 = range(-(2**31), 2**31)
_EXACT_IN_FLOAT = range(-(2**24), 2**24)


def fold(node: Node) -> list[Value] | None:
    """The node's outputs with their elements, or None if they cannot be followed."""
    folder = _FOLDERS.get(node.op_type)
    if folder is None:
        return None
    sizes = []
    for value in filter(None, node.inputs):
        if not isinstance(value, Tensor):
            return None
        if value.content is not None:
            sizes.append(value.content.size)
        elif small_shape(value.dims) is None:
            return None
    if not sizes:
        return None
    node.scope.effort.spend(sum(sizes) // 4)
    return folder(node)


def _quotient(a: Size, b: Size) -> Size:
    if isinstance(a, int) and isinstance(b, int) and b:
        return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
    exact = divide(a, b)
    return _unknown(a, b) if exact is None else exact


def _remainder(a: Size, b: Size) -> Size:
    # Mod has two conventions, which agree on these.
    if isinstance(a, int) and isinstance(b, int) and a >= 0 and b > 0:
        return a % b
    return _unknown(a, b) if divide(a, b) is None else 0


def _unknown(*operands: Size) -> Size:
    """For functions that are not negative if their operands are not."""
    result = opaque(*operands)
    return some_length() if all(at_least(size, 0) for size in operands) else result


def _less(a: Size, b: Size) -> Size:
    if at_least(b - a, 1):
        return 1
    return 0 if at_least(a - b, 0) else opaque(a, b)


def _equal(a: Size, b: Size) -> Size:
    if a == b:
        return 1
    return 0 if at_least(a - b, 1) or at_least(b - a, 1) else opaque(a, b)


def _larger(a: Size, b: Size) -> Size:
    if at_least(a - b, 0):
        return a
    return b if at_least(b - a, 0) else _unknown(a, b)


def _smaller(a: Size, b: Size) -> Size:
    if at_least(a - b, 0):
        return b
    return a if at_least(b - a, 0) else _unknown(a, b)


def _where(condition: Size, a: Size, b: Size) -> Size:
    if isinstance(condition, int) or a == b:
        return a if condition else b
    return opaque(condition, a, b)


_ARITHMETIC: dict[str, Callable[..., Size]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _quotient,
    "Mod": _remainder,
    "Neg": operator.neg,
    "Abs": lambda a: _larger(a, -a),
    "Max": lambda *sizes: functools.reduce(_larger, sizes),
    "Min": lambda *sizes: functools.reduce(_smaller, sizes),
    "Equal": _equal,
    "Less": _less,
    "Greater": lambda a, b: _less(b, a),
    "LessOrEqual": lambda a, b: 1 - _less(b, a),
    "GreaterOrEqual": lambda a, b: 1 - _less(a, b),
    "Not": lambda a: 1 - a,
    "And": operator.mul,
    "Or": lambda a, b: a + b - a * b,
    "Where": _where,
}


def _bounded(size: Size) -> Size:
    return opaque() if isinstance(size, int) and size not in _INT32 else size


def _arithmetic(node: Node) -> list[Value] | None:
    operands = node.tensors()
    # Where's condition says nothing of the type of its other inputs.
    typed = operands[1:] if node.op_type == "Where" else operands
    followed = [item.integer for item in typed if item.content is not None]
    if not followed or not all(followed):
        return None
    grid = np.broadcast(*(item.elements() for item in operands))
    if small_shape(grid.shape) is None:
        return None
    function = _ARITHMETIC[node.op_type]
    return [known(objects([_bounded(function(*items)) for items in grid], grid.shape))]


def _cast(node: Node) -> list[Value] | None:
    content, to = node[0].elements(), node.get("to")

    def convert(item: Any) -> Any:
        if to == pb.TensorProto.BOOL:
            return 1 - _equal(item, 0)
        if isinstance(item, Polynomial):
            return item
        if to == pb.TensorProto.FLOAT:
            return float(item) if isinstance(item, float) or item in _EXACT_IN_FLOAT else opaque()
        if isinstance(item, float):
            return _bounded(int(item)) if math.isfinite(item) else opaque()
        return item if to == pb.TensorProto.INT64 else _bounded(item)

    types = pb.TensorProto
    if to not in (types.INT64, types.INT32, types.FLOAT) and not (
        to == types.BOOL and node[0].integer
    ):
        return None
    converted = objects([convert(item) for item in content.flat], content.shape)
    return [known(converted, integer=to != types.FLOAT)]


def _reduce_product(node: Node) -> list[Value] | None:
    x = node[0]
    if not x.integer or x.rank != 1 or node.get("noop_with_empty_axes"):
        return None
    total = _bounded(product(x.elements().flat))
    return [known(objects([total], [1] if node.get("keepdims", 1) else []))]


def _constant_of_shape(node: Node) -> list[Value] | None:
    shape = small_shape(node.required_sizes(0))
    if shape is None or "value" not in node.attributes:
        return None
    fill = constant(node.get("value"))
    if fill.content is None:
        return None
    return [known(np.full(shape, fill.content.item(), object), integer=fill.integer)]


def _range(node: Node) -> list[Value] | None:
    start, limit, delta = (item.elements().item() for item in node.tensors())
    if not all(isinstance(item, int) for item in (start, limit, delta)):
        return None
    items = range(start, limit, delta)
    shape = small_shape([len(items)])
    return None if shape is None else [known(objects(items, shape))]


def _moving(
    move: Callable[[Node, Array], list[Array]], *, shaped: bool = False
) -> Callable[[Node], list[Value] | None]:
    """A folder for an operator that only moves the elements of its first input.

    Its other inputs must be constants. With `shaped`, the operator's rule gives the shape and
    `move` gets an array of that shape to fill.
    """

    def folder(node: Node) -> list[Value] | None:
        x, *settings = node.tensors()
        if x.content is None or not all(map(_is_constant, settings)):
            return None
        target = x.content
        if shaped:
            result = RULES["", node.op_type].apply(node)
            shape = small_shape(result.dims) if isinstance(result, Tensor) else None
            if shape is None:
                return None
            target = np.empty(shape, object)
        return [known(array, integer=x.integer) for array in move(node, target)]

    return folder


def _is_constant(x: Tensor) -> bool:
    return x.content is not None and all(isinstance(item, int) for item in x.content.flat)


def _reshape(node: Node, target: Array) -> list[Array]:
    return [node[0].elements().reshape(target.shape)]


def _expand(node: Node, target: Array) -> list[Array]:
    return [np.broadcast_to(node[0].elements(), target.shape)]


def _tile(node: Node, target: Array) -> list[Array]:
    return [np.tile(node[0].elements(), node.axes(1)) if target.size else target]


def _gather(node: Node, target: Array) -> list[Array]:
    indices = node[1].elements().astype(np.int64).ravel()
    return [node[0].elements().take(indices, node.get("axis", 0)).reshape(target.shape)]


def _transpose(node: Node, content: Array) -> list[Array]:
    return [content.transpose(node.axes(1, "perm") or None)]


def _split(node: Node, content: Array) -> list[Array]:
    axis, lengths = node.get("axis", 0), node.axes(1, "split")
    count = len(node.outputs)
    lengths = lengths or [-(-content.shape[axis] // count)] * count
    return np.split(content, np.cumsum(lengths[:-1], dtype=np.int64), axis)


def _slice(node: Node, content: Array) -> list[Array]:
    starts, ends = node.axes(1, "starts"), node.axes(2, "ends")
    axes = node.axes(3) or range(len(starts))
    steps = node.axes(4, "steps") or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        picked = slice_indices(content.shape[axis], start, end, step)
        content = content.take(np.array(picked, np.int64), axis)
    return [content]


def _concat(node: Node) -> list[Value] | None:
    parts = node.tensors()
    content = np.concatenate([part.elements() for part in parts], node.get("axis", 1))
    if small_shape(content.shape) is None:
        return None
    return [known(content, integer=any(part.integer for part in parts))]


_FOLDERS: dict[str, Callable[[Node], list[Value] | None]] = {
    **dict.fromkeys(_ARITHMETIC, _arithmetic),
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze"), _moving(_reshape, shaped=True)),
    "Cast": _cast,
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "Expand": _moving(_expand, shaped=True),
    "Gather": _moving(_gather, shaped=True),
    "Range": _range,
    "ReduceProd": _reduce_product,
    "Slice": _moving(_slice),
    "Split": _moving(_split),
    "Tile": _moving(_tile, shaped=True),
    "Transpose": _moving(_transpose),
}
