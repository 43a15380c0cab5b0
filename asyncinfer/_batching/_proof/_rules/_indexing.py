"""Operators that pick, place or pad elements by position."""

from .._node import MICROSOFT, Node, Result, rule
from .._sizes import Size, as_length, at_least, capped, divide, has_rows, some_length
from .._values import Tensor, common_outer, position, same_rows, tensor
from .._verdict import Refusal

# Exporters write "to the end" as some huge number. No batch has this many rows.
_TO_THE_END = 10**9


@rule("Gather", rows=(0, 1))
def gather(node: Node) -> Result:
    return _gather(node[0], node[1], node.get("axis", 0))


@rule("GatherBlockQuantized", domain=MICROSOFT, rows=(1,))
def gather_quantized(node: Node) -> Result:
    table = node[0].with_size(-1, some_length())  # Its last axis may be packed.
    return _gather(table, node[1], node.get("gather_axis", 0))


def _gather(data: Tensor, indices: Tensor, axis: int) -> Tensor:
    axis = data.along(axis)
    shape = (*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :])
    return tensor(shape, common_outer([data, indices]))


@rule("GatherElements", rows=(0, 1))
def gather_elements(node: Node) -> Result:
    data, indices = node[0], node[1]
    axis = data.along(node.get("axis", 0))
    # On every other axis, an index is read at its own position in the data.
    if data.axis is not None or indices.axis != axis:
        same_rows((data, data.axis), (indices, data.axis))
    return indices.data()


@rule("Scatter ScatterElements", rows=(0, 1, 2))
def scatter_elements(node: Node) -> Result:
    data = node[0]
    data.along(node.get("axis", 0))
    same_rows(*((item, data.axis) for item in node.tensors()))
    return data.data()


def _index_depth(indices: Tensor) -> int:
    depth = indices.shape[-1]
    if not isinstance(depth, int):
        raise Refusal("indexes a number of axes that is not known")
    return depth


@rule("GatherND", rows=(0, 1))
def gather_nd(node: Node) -> Result:
    data, indices, paired = node[0], node[1], node.get("batch_dims", 0)
    kept = paired + _index_depth(indices)
    for axis in range(paired, kept):
        data.along(axis)
    if any(item.axis is not None and item.axis < paired for item in (data, indices)):
        same_rows((data, data.axis), (indices, data.axis))
    return tensor((*indices.shape[:-1], *data.shape[kept:]), common_outer([data, indices]))


@rule("ScatterND", rows=(0, 2))
def scatter_nd(node: Node) -> Result:
    data, indices, updates = node.tensors()
    depth = _index_depth(indices)
    for axis in range(depth):
        data.along(axis)
    in_updates = None if data.axis is None else data.axis - depth + indices.rank - 1
    same_rows((data, data.axis), (updates, in_updates))
    return data.data()


@rule("TensorScatter", rows=(0, 1, 2))
def tensor_scatter(node: Node) -> Result:
    node[0].along(node.get("axis", -2))
    same_rows(*((item, 0) for item in node.tensors()))
    return node[0].data()


@rule("OneHot")
def one_hot(node: Node) -> Result:
    x, (depth,) = node[0], node.required_sizes(1)
    shape = list(x.shape)
    length = as_length(depth) if node[1].integer else some_length()
    shape.insert(position(node.get("axis", -1), x.rank + 1), length)
    return x.with_shape(shape)


@rule("ReverseSequence", rows=(0, 1))
def reverse_sequence(node: Node) -> Result:
    same_rows((node[0], node.get("batch_axis", 1)), (node[1], 0))
    return node[0].data()


@rule("Trilu")
@rule("Trilu", domain=MICROSOFT)
def triangle(node: Node) -> Result:
    node[0].along(-2)
    node[0].along(-1)
    return node[0].data()


@rule("Pad")
def pad(node: Node) -> Result:
    x, pads = node[0], node.required_sizes(1, "pads")
    axes = node.axes(3) or range(x.rank)
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        if before != 0 or after != 0:
            x = x.with_size(axis, as_length(x.shape[x.along(axis)] + before + after))
    return x.data()


@rule("Split")
def split(node: Node) -> Result:
    x, count = node[0], len(node.outputs)
    axis = x.along(node.get("axis", 0))
    lengths = node.sizes(1, "split")
    if not lengths:
        each = divide(x.shape[axis], count)
        lengths = [some_length() if each is None else each for _ in range(count)]
    return [x.with_size(axis, as_length(length)) for length in lengths]


@rule("Slice", counts=(2,))
def slice_of(node: Node) -> Result:
    x, starts, ends = node[0], node.required_sizes(1, "starts"), node.required_sizes(2, "ends")
    axes = node.axes(3) or range(len(starts))
    steps = node.sizes(4) or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = x.shape[axis]
        if start == 0 and step == 1 and (end == size or at_least(end, _TO_THE_END)):
            continue
        x.along(axis)
        if has_rows(end):
            raise Refusal("slices up to the number of rows, so each row gets a different part")
        x = x.with_size(axis, _slice_length(size, start, end, step))
    return x.data()


def _slice_length(size: Size, start: Size, end: Size, step: Size) -> Size:
    if isinstance(size, int) and isinstance(start, int):
        if isinstance(end, int) and isinstance(step, int):
            return len(slice_indices(size, start, end, step))
        if size >= 1 and start == 0 and step == 1 and at_least(end, 0):
            return capped(end)
    if step == 1 and all(at_least(gap, 0) for gap in (start, end - start, size - end)):
        return end - start
    return some_length()


def slice_indices(size: int, start: int, end: int, step: int) -> range:
    """The positions that Slice picks."""
    if step < 0 and (start < -size or end >= _TO_THE_END):
        raise Refusal("slices backwards between bounds that engines read differently")
    return range(size)[start:end:step]
