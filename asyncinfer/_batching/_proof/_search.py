"""Finds the batch axes.

Each input may have its rows on any of its dynamic axes, or be shared. The likeliest choice is
tried first. When it fails at a node, only the inputs that reach that node can be to blame, so the
choices that differ in one of those join the queue. Names of dimensions order the choices and are
never evidence.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterator, Mapping, Sequence

import attrs

from asyncinfer._model._proto import pb
from asyncinfer._model._walk import label, opsets, subgraphs

from ._effort import MAX_ATTEMPTS, Effort, check_size, local_functions
from ._interpreter import Frame, initializers
from ._sizes import ROWS, some_length
from ._values import MAX_RANK, UNKNOWN, MapList, RowNumbers, Tensor, TensorList, Value, tensor
from ._verdict import MALFORMED, Layout, Proof, Refusal, TooMuchEffort, Unproved


def prove(model: pb.ModelProto, axes: Mapping[str, int | None] | None = None) -> Proof:
    """Whether requests to a model can share a call, and how. Never raises.

    Args:
        model: The model. The data of its large tensors may be left out.
        axes: Batch axes of some inputs and outputs (None for shared); the rest are found.
    """
    try:
        check_size(model)
        layout = _Search(model, axes or {}).run()
    except (Unproved, TooMuchEffort) as refusal:
        return Proof(None, f"{refusal}.")
    except (Refusal, *MALFORMED):
        return Proof(None, "The model has a malformed input or initializer.")
    return Proof(layout, "Every output row is proved to depend on its own input row alone.")


@attrs.frozen
class _Input:
    """An input, with its sizes (None where dynamic) and its possible axes, likeliest first."""

    name: str
    sizes: tuple[int | None, ...] | None
    options: tuple[int | None, ...]

    def value(self, axis: int | None) -> Tensor:
        if self.sizes is None:
            return UNKNOWN
        return tensor(
            ROWS if index == axis else some_length() if size is None else size
            for index, size in enumerate(self.sizes)
        )


@attrs.frozen
class _Failure:
    """Why a choice failed, how many nodes it passed, and the values at fault."""

    reason: str
    progress: int
    values: Sequence[str]


def _describe_input(entry: pb.ValueInfoProto, declared: Mapping[str, int | None]) -> _Input:
    name, kind = entry.name, entry.type.tensor_type
    if not entry.type.HasField("tensor_type"):
        raise Unproved(f"Input {name!r} is not a tensor")
    dims = kind.shape.dim
    if len(dims) > MAX_RANK:
        raise Unproved(f"Input {name!r} has more than {MAX_RANK} axes")
    sizes = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else None for dim in dims
    )
    dynamic = [axis for axis, size in enumerate(sizes) if size is None]
    dynamic.sort(key=lambda axis: "batch" not in str(dims[axis]).lower())
    options = (declared[name],) if name in declared else (*dynamic, None)
    if options[0] is not None and options[0] not in dynamic:
        raise Unproved(f"Input {name!r} does not declare a dynamic axis {options[0]}")
    return _Input(name, sizes if kind.HasField("shape") else None, options)


class _Search:
    def __init__(self, model: pb.ModelProto, declared: Mapping[str, int | None]) -> None:
        self._graph = graph = model.graph
        self._declared = declared
        self._opsets = opsets(model)
        self._functions = local_functions(model)
        self._effort = Effort()
        self._constants = initializers(graph)
        self._inputs = [
            _describe_input(entry, declared)
            for entry in graph.input
            if entry.name not in self._constants
        ]
        self._outputs = [entry.name for entry in graph.output]
        if strangers := set(declared) - {*self._outputs, *(each.name for each in self._inputs)}:
            raise Unproved(f"The model has no input or output {min(strangers)!r} to batch")

    def run(self) -> Layout:
        free = [index for index, each in enumerate(self._inputs) if each.options[0] is not None]
        if not free:
            raise Unproved("No input has a dynamic axis that could hold the batch")
        best = None
        try:
            for choice, outcome in itertools.islice(self._attempts(), MAX_ATTEMPTS):
                if isinstance(outcome, Layout):
                    return outcome
                # Users want to hear what stops the obvious axis, not a far-fetched one.
                if best is None or (choice[free[0]] == 0 and outcome.progress > best.progress):
                    best = outcome
        except TooMuchEffort:
            if best is None:
                raise
        assert best is not None
        raise Unproved(best.reason)

    def _attempts(self) -> Iterator[tuple[tuple[int, ...], Layout | _Failure]]:
        """Choices with their outcomes. A choice holds an index into each input's options."""
        first = (0,) * len(self._inputs)
        queue: list[tuple[tuple[int, ...], tuple[int, ...]]] = [((), first)]
        seen = {first}
        while queue:
            _, choice = heapq.heappop(queue)
            outcome = self._attempt(choice)
            yield choice, outcome
            if isinstance(outcome, _Failure):
                for other in set(self._alternatives(choice, outcome)) - seen:
                    seen.add(other)
                    heapq.heappush(queue, (self._priority(other, outcome), other))

    def _axes(self, choice: Sequence[int]) -> dict[str, int | None]:
        return {each.name: each.options[i] for each, i in zip(self._inputs, choice, strict=True)}

    def _priority(self, choice: Sequence[int], parent: _Failure) -> tuple[int, ...]:
        """Few shared inputs first, then whatever got furthest, then the likelier axes."""
        shared = sum(axis is None for axis in self._axes(choice).values())
        return shared, -parent.progress, sum(choice)

    def _alternatives(
        self, choice: tuple[int, ...], failure: _Failure
    ) -> Iterator[tuple[int, ...]]:
        suspects = set(failure.values)
        self._effort.spend(failure.progress // 4)
        for node in reversed(self._graph.node[: failure.progress]):
            if not suspects.isdisjoint(node.output):
                suspects.update(self._reads(node))
        for index, each in enumerate(self._inputs):
            if each.name in suspects:
                for option in range(choice[index] + 1, len(each.options)):
                    self._effort.spend(1 + len(choice) // 32)
                    yield (*choice[:index], option, *choice[index + 1 :])

    def _attempt(self, choice: Sequence[int]) -> Layout | _Failure:
        axes = self._axes(choice)
        self._effort.spend(len(axes) + len(self._outputs))
        values: dict[str, Value | None] = {**self._constants}
        values.update((each.name, each.value(axes[each.name])) for each in self._inputs)
        frame = Frame(values, self._opsets, self._functions, self._effort)
        for progress, node in enumerate(self._graph.node):
            try:
                frame.step(node)
            except Unproved as refusal:
                return _Failure(str(refusal), progress, list(self._reads(node)))

        progress = len(self._graph.node)
        outputs = {}
        for name in self._outputs:
            try:
                outputs[name] = self._output_axis(name, values.get(name))
            except Refusal as refusal:
                return _Failure(f"Output {name!r}{self._origin(name)} {refusal}", progress, [name])
        if all(axis is None for axis in outputs.values()):
            return _Failure("No output has a batch axis", progress, self._outputs)
        return Layout(axes, outputs)

    def _output_axis(self, name: str, value: Value | None) -> int | None:
        if value is None:
            raise Refusal("is never made")
        if value.shared:
            axis = None
        elif isinstance(value, MapList):
            axis = 0
        elif isinstance(value, TensorList):
            raise Refusal("is a sequence, which cannot be cut into rows")
        elif isinstance(value, RowNumbers) or value.axis is None:
            raise Refusal("depends on the number of rows")
        elif value.shape[value.axis] != ROWS:
            raise Refusal("has its rows folded together with another axis")
        else:
            axis = value.axis
        if self._declared.get(name, axis) != axis:
            found = "no batch axis" if axis is None else f"its rows on axis {axis}"
            raise Refusal(f"has {found}, but was declared with {self._declared[name]}")
        return axis

    def _origin(self, name: str) -> str:
        makers = (node for node in self._graph.node if name in node.output)
        return next((f" of node {label(node)!r} ({node.op_type})" for node in makers), "")

    def _reads(self, node: pb.NodeProto) -> Iterator[str]:
        """The names that a node uses, those in its subgraphs included."""
        yield from node.input
        for body in subgraphs(node):
            self._effort.spend(len(body.node) // 4)
            yield from (entry.name for entry in body.output)
            for inner in body.node:
                yield from self._reads(inner)
