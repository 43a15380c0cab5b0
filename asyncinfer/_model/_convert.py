"""Brings a model up to newer opsets without changing what it computes, or refuses.

ONNX's version converter rewrites a whole model and drops functions, sparse initializers and
metadata on the way, so it is given one node at a time, and only nodes whose operator changed.
It also passes a few operators whose meaning changed; those are rewritten here.
"""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Mapping

import numpy as np
import onnx.helper
import onnx.shape_inference
import onnx.version_converter
from onnx import numpy_helper
from onnx.helper import make_node

from .._errors import UnsupportedError
from .._tensors import element_dtype
from . import _walk
from ._check import ONNX_ERRORS, check_nodes, gist, node_model
from ._names import Names, defined
from ._proto import pb
from ._schema import find_schema, newest_opset
from ._stored import Stored

# ONNX took this one over from ONNX Runtime as it was.
_ADOPTED = "LayerNormalization"
# Operators whose new form can look like the old one, and mean something else.
_CHANGED_IN_PLACE = ("GridSample", "GroupNormalization", "Resize", "RoiAlign", "Split", "Upsample")


class _RefusedError(Exception):
    pass


def convert(stored: Stored, targets: Mapping[str, int]) -> None:
    """Rewrite the skeleton's nodes for `targets`, which are no older than its own opsets."""
    model = stored.skeleton
    names = Names(name for _, scope in _walk.scopes(model) for name in defined(scope))
    local = {(function.domain, function.name) for function in model.functions}
    own = {"": 1} | _walk.opsets(model)
    if any(targets.get(domain, version) != version for domain, version in own.items()):
        converter = _Converter(stored.name, own, targets, names, local)
        converter.convert(model.graph, _with_types(model), {})
    for function in model.functions:
        converter = _Converter(stored.name, own | _walk.opsets(function), targets, names, local)
        converter.convert(function, function, {})
        for default in function.attribute_proto:
            for graph in _walk.graphs_of(default):
                converter.convert(graph, graph, {})
        for entry in function.opset_import:
            entry.domain = _walk.standard_domain(entry.domain)
            entry.version = targets.get(entry.domain, entry.version)


def _with_types(model: pb.ModelProto) -> pb.GraphProto:
    """The same graph, with the types of as many values as can be inferred."""
    try:
        return onnx.shape_inference.infer_shapes(model).graph
    except ONNX_ERRORS:
        return model.graph


