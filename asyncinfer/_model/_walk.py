"""Visits everything in a model or its skeleton, in subgraphs and functions too."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Literal, TypeAlias

import attrs

from ._proto import pb

Scope: TypeAlias = pb.GraphProto | pb.FunctionProto

_FLOAT16 = pb.TensorProto.FLOAT16
# Attributes by which standard operators name the element type of their result.
_TYPE_ATTRIBUTES = frozenset({"to", "dtype", "output_dtype", "output_datatype"})


def standard_domain(domain: str) -> str:
    """The default domain has two spellings."""
    return "" if domain == "ai.onnx" else domain


def opsets(owner: pb.ModelProto | pb.FunctionProto) -> dict[str, int]:
    return {standard_domain(entry.domain): entry.version for entry in owner.opset_import}


def initializer_names(graph: pb.GraphProto) -> set[str]:
    sparse = {tensor.values.name for tensor in graph.sparse_initializer}
    return sparse | {tensor.name for tensor in graph.initializer}


def label(node: pb.NodeProto) -> str:
    """How messages refer to a node: its name, else that of its first output."""
    return node.name or next(filter(None, node.output), node.op_type)


def graphs_of(attribute: pb.AttributeProto) -> list[pb.GraphProto]:
    return [attribute.g] if attribute.HasField("g") else [*attribute.graphs]


def subgraphs(node: pb.NodeProto) -> Iterator[pb.GraphProto]:
    for attribute in node.attribute:
        yield from graphs_of(attribute)


def within(scope: Scope, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Scope]]:
    """`scope` and every graph inside it, each with the steps that lead there."""
    yield path, scope
    for node in scope.node:
        for attribute in node.attribute:
            for graph in graphs_of(attribute):
                step = f"{attribute.name} of {node.op_type} {label(node)!r}"
                yield from within(graph, (*path, step))
    if isinstance(scope, pb.FunctionProto):
        for attribute in scope.attribute_proto:
            for graph in graphs_of(attribute):
                yield from within(graph, (*path, f"default of {attribute.name}"))


def scopes(model: pb.ModelProto) -> Iterator[tuple[tuple[str, ...], Scope]]:
    """Every graph and function body that inference may run."""
    yield from within(model.graph)
    for function in model.functions:
        yield from within(function, (f"function {function.name!r}",))


def nodes(model: pb.ModelProto) -> Iterator[pb.NodeProto]:
    """Every node, in subgraphs and functions too."""
    for _, scope in scopes(model):
        yield from scope.node


def tensors(model: pb.ModelProto) -> Iterator[pb.TensorProto]:
    """Every tensor stored anywhere in the model."""
    roots: list[Scope] = [model.graph, *model.functions]
    for info in model.training_info:
        roots += info.initialization, info.algorithm
    for root in roots:
        for _, scope in within(root):
            if isinstance(scope, pb.GraphProto):
                yield from scope.initializer
                yield from _sparse_parts(scope.sparse_initializer)
            else:
                for attribute in scope.attribute_proto:
                    yield from _tensors_of(attribute)
            for node in scope.node:
                for attribute in node.attribute:
                    yield from _tensors_of(attribute)


def _tensors_of(attribute: pb.AttributeProto) -> Iterator[pb.TensorProto]:
    if attribute.HasField("t"):
        yield attribute.t
    elif attribute.HasField("sparse_tensor"):
        yield from _sparse_parts([attribute.sparse_tensor])
    elif attribute.type in (attribute.TENSORS, attribute.SPARSE_TENSORS):
        yield from attribute.tensors
        yield from _sparse_parts(attribute.sparse_tensors)


def _sparse_parts(sparse: Iterable[pb.SparseTensorProto]) -> Iterator[pb.TensorProto]:
    for tensor in sparse:
        yield tensor.values
        yield tensor.indices


def innermost(declared: pb.TypeProto) -> pb.TypeProto.Tensor | pb.TypeProto.SparseTensor:
    """The tensor type inside any sequences, maps and optionals."""
    match declared.WhichOneof("value"):
        case "sequence_type":
            return innermost(declared.sequence_type.elem_type)
        case "optional_type":
            return innermost(declared.optional_type.elem_type)
        case "map_type":
            return innermost(declared.map_type.value_type)
        case "sparse_tensor_type":
            return declared.sparse_tensor_type
    return declared.tensor_type


@attrs.frozen
class Float16Use:
    """One place where a model uses float16.

    Attributes:
        kind: `"input"`, `"output"`, `"initializer"`, `"cast"` or `"constant"`; or `"attribute"`
            for another operator that is told to give float16.
        name: The value's name, or the node's.
        scope: The function and subgraphs that it is in, outermost first. Empty in the main graph.
    """

    kind: Literal["input", "output", "initializer", "cast", "constant", "attribute"]
    name: str
    scope: tuple[str, ...] = ()

    def __str__(self) -> str:
        return " in ".join((f"{self.kind} {self.name!r}", *reversed(self.scope)))


def float16_uses(model: pb.ModelProto) -> tuple[Float16Use, ...]:
    """Each use of float16, which bfloat16 is not."""
    type_parameters = _type_parameters(model)
    uses: list[Float16Use] = []
    for path, scope in scopes(model):
        if isinstance(scope, pb.GraphProto):
            stored = [*scope.initializer, *(sparse.values for sparse in scope.sparse_initializer)]
            uses += (Float16Use("input", name, path) for name in _float16_names(scope.input))
            uses += (Float16Use("output", name, path) for name in _float16_names(scope.output))
            uses += (
                Float16Use("initializer", tensor.name, path)
                for tensor in stored
                if tensor.data_type == _FLOAT16
            )
        else:
            naming_types = type_parameters[scope.domain, scope.name]
            uses += (
                Float16Use("attribute", default.name, path)
                for default in scope.attribute_proto
                if _is_float16(default, naming_types)
            )
        for node in scope.node:
            naming_types = type_parameters.get((node.domain, node.op_type), _TYPE_ATTRIBUTES)
            if not any(_is_float16(attribute, naming_types) for attribute in node.attribute):
                continue
            if node.op_type == "Cast":
                uses.append(Float16Use("cast", label(node), path))
            elif node.op_type in ("Constant", "ConstantOfShape"):
                uses.append(Float16Use("constant", label(node), path))
            else:
                uses.append(Float16Use("attribute", label(node), path))
    return tuple(uses)


def _float16_names(values: Iterable[pb.ValueInfoProto]) -> list[str]:
    return [value.name for value in values if innermost(value.type).elem_type == _FLOAT16]


def _is_float16(attribute: pb.AttributeProto, naming_types: frozenset[str]) -> bool:
    return (
        (attribute.name in naming_types and (attribute.i == _FLOAT16 or attribute.s == b"FLOAT16"))
        or any(tensor.data_type == _FLOAT16 for tensor in _tensors_of(attribute))
        or (attribute.HasField("tp") and innermost(attribute.tp).elem_type == _FLOAT16)
    )


def _type_parameters(model: pb.ModelProto) -> dict[tuple[str, str], frozenset[str]]:
    """For each function, the attributes that it hands on as an element type."""
    found = {(function.domain, function.name): frozenset[str]() for function in model.functions}
    while True:
        before = dict(found)
        for function in model.functions:
            found[function.domain, function.name] |= {
                attribute.ref_attr_name
                for _, scope in within(function)
                for node in scope.node
                for attribute in node.attribute
                if attribute.name in found.get((node.domain, node.op_type), _TYPE_ATTRIBUTES)
            }
        if found == before:
            return found
