"""Follows `arange(rows)`, which exporters use to write `x[row, column]`.

A row's number differs between a batch and a run alone, so it is not data. But an index made from
it, into a tensor with the same rows, reads each row's own part. Exporters spell that as GatherND
with the number as first coordinate, or as Gather at `number * width + column` in the flattened
tensor. The second is sound only if the column is known to be below the width.
"""

from collections.abc import Callable

import attrs

from ._node import Node, Result
from ._sizes import ROWS, has_rows
from ._values import RowNumbers, Tensor, position, tensor
from ._verdict import Refusal

_AS_DATA = "uses each row's place in the batch as data"


def involves_row_numbers(node: Node) -> bool:
    if node.op_type == "Range":
        bounds = [x.content.item() for x in node.tensors() if x.content is not None and x.integer]
        return bounds == [0, ROWS, 1]
    return RowNumbers in map(type, node.inputs)


def follow(node: Node, evaluate: Callable[[Node], Result]) -> Result:
    """Runs such a node. `evaluate` runs an ordinary one."""
    if node.op_type == "Range":
        return RowNumbers(tensor([ROWS]))
    (at, numbers), *others = (
        (at, value) for at, value in enumerate(node.inputs) if isinstance(value, RowNumbers)
    )
    if others:
        raise Refusal(_AS_DATA)
    if at == 1 and node.op_type in ("Gather", "GatherND"):
        return _own_rows(node, numbers)

    plain = attrs.evolve(node, inputs=[*node.inputs[:at], numbers.form, *node.inputs[at + 1 :]])
    if node.op_type == "Shape":
        return evaluate(plain)
    numbers = _after(plain, at, numbers)
    form = evaluate(plain)
    if not isinstance(form, Tensor) or form.axis is None or form.shape[form.axis] != ROWS:
        raise Refusal(_AS_DATA)
    return attrs.evolve(numbers, form=form)


def _after(node: Node, at: int, numbers: RowNumbers) -> RowNumbers:
    """What the elements are after a node whose input `at` they are."""
    op_type, form = node.op_type, numbers.form
    if op_type == "Max":  # Exporters take its shape, to broadcast indices.
        return RowNumbers(form, stride=None)
    if numbers.stride is None or numbers.coordinates:
        raise Refusal(_AS_DATA)
    if op_type in ("Unsqueeze", "Reshape", "Expand", "Identity") and at == 0:
        return numbers
    if op_type == "Add" and node[1 - at].below == numbers.stride:
        if not numbers.offset:
            return attrs.evolve(numbers, offset=True)
    elif numbers.stride == 1 and not numbers.offset:
        if op_type == "Mul" and node[1 - at].content is not None and node[1 - at].single:
            width = node[1 - at].elements().item()
            if not has_rows(width):
                return attrs.evolve(numbers, stride=width)
        stacked = op_type == "Concat" and node.get("axis") in (-1, form.rank - 1)
        if stacked and at == 0 and form.shape[-1] == 1:
            return attrs.evolve(numbers, coordinates=True)
    raise Refusal(_AS_DATA)


def _own_rows(node: Node, numbers: RowNumbers) -> Tensor:
    data, shape = node[0], numbers.form.shape
    if data.axis is None or numbers.stride is None or data.outer != 1:
        raise Refusal(_AS_DATA)
    if data.shape[data.axis] != ROWS * numbers.stride:
        raise Refusal("may read one row's part of a flattened tensor for another row")
    if node.op_type == "Gather":
        if numbers.coordinates or position(node.get("axis", 0), data.rank) != data.axis:
            raise Refusal(_AS_DATA)
        return tensor((*data.shape[: data.axis], *shape, *data.shape[data.axis + 1 :]))
    depth = shape[-1]
    if not (numbers.coordinates and isinstance(depth, int)) or data.axis or node.get("batch_dims"):
        raise Refusal(_AS_DATA)
    return tensor((*shape[:-1], *data.shape[depth:]))
