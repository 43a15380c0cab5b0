"""Operators that read shapes, make tensors from shapes, or rearrange axes."""

from collections.abc import Sequence

import attrs

from asyncinfer._model._proto import pb

from .._node import ANY, MICROSOFT, Node, Result, rule
from .._sizes import (
    ROWS,
    Size,
    as_length,
    at_least,
    divide,
    has_rows,
    product,
    some_length,
)
from .._values import (
    MAX_CONTENT,
    Shape,
    Tensor,
    broadcast,
    constant,
    known,
    objects,
    position,
    same_rows,
    tensor,
)
from .._verdict import Refusal


@rule("Constant")
def constant_node(node: Node) -> Result:
    (name,) = node.attributes
    value = node.get(name)
    if isinstance(value, pb.TensorProto):
        return constant(value)
    if isinstance(value, pb.SparseTensorProto):
        return tensor(value.dims)
    items, shape = (value, [len(value)]) if name.endswith("s") else ([value], [])
    if "string" in name or len(items) > MAX_CONTENT:
        return tensor(shape)
    return known(objects(list(items), shape), integer="int" in name)


@rule("Shape", counts=(0,))
def shape_of(node: Node) -> Result:
    sizes = node[0].shape[node.get("start") : node.get("end")]
    return known(objects(sizes, [len(sizes)]))


@rule("Size", counts=(0,))
def size_of(node: Node) -> Result:
    return known(objects([product(node[0].shape)], []))


@rule("ConstantOfShape", rows=(), counts=(0,))
def constant_of_shape(node: Node) -> Result:
    return tensor(map(as_length, node.required_sizes(0)))


@rule("Expand", counts=(1,))
def expand(node: Node) -> Result:
    return broadcast(node[0], tensor(map(as_length, node.required_sizes(1))))


@rule("Tile", counts=(1,))
def tile(node: Node) -> Result:
    x, repeats = node[0], [as_length(size) for size in node.required_sizes(1)]
    shape = [size * count for size, count in zip(x.shape, repeats, strict=True)]
    return tensor(shape, 1 if x.axis is None else x.outer * repeats[x.axis])


@rule("Range", rows=())
def range_of(node: Node) -> Result:
    start, limit, delta = (item.elements().item() for item in node.tensors())
    exact = node[2].integer and delta == 1
    length = as_length(limit - start) if exact else some_length()
    return Tensor((length,), below=length if exact and start == 0 else None)


@rule("Transpose")
def transpose(node: Node) -> Result:
    x = node[0]
    order = node.axes(1, "perm") or range(x.rank)[::-1]
    if sorted(order) != list(range(x.rank)):
        raise Refusal("has a permutation that does not fit its input")
    return x.with_shape(x.shape[axis] for axis in order)


@rule("Squeeze")
def squeeze(node: Node) -> Result:
    x, axes = node[0], node.axes(1)
    if x.axis is not None and (not axes or x.axis in (position(axis, x.rank) for axis in axes)):
        raise Refusal("drops the batch axis when there is one row")
    # Engines disagree on whether an empty list of axes means all or none.
    listed = "axes" in node.attributes or node.optional(1)
    if not axes and (listed or not all(isinstance(size, int) for size in x.shape)):
        raise Refusal("drops axes that are not known")
    dropped = {x.along(axis) for axis in axes} or {i for i, n in enumerate(x.shape) if n == 1}
    return x.with_shape(size for axis, size in enumerate(x.shape) if axis not in dropped)


@rule("Unsqueeze")
def unsqueeze(node: Node) -> Result:
    x, axes = node[0], node.axes(1)
    shape = list(x.shape)
    for axis in sorted(position(axis, x.rank + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return attrs.evolve(x.with_shape(shape), below=x.below)


@rule("Concat", rows=ANY)
def concat(node: Node) -> Result:
    return concatenate(node.tensors(), node.get("axis", 1))


@rule("QLinearConcat", domain=MICROSOFT, rows=ANY[2::3])
def quantized_concat(node: Node) -> Result:
    return concatenate([node[index] for index in range(2, len(node.inputs), 3)], node.get("axis"))


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    first = parts[0]
    (axis,) = {part.along(axis) for part in parts}
    same_rows(*((part, first.axis) for part in parts))
    shape = [
        # They must be equal, so any will do; a constant says the most.
        next((size for size in sizes if isinstance(size, int)), sizes[0])
        for sizes in zip(*(part.shape for part in parts), strict=True)
    ]
    shape[axis] = as_length(sum(part.shape[axis] for part in parts))
    return first.with_shape(shape)


@rule("Flatten")
def flatten(node: Node) -> Result:
    x, axis = node[0], node.get("axis", 1)
    return regroup(x, (product(x.shape[:axis]), product(x.shape[axis:])))


@rule("Reshape", counts=(1,))
def reshape(node: Node) -> Result:
    x, target = node[0], node.required_sizes(1, "shape")
    copies_zeros = not node.get("allowzero")
    if x.dims is None and not any(map(has_rows, target)):
        return tensor(size if at_least(size, 1) else some_length() for size in target)
    total = product(x.shape)
    shape = [_entry(x, total, axis, size, copies_zeros) for axis, size in enumerate(target)]
    if -1 in shape:
        axis = shape.index(-1)
        given = product(shape[:axis] + shape[axis + 1 :])
        rest = divide(total, given)
        if rest is None and has_rows(total) and not has_rows(given):
            raise Refusal("reshapes to sizes that can move data from one row to another")
        shape[axis] = some_length() if rest is None else as_length(rest)
    return regroup(x, tuple(shape))


def _entry(x: Tensor, total: Size, axis: int, size: Size, copies_zeros: bool) -> Size:
    """What one entry of Reshape's target stands for, given that 0 and -1 are not sizes."""
    copied = x.shape[axis] if copies_zeros and axis < x.rank else 0
    if isinstance(size, int):
        return copied if size == 0 else size
    if at_least(size, 1):
        return size
    if at_least(size, 0):
        # A length that turns out to be 0 is replaced by `copied`. That changes nothing if `copied`
        # is then 0 too, and moves no data if the input is then empty.
        if divide(copied, size) is not None:
            return size
        if (has_rows(size) or not has_rows(copied)) and divide(total, size) is not None:
            return size
    if has_rows(size) or has_rows(copied):
        raise Refusal("reshapes the batch axis to a size that is not known")
    return some_length()


def regroup(x: Tensor, shape: Shape) -> Tensor:
    """The same elements in the same order, in another shape.

    In memory the elements run as `(before, ROWS, after)`. The rows stay whole if the new shape
    can be read in that way too, with `ROWS` inside one axis. An engine checks that the totals are
    equal, so it is enough that either `before` or `after` is accounted for.
    """
    result = tensor(shape)
    if x.axis is None and result.axis is None:
        return result
    if x.axis is None or result.axis is None:
        raise Refusal("reshapes to sizes that fit only one number of rows")
    folded = divide(shape[result.axis], ROWS) or 0
    before = product(x.shape[: x.axis]) * x.outer
    outer = divide(before, product(shape[: result.axis]))
    if outer is not None and divide(folded, outer) is not None:
        return tensor(shape, outer)
    after = divide(product(x.shape[x.axis :]), ROWS * x.outer)
    inner = None if after is None else divide(after, product(shape[result.axis + 1 :]))
    outer = None if inner is None else divide(folded, inner)
    if outer is None:
        raise Refusal("reshapes to sizes that can move data from one row to another")
    return tensor(shape, outer)
