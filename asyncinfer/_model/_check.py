"""Puts skeletons, and single nodes, before ONNX's own checker and type inference."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import onnx.checker
import onnx.helper
import onnx.shape_inference

from . import _walk
from ._features import OVERRIDABLE_SINCE
from ._names import needed
from ._proto import pb

# The native code reports some faults with these general types.
ONNX_ERRORS = (
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
    RuntimeError,
    ValueError,
)


def gist(error: Exception) -> str:
    """ONNX's message on one line, without its source location and dump of the node."""
    return " ".join(str(error).partition("==> Context")[0].rpartition("` failed:")[2].split())


def set_opsets(model: pb.ModelProto, opsets: Mapping[str, int]) -> None:
    """Import exactly these, and raise the IR version no further than they need."""
    del model.opset_import[:]
    model.opset_import.extend(onnx.helper.make_opsetid(*entry) for entry in opsets.items())
    oldest = onnx.helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    model.ir_version = max(model.ir_version, oldest, OVERRIDABLE_SINCE)


def node_model(
    node: pb.NodeProto,
    opsets: Mapping[str, int],
    types: Mapping[str, pb.TypeProto],
    constants: Iterable[pb.TensorProto] = (),
) -> pb.ModelProto:
    """A model of this node alone."""
    graph = pb.GraphProto(name="node", node=[node], initializer=constants)
    for name in sorted(needed(node)):
        graph.input.add(name=name, type=types.get(name))
    for name in filter(None, node.output):
        graph.output.add(name=name)
    model = pb.ModelProto(graph=graph)
    set_opsets(model, opsets)
    return model


def check_nodes(model: pb.ModelProto) -> dict[str, pb.TypeProto]:
    """Check a model whose types may be incomplete, and infer those of its outputs.

    It is changed. Raises one of `ONNX_ERRORS`.
    """
    _excuse_missing_data(model)
    context = onnx.checker.C.CheckerContext()
    context.ir_version = model.ir_version
    context.opset_imports = _walk.opsets(model)
    scope = onnx.checker.C.LexicalScopeContext()
    for node in model.graph.node:
        if not any(_walk.subgraphs(node)):  # whose captured values a lone node cannot show
            onnx.checker.check_node(node, context, scope)
    if not all(value.type.WhichOneof("value") for value in model.graph.input):
        return {}
    inferred = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True).graph
    values = *inferred.output, *inferred.value_info
    return {value.name: value.type for value in values if value.type.WhichOneof("value")}


def check_model(skeleton: pb.ModelProto) -> None:
    """Raises one of `ONNX_ERRORS` unless it passes ONNX's full check."""
    model = pb.ModelProto()
    model.CopyFrom(skeleton)
    _excuse_missing_data(model)
    onnx.checker.check_model(model, full_check=True)


def _excuse_missing_data(model: pb.ModelProto) -> None:
    for tensor in _walk.tensors(model):
        if tensor.data_location == tensor.EXTERNAL:
            del tensor.external_data[:]
            # The checker takes this prefix to mean data that is held in memory.
            tensor.external_data.add(key="location", value="#payload")
