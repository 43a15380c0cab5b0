"""Runs a graph on abstract values.

Each node is a call to a local function, arithmetic on sizes (`_folding`), an index made from
row numbers (`_row_numbers`), or a job for its operator's rule. The first node that cannot be shown
to keep the rows apart ends the run.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import attrs

from asyncinfer._model import _walk
from asyncinfer._model._proto import pb
from asyncinfer._model._walk import label, standard_domain

from . import _rules  # noqa: F401 (fills RULES)
from ._effort import Effort, FunctionKey, callee, check_depth
from ._folding import fold
from ._node import MICROSOFT, ML, RULES, Node, Result, Rule
from ._row_numbers import follow, involves_row_numbers
from ._values import UNKNOWN, Tensor, Value, constant, tensor
from ._verdict import MALFORMED, Refusal, Unproved

# A later version of an operator may mean something else.
NEWEST_OPSETS = {"": 29, ML: 5, MICROSOFT: 1}
_OLDEST_OPSET = 7
# Converters of classical models declare the lowest opset that has the operators they use.
_UNCHANGED_BEFORE_OLDEST = {"Identity", "Cast", "Constant", "Concat", "Reshape", "ArgMax", "Not"}
# Softmax and others changed their meaning here, but not their form.
_SOFTMAX_OPSET = 13


def initializers(graph: pb.GraphProto) -> dict[str, Value]:
    values: dict[str, Value] = {proto.name: constant(proto) for proto in graph.initializer}
    values.update((proto.values.name, tensor(proto.dims)) for proto in graph.sparse_initializer)
    return values


@attrs.define
class Frame:
    """The values of one graph, subgraph or function call.

    Attributes:
        parent: For a subgraph, the frame whose values it can see.
        bound: Within a function, the attributes that it was called with.
    """

    values: dict[str, Value | None]
    opsets: Mapping[str, int]
    functions: Mapping[FunctionKey, pb.FunctionProto]
    effort: Effort
    parent: Frame | None = None
    bound: Mapping[str, pb.AttributeProto] = attrs.Factory(dict)
    depth: int = 0

    def step(self, proto: pb.NodeProto) -> None:
        """Runs one node. Raises `Unproved`, naming it."""
        try:
            self._step(proto)
        except Refusal as refusal:
            raise Unproved(f"{_describe(proto)} {refusal}") from None
        except MALFORMED as error:
            raise Unproved(f"{_describe(proto)} is malformed") from error

    def read(self, name: str) -> Value:
        value = self._lookup(name)
        if value is None:
            raise Refusal(f"needs {name!r}, which is left out")
        return value

    def run_subgraph(self, graph: pb.GraphProto, arguments: Sequence[Value]) -> list[Value]:
        self.effort.spend(1 + len(graph.initializer) + len(graph.sparse_initializer))
        values: dict[str, Value | None] = {**initializers(graph)}
        values.update(zip((entry.name for entry in graph.input), arguments, strict=True))
        frame = attrs.evolve(self, values=values, parent=self, depth=self.depth + 1)
        return frame._run(graph.node, [entry.name for entry in graph.output])

    def _run(self, nodes: Sequence[pb.NodeProto], outputs: Sequence[str]) -> list[Value]:
        check_depth(self.depth)
        self.effort.spend(len(outputs))
        for proto in nodes:
            self.step(proto)
        return [self.read(name) for name in outputs]

    def _lookup(self, name: str) -> Value | None:
        if name in self.values:
            return self.values[name]
        if self.parent is None:
            raise Refusal(f"reads {name!r} before any node makes it")
        return self.parent._lookup(name)

    def _step(self, proto: pb.NodeProto) -> None:
        names, outputs, attributes = proto.input[:], proto.output[:], proto.attribute[:]
        self.effort.spend(1 + (len(names) + len(outputs) + len(attributes)) // 4)
        domain = standard_domain(proto.domain)
        inputs = [self._lookup(name) if name else None for name in names]
        opset = self.opsets.get(domain, 1)
        node = Node(proto.op_type, opset, inputs, outputs, self._resolve(attributes), self)
        if self.functions and callee(proto) in self.functions:
            result: Result = self._call(self.functions[callee(proto)], node)
        else:
            result = _evaluate(domain, node)
        results = _listed(result)
        for index, name in enumerate(outputs):
            if not name:
                continue
            if name in self.values:
                raise Refusal(f"makes {name!r} a second time")
            if index >= len(results):
                raise Refusal(f"has an output, {name!r}, that may depend on other rows")
            self.values[name] = results[index]

    def _resolve(self, attributes: Sequence[pb.AttributeProto]) -> dict[str, pb.AttributeProto]:
        resolved = {}
        for attribute in attributes:
            if not attribute.ref_attr_name:
                resolved[attribute.name] = attribute
            elif (given := self.bound.get(attribute.ref_attr_name)) is not None:
                if given.HasField("g"):
                    raise Refusal("takes a graph from a function's attribute")
                resolved[attribute.name] = given
        return resolved

    def _call(self, function: pb.FunctionProto, node: Node) -> list[Value]:
        # In both of these cases engines differ on what the function's nodes mean.
        if standard_domain(function.domain) in NEWEST_OPSETS:
            raise Refusal("calls a function in a domain that engines define themselves")
        opsets = {**self.opsets, **_walk.opsets(function)}
        versions = (opsets.get("", 0), self.opsets.get("", opsets.get("", 0)))
        if min(versions) < _SOFTMAX_OPSET <= max(versions):
            raise Refusal("calls a function whose opset disagrees with the model's")

        declared = (function.input, function.attribute_proto, function.opset_import)
        self.effort.spend(sum(map(len, declared)) // 4)
        values: dict[str, Value | None] = dict.fromkeys(function.input)
        values.update(zip(function.input, node.inputs, strict=False))
        bound = {default.name: default for default in function.attribute_proto}
        bound.update(node.attributes)
        frame = Frame(values, opsets, self.functions, self.effort, None, bound, self.depth + 1)
        return frame._run(function.node, function.output)


def _evaluate(domain: str, node: Node) -> Result:
    rule = RULES.get((domain, node.op_type))
    if rule is None:
        raise Refusal("is an operator that the proof does not know")
    too_old = domain == "" and node.opset < _OLDEST_OPSET
    if node.opset > NEWEST_OPSETS[domain] or (
        too_old and node.op_type not in _UNCHANGED_BEFORE_OLDEST
    ):
        raise Refusal(f"is from opset {node.opset}, which the proof does not know")
    if involves_row_numbers(node):
        return follow(node, lambda plain: _evaluate(domain, plain))
    if domain == "" and (folded := fold(node)) is not None:
        return folded
    if all(value is None or value.shared for value in node.inputs):
        return _apply_to_shared(rule, node)
    for index, value in enumerate(node.inputs):
        if value is None or value.shared:
            continue
        if isinstance(value, Tensor) and value.counts_rows:
            if index not in rule.counts:
                raise Refusal("uses the number of rows as data")
        elif index not in rule.rows:
            raise Refusal(f"applies its input {index}, which differs by row, to all rows")
    return rule.apply(node)


def _apply_to_shared(rule: Rule, node: Node) -> Result:
    """No rows are at stake here: the rule is asked only for the shapes, if it knows them."""
    if not rule.deterministic:
        return rule.apply(node)
    try:
        result = rule.apply(node)
    except Refusal:
        result = []
    results = _listed(result)
    return results + [UNKNOWN] * (len(node.outputs) - len(results))


def _listed(result: Result) -> list[Value]:
    return result if isinstance(result, list) else [result]


def _describe(proto: pb.NodeProto) -> str:
    return f"Node {label(proto)!r} ({proto.op_type})"
