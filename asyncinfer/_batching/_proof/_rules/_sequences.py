"""Sequences of a known length, which exporters make from Python lists of tensors."""

from .._node import ANY, Node, Result, rule
from .._sizes import as_length
from .._values import MAX_CONTENT, Tensor, TensorList, known, objects, position
from .._verdict import Refusal
from ._shapes import concatenate

_UNKNOWN_LENGTH = f"uses a sequence whose length is not known, or is over {MAX_CONTENT}"


def _items(node: Node) -> list[Tensor]:
    sequence = node.inputs[0]
    if not isinstance(sequence, TensorList):
        raise Refusal(_UNKNOWN_LENGTH)
    return list(sequence.items)


def _sequence(items: list[Tensor]) -> TensorList:
    if len(items) > MAX_CONTENT:
        raise Refusal(_UNKNOWN_LENGTH)
    return TensorList(tuple(items))


@rule("SequenceEmpty SequenceConstruct", rows=ANY)
def construct(node: Node) -> Result:
    return _sequence(node.tensors())


@rule("SequenceInsert", rows=(0, 1))
def insert(node: Node) -> Result:
    items = _items(node)
    (index,) = node.axes(2) or [len(items)]
    items.insert(index, node[1])
    return _sequence(items)


@rule("SequenceErase")
def erase(node: Node) -> Result:
    items = _items(node)
    (index,) = node.axes(1) or [-1]
    del items[index]
    return _sequence(items)


@rule("SequenceAt")
def at(node: Node) -> Result:
    (index,) = node.axes(1)
    return _items(node)[index]


@rule("SequenceLength")
def length(node: Node) -> Result:
    return known(objects([len(_items(node))], []))


@rule("ConcatFromSequence")
def concat_from_sequence(node: Node) -> Result:
    items, axis = _items(node), node.get("axis")
    if node.get("new_axis"):
        axis = position(axis, items[0].rank + 1)
        items = [x.with_shape((*x.shape[:axis], 1, *x.shape[axis:])) for x in items]
    return concatenate(items, axis)


@rule("SplitToSequence")
def split_to_sequence(node: Node) -> Result:
    x, split = node[0], node.optional(1)
    axis = x.along(node.get("axis", 0))
    if split is not None and split.rank == 1:
        return _sequence([x.with_size(axis, as_length(size)) for size in node.required_sizes(1)])
    total, (step,) = x.shape[axis], node.axes(1) or [1]
    if not isinstance(total, int) or total > step * MAX_CONTENT:
        raise Refusal(_UNKNOWN_LENGTH)
    if not node.get("keepdims", 1):
        if split is not None:
            raise Refusal("has both `split` and `keepdims=0`, which engines read differently")
        return _sequence([x.with_shape(x.shape[:axis] + x.shape[axis + 1 :])] * total)
    return _sequence([x.with_size(axis, min(step, total - at)) for at in range(0, total, step)])
