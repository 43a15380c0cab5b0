"""If, Loop and Scan. All rows must take the same path, the same number of times."""

from collections.abc import Callable, Sequence

from .._node import ANY, Node, Result, rule
from .._sizes import Size, has_rows, is_newer, next_symbol, some_length
from .._values import UNKNOWN, Tensor, TensorList, Value, known, objects, position, tensor
from .._verdict import Refusal

_DISAGREE = "has values whose rows are laid out differently from one branch or step to the next"


# Subgraphs see the values around them, so shared inputs alone promise nothing.
@rule("If", rows=ANY, counts=ANY, deterministic=False)
def branch(node: Node) -> Result:
    condition = node[0]
    if not condition.shared:
        raise Refusal("chooses one branch for all rows, from a condition that depends on them")
    bodies = [node.get("then_branch"), node.get("else_branch")]
    if condition.content is not None and isinstance(taken := condition.content.item(), int):
        return node.scope.run_subgraph(bodies[0 if taken else 1], [])
    first, second = (node.scope.run_subgraph(body, []) for body in bodies)
    return [_either(a, b, set()) for a, b in zip(first, second, strict=True)]


@rule("Loop", rows=ANY[2:], counts=ANY[2:], deterministic=False)
def loop(node: Node) -> Result:
    mark = next_symbol()

    def body(state: Sequence[Value]) -> list[Value]:
        step = known(objects([some_length()], []))
        condition, *results = node.scope.run_subgraph(node.get("body"), [step, tensor(()), *state])
        if not condition.shared:
            raise Refusal("stops for all rows at once, on a condition that depends on them")
        return results

    state, emitted = _settle(body, [value for value in node.inputs[2:] if value])
    steps = some_length()
    return [*state, *(_stack(value, 0, steps, mark) for value in emitted)]


@rule("Scan", rows=ANY, deterministic=False)
def scan(node: Node) -> Result:
    if node.opset < 9:
        raise Refusal("is the Scan of opset 8, which the proof does not know")
    mark, inputs = next_symbol(), node.tensors()
    carried = len(inputs) - node.get("num_scan_inputs")
    axes = node.get("scan_input_axes") or [0] * len(inputs[carried:])
    slices = []
    for x, axis in zip(inputs[carried:], axes, strict=True):
        axis = x.along(axis)
        slices.append(x.with_shape(x.shape[:axis] + x.shape[axis + 1 :]))
    state, emitted = _settle(
        lambda state: node.scope.run_subgraph(node.get("body"), [*state, *slices]), inputs[:carried]
    )
    steps = inputs[carried].shape[axes[0]]
    placed = zip(emitted, node.get("scan_output_axes") or [0] * len(emitted), strict=True)
    return [*state, *(_stack(value, axis, steps, mark) for value, axis in placed)]


def _settle(
    body: Callable[[Sequence[Value]], list[Value]], state: Sequence[Value]
) -> tuple[Sequence[Value], list[Value]]:
    """Widens the state until it covers every step. Returns it, and the body's other results."""
    varying: set[Size] = set()
    while True:
        results = body(state)
        widened = [
            _either(a, b, varying) for a, b in zip(state, results[: len(state)], strict=True)
        ]
        if all(a is b for a, b in zip(state, widened, strict=True)):
            return state, results[len(state) :]
        state = widened


def _either(a: Value, b: Value, varying: set[Size]) -> Value:
    """A value that covers both; `a` itself if that does.

    `varying` holds the unknowns made here, each of which already stands for any length.
    """
    if a is b or (a is UNKNOWN and b.shared):
        return a
    if isinstance(a, TensorList) and isinstance(b, TensorList) and len(a.items) == len(b.items):
        pairs = list(zip(a.items, b.items, strict=True))
        if all(_either(x, y, varying) is x for x, y in pairs):
            return a
    if not (isinstance(a, Tensor) and isinstance(b, Tensor) and _same_rank(a, b)):
        if a.shared and b.shared:
            return UNKNOWN
        raise Refusal(_DISAGREE)
    if a.content is not None and b.content is not None and _same_content(a, b):
        return a
    if a.counts_rows or b.counts_rows or a.outer != b.outer:
        raise Refusal(_DISAGREE)
    shape = tuple(_either_size(x, y, varying) for x, y in zip(a.shape, b.shape, strict=True))
    return a if shape == a.shape and a.data() is a else a.with_shape(shape)


def _same_rank(a: Tensor, b: Tensor) -> bool:
    return a.dims is not None and b.dims is not None and a.rank == b.rank


def _same_content(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and list(a.elements().flat) == list(b.elements().flat)


def _either_size(a: Size, b: Size, varying: set[Size]) -> Size:
    if a == b:
        return a
    if has_rows(a) or has_rows(b):
        raise Refusal(_DISAGREE)
    if a not in varying:
        a = some_length()
        varying.add(a)
    return a


def _stack(value: Value, axis: int, steps: Size, mark: int) -> Tensor:
    """One result of each step, stacked along a new axis."""
    if not isinstance(value, Tensor) or value.counts_rows:
        raise Refusal("collects the number of rows, or something that is not a tensor")
    if value.dims is None:
        return UNKNOWN
    # An unknown made inside the body stood for one step's value, and means nothing out here.
    if value.axis is not None and is_newer(value.shape[value.axis], mark):
        raise Refusal(_DISAGREE)
    shape = [some_length() if is_newer(size, mark) else size for size in value.shape]
    shape.insert(position(axis, value.rank + 1), steps)
    return value.with_shape(shape)
