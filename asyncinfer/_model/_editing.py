"""Finds chains of nodes in a model's graphs, and puts other nodes in their place."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from .._tensors import Array
from . import _walk
from ._features import OVERRIDABLE_SINCE
from ._names import Names, defined, needed
from ._proto import pb
from ._stored import element_type_of

Setting = int | float | Sequence[int]


def edit_graphs(model: pb.ModelProto, edit: Callable[[Editor], None]) -> bool:
    """Apply `edit` to the main graph and each subgraph. Returns whether anything changed."""
    graphs = [scope for _, scope in _walk.within(model.graph)]
    names = Names(name for graph in graphs for name in defined(graph))

    def visit(graph: pb.GraphProto, outer: Mapping[str, pb.TensorProto]) -> bool:
        constants = _constants(graph, outer, model.ir_version)
        inner = [visit(each, constants) for node in graph.node for each in _walk.subgraphs(node)]
        editor = Editor(graph, constants, names, _walk.opsets(model).get("", 0))
        edit(editor)
        return editor.commit() or any(inner)

    return visit(model.graph, {})


def _constants(
    graph: pb.GraphProto, outer: Mapping[str, pb.TensorProto], ir_version: int
) -> Mapping[str, pb.TensorProto]:
    own = set(defined(graph))
    constants = {name: tensor for name, tensor in outer.items() if name not in own}
    constants.update((tensor.name, tensor) for tensor in graph.initializer)
    if ir_version >= OVERRIDABLE_SINCE:
        for value in graph.input:
            constants.pop(value.name, None)
    for node in graph.node:
        if is_a(node, "Constant") and node.attribute and node.attribute[0].HasField("t"):
            constants[node.output[0]] = node.attribute[0].t
    return constants


def is_a(node: pb.NodeProto, *operators: str) -> bool:
    """Whether it is one of these standard operators, with one output."""
    return (
        node.op_type in operators
        and not _walk.standard_domain(node.domain)
        and len(node.output) == 1
    )


class Editor:
    """One graph. What it shows stays as it was until `commit`, and a node is replaced only once."""

    def __init__(
        self,
        graph: pb.GraphProto,
        constants: Mapping[str, pb.TensorProto],
        names: Names,
        opset: int,
    ) -> None:
        self.nodes = list(graph.node)
        self.opset = opset
        self._graph = graph
        self._constants = constants
        self._names = names
        self._added: list[pb.NodeProto] = []
        self._replacements: dict[int, list[pb.NodeProto]] = {}  # by the `id` of an old node

    @cached_property
    def _users(self) -> Mapping[str, list[pb.NodeProto | None]]:
        users: defaultdict[str, list[pb.NodeProto | None]] = defaultdict(list)
        for value in self._graph.output:
            users[value.name].append(None)
        for node in self.nodes:
            for name in needed(node):
                users[name].append(node)
        return users

    def sole_user(self, node: pb.NodeProto, *operators: str) -> pb.NodeProto | None:
        """The node that alone reads this one's output, if it is one of `operators`."""
        users = self._users[node.output[0]]
        user = users[0] if len(users) == 1 else None
        is_free = user is not None and is_a(user, *operators) and not self.is_replaced(user)
        return user if is_free else None

    def is_replaced(self, node: pb.NodeProto) -> bool:
        return id(node) in self._replacements

    def float_shape(self, name: str) -> tuple[int, ...] | None:
        """The shape of a float32 constant."""
        tensor = self._constants.get(name)
        return tuple(tensor.dims) if tensor and tensor.data_type == tensor.FLOAT else None

    def float_values(self, name: str) -> Array | None:
        """The values of a float32 constant, if the model holds its data."""
        if (shape := self.float_shape(name)) is None:
            return None
        tensor = self._constants[name]
        raw = tensor.raw_data
        values = np.frombuffer(raw, "<f4", len(raw) // 4) if raw else np.array(tensor.float_data)
        return values.reshape(shape) if values.size == math.prod(shape) else None

    def number(self, name: str, most_axes: int) -> float | None:
        """The value of a finite float32 constant with one element."""
        shape = self.float_shape(name)
        if shape is None or len(shape) > most_axes or set(shape) - {1}:
            return None
        values = self.float_values(name)
        return values.item() if values is not None and math.isfinite(values.item()) else None

    def add(self, operator: str, *inputs: str, **settings: Setting) -> str:
        """Add a node to the next replacement, and return its output."""
        output = self._names.claim(f"asyncinfer/{operator}")
        node = pb.NodeProto(op_type=operator, input=inputs, output=[output])
        for name, value in settings.items():
            if isinstance(value, float):
                node.attribute.add(name=name, type=pb.AttributeProto.FLOAT, f=value)
            elif isinstance(value, int):
                node.attribute.add(name=name, type=pb.AttributeProto.INT, i=value)
            else:
                node.attribute.add(name=name, type=pb.AttributeProto.INTS, ints=value)
        self._added.append(node)
        return output

    def add_like(self, node: pb.NodeProto, *inputs: str, **settings: Setting) -> str:
        """`add`, with the name of `node` and those of its attributes that `settings` leaves."""
        output = self.add(node.op_type, *inputs, **settings)
        self._added[-1].name = node.name
        self._added[-1].attribute.extend(a for a in node.attribute if a.name not in settings)
        return output

    def add_on_axes(self, operator: str, value: str, axes: Sequence[int], **settings: int) -> str:
        """Add a Squeeze, Unsqueeze or ReduceSum, whose axes became an input in opset 13."""
        if self.opset < 13:
            return self.add(operator, value, axes=axes, **settings)
        return self.add(operator, value, self.constant(axes, np.int64), **settings)

    def constant(self, value: ArrayLike, dtype: type[np.generic] = np.float32) -> str:
        output = self.add("Constant")
        array = np.asarray(value, np.dtype(dtype).newbyteorder("<"))
        tensor = pb.TensorProto(
            data_type=element_type_of(array.dtype), dims=array.shape, raw_data=array.tobytes()
        )
        self._added[-1].attribute.add(name="value", type=pb.AttributeProto.TENSOR, t=tensor)
        return output

    def replace(self, chain: Iterable[pb.NodeProto]) -> None:
        """The nodes added since the last time take this chain's place, and give its output."""
        *inner, last = chain
        self._added[-1].output[0] = last.output[0]
        self._replacements.update({id(node): [] for node in inner})
        self._replacements[id(last)], self._added = self._added, []

    def commit(self) -> bool:
        if self._replacements:
            nodes = [new for old in self.nodes for new in self._replacements.get(id(old), [old])]
            # Old nodes are copied before they are deleted.
            self._graph.node.extend(nodes)
            del self._graph.node[: len(self.nodes)]
        return bool(self._replacements)