class _Converter:
    def __init__(
        self,
        model: str,
        sources: Mapping[str, int],
        targets: Mapping[str, int],
        names: Names,
        local_functions: set[tuple[str, str]],
    ) -> None:
        self._model = model
        self._sources = sources
        self._targets = targets
        self._names = names
        self._local_functions = local_functions

    def convert(
        self, scope: _walk.Scope, typed: _walk.Scope, outer: Mapping[str, pb.TypeProto]
    ) -> None:
        """Convert `scope` in place. `typed` is its twin with more types declared."""
        types = ChainMap(_declared_types(typed), outer)  # type: ignore[arg-type]
        converted: list[pb.NodeProto] = []
        for node, twin in zip(scope.node, typed.node, strict=True):
            for graphs in zip(_walk.subgraphs(node), _walk.subgraphs(twin), strict=True):
                self.convert(*graphs, types)
            domain = node.domain
            old = self._sources.get(domain, self._targets.get(domain, 1))
            new = self._targets.get(domain, old)
            if old == new or (domain, node.op_type) in self._local_functions:
                converted.append(node)
                continue
            try:
                converted += self._convert_node(node, old, new, types)
            except (_RefusedError, onnx.version_converter.ConvertError, *ONNX_ERRORS) as error:
                raise UnsupportedError(
                    f"{self._model}: cannot convert {node.op_type} {_walk.label(node)!r} from "
                    f"opset {old} to {new} of {domain or 'ai.onnx'!r}: {gist(error)}"
                ) from error
        scope.node.extend(converted)
        del scope.node[: len(scope.node) - len(converted)]

    def _convert_node(
        self, node: pb.NodeProto, old: int, new: int, types: Mapping[str, pb.TypeProto]
    ) -> list[pb.NodeProto]:
        before = find_schema(node.op_type, old, node.domain)
        after = find_schema(node.op_type, new, node.domain)
        if before is None and not node.domain and (after is None or after.name == _ADOPTED):
            return [node]  # ONNX Runtime's optimiser writes its own operators in this domain.
        if before is None or after is None or new > (newest_opset(node.domain) or 0):
            raise _RefusedError("ONNX does not define it in both")
        if before.since_version == after.since_version:
            return [node]
        if node.op_type == "Scan" and old < 9:
            raise _RefusedError("its batch axis was dropped in opset 9")
        if node.op_type == "Constant" or any(_walk.subgraphs(node)):
            return [node]  # These have only gained types.
        if node.op_type in ("Softmax", "LogSoftmax", "Hardmax") and old < 13 <= new:
            return self._softmax(node, new, types)
        if any(attribute.ref_attr_name for attribute in node.attribute):
            if not _only_grew(before, after) or node.op_type in _CHANGED_IN_PLACE:
                raise _RefusedError("it changed form, and its attributes are a function's")
            return [node]
        if node.op_type in ("Upsample", "Resize") and old < 11 <= new:
            nodes = self._resize(node, new)
        elif node.domain:
            nodes = [node]  # Operators of ai.onnx.ml only gain attributes, or fail the check.
        else:
            nodes = self._by_onnx(node, old, new, types)
            if nodes[0] is node:
                return nodes
        trial = node_model(node, {node.domain: new}, types)
        del trial.graph.node[:]
        trial.graph.node.extend(nodes)
        check_nodes(trial)
        return nodes

    def _by_onnx(
        self, node: pb.NodeProto, old: int, new: int, types: Mapping[str, pb.TypeProto]
    ) -> list[pb.NodeProto]:
        # Under plain names, a value that the converter adds cannot be mistaken for one of ours.
        real = [name for name in dict.fromkeys([*node.input, *node.output]) if name]
        plain = {name: f"operand{index}" for index, name in enumerate(real)} | {"": ""}
        inputs, outputs = ([plain[name] for name in side] for side in (node.input, node.output))
        lone = make_node(node.op_type, inputs, outputs)
        lone.attribute.extend(node.attribute)
        model = node_model(lone, {"": old}, {plain[n]: types[n] for n in real if n in types})
        # The converter makes no use of sizes' names, and they would tell like nodes apart.
        for value in model.graph.input:
            for axis in _walk.innermost(value.type).shape.dim:
                axis.ClearField("dim_param")
        graph = pb.GraphProto.FromString(_converted(model.SerializeToString(), new))
        back = {stand_in: name for name, stand_in in plain.items()}
        nodes = [make_node("Constant", [], [t.name], value=t) for t in graph.initializer]
        nodes += graph.node
        for made in nodes:
            for name in made.output:
                if name not in back:
                    back[name] = self._names.claim(f"{_walk.label(node)}_{made.op_type}")
            made.input[:] = [back[name] for name in made.input]
            made.output[:] = [back[name] for name in made.output]
        if len(nodes) == 1 and (nodes[0].op_type, nodes[0].input) == (node.op_type, node.input):
            del node.attribute[:]
            node.attribute.extend(nodes[0].attribute)
            return [node]
        nodes[-1].name = node.name
        if node.op_type in ("Clip", "Pad") and node.input[0] in types:
            _retype_floats(nodes, types[node.input[0]].tensor_type.elem_type)
        return nodes

    def _softmax(
        self, node: pb.NodeProto, new: int, types: Mapping[str, pb.TypeProto]
    ) -> list[pb.NodeProto]:
        """Before opset 13 these worked on `axis` and all the axes after it, taken together."""
        axis = next(iter(node.attribute), onnx.helper.make_attribute("axis", 1))
        (x,), (y,) = node.input, node.output
        rank = len(types[x].tensor_type.shape.dim) if x in types else 0
        if not axis.ref_attr_name and axis.i in (-1, rank - 1):
            return [make_node(node.op_type, [x], [y], node.name, axis=-1)]
        shape, rows, result = (self._names.claim(f"{y}_{step}") for step in ("shape", "2d", "out"))
        flatten = make_node("Flatten", [x], [rows])
        flatten.attribute.append(axis)
        return [
            make_node("Shape", [x], [shape]),
            flatten,
            make_node(node.op_type, [rows], [result], node.name, axis=-1),
            make_node("Reshape", [result, shape], [y], allowzero=1 if new >= 14 else None),
        ]

    def _resize(self, node: pb.NodeProto, new: int) -> list[pb.NodeProto]:
        """Before opset 11 these sampled from the corner, which is no longer the default."""
        given = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        mode = given.get("mode", b"nearest")
        if mode == b"nearest" and node.op_type == "Resize":
            raise _RefusedError("no later version rounds to the nearest pixel as it does")
        nodes = []

        def constant(values: list[float]) -> str:
            name = self._names.claim(f"{node.output[0]}_constant")
            tensor = onnx.helper.make_tensor(name, pb.TensorProto.FLOAT, [len(values)], values)
            nodes.append(make_node("Constant", [], [name], value=tensor))
            return name

        if "scales" not in given and len(node.input) < 2:
            raise _RefusedError("it has no scales")
        scales = constant(given["scales"]) if "scales" in given else node.input[1]
        resize = make_node(
            "Resize",
            [node.input[0], constant([]) if new < 13 else "", scales],
            node.output,
            node.name,
            mode=mode,
            coordinate_transformation_mode="asymmetric",
            nearest_mode="floor",
        )
        return [*nodes, resize]


@functools.lru_cache(maxsize=1024)
def _converted(model: bytes, opset: int) -> bytes:
    """A call costs milliseconds, and a model repeats the same few nodes hundreds of times."""
    graph = onnx.version_converter.convert_version(pb.ModelProto.FromString(model), opset).graph
    return bytes(graph.SerializeToString())


def _retype_floats(nodes: list[pb.NodeProto], element_type: int) -> None:
    """Float attributes that became inputs must have the data's type, but are left as float32."""
    for node in nodes:
        if node.op_type == "Constant" and (t := node.attribute[0].t).data_type == t.FLOAT:
            with np.errstate(over="ignore"):
                values = numpy_helper.to_array(t).astype(element_dtype(element_type or t.FLOAT))
            t.CopyFrom(numpy_helper.from_array(values))


def _only_grew(before: onnx.defs.OpSchema, after: onnx.defs.OpSchema) -> bool:
    """Whether every node of the old form is one of the new, with the same defaults."""
    return before.min_input == after.min_input and all(
        name in after.attributes
        and after.attributes[name].type == old.type
        and after.attributes[name].default_value == old.default_value
        for name, old in before.attributes.items()
    )


def _declared_types(scope: _walk.Scope) -> dict[str, pb.TypeProto]:
    types = {}
    values = [*scope.value_info]
    if isinstance(scope, pb.GraphProto):
        values += *scope.output, *scope.input
        for tensor in scope.initializer:
            types[tensor.name] = onnx.helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
    return types | {value.name: value.type for value in values if value.type.WhichOneof("value")}
