"""Checks one use of an operator against its schema, in words that say how to fix it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from .._errors import InvalidModelError
from . import _walk
from ._names import suggestion
from ._proto import pb
from ._schema import OperatorSchema


def check_call(schema: OperatorSchema, inputs: Sequence[str], attributes: Collection[str]) -> None:
    """`inputs` are names, and `""` for one that is left out."""
    op = schema.name
    if schema.deprecated:
        raise InvalidModelError(f"{op} was withdrawn in opset {schema.since_version}")
    if not _between(len(inputs), schema.min_inputs, schema.max_inputs):
        listed = ", ".join(formal.name for formal in schema.inputs)
        count = _count_text(schema.min_inputs, schema.max_inputs, "input")
        raise InvalidModelError(f"{op} takes {count} ({listed}), got {len(inputs)}")
    for formal, name in zip(schema.inputs, inputs, strict=False):
        if not name and not formal.optional:
            raise InvalidModelError(f"{op} needs its input {formal.name!r}")
    for name in attributes:
        if name not in schema.attributes:
            hint = suggestion(name, schema.attributes) or f"; it has {sorted(schema.attributes)}"
            if any(formal.name == name for formal in schema.inputs):
                hint = f"; in this opset {name!r} is an input"
            raise InvalidModelError(f"{op} has no attribute {name!r}{hint}")
    for attribute in schema.attributes.values():
        if attribute.required and attribute.name not in attributes:
            raise InvalidModelError(f"{op} needs the attribute {attribute.name!r}")


def output_positions(
    schema: OperatorSchema | None,
    node: pb.NodeProto,
    wanted: int | Sequence[str] | None,
    types: Mapping[str, pb.TypeProto],
) -> list[int]:
    """Which of the operator's outputs the caller gets, in the caller's order."""
    op = node.op_type
    if wanted is None:
        wanted = _implied_count(node, types) or (max(schema.min_outputs, 1) if schema else 1)
    if isinstance(wanted, int):
        least, most = (max(schema.min_outputs, 1), schema.max_outputs) if schema else (1, None)
        if not _between(wanted, least, most):
            raise InvalidModelError(
                f"{op} gives {_count_text(least, most, 'output')}, not {wanted}"
            )
        return [*range(wanted)]
    formals = [formal.name for formal in schema.outputs] if schema else []
    names = [wanted] if isinstance(wanted, str) else wanted
    if not names:
        raise InvalidModelError(f"{op} needs at least one output")
    for name in names:
        if name not in formals:
            hint = suggestion(name, formals) or f"; it has {formals}"
            raise InvalidModelError(f"{op} has no output {name!r}{hint}")
    return [*map(formals.index, names)]


def _implied_count(node: pb.NodeProto, types: Mapping[str, pb.TypeProto]) -> int | None:
    if node.domain:
        return None
    if graph := next(_walk.subgraphs(node), None):
        # A loop's body also returns its condition.
        return len(graph.output) - (node.op_type == "Loop")
    if node.op_type != "Split":
        return None
    if len(node.input) == 2 and node.input[1] in types:
        return next((d.dim_value for d in types[node.input[1]].tensor_type.shape.dim), None)
    return next((a.i or len(a.ints) for a in node.attribute if a.name != "axis"), None)


def _between(count: int, least: int, most: int | None) -> bool:
    return least <= count and (most is None or count <= most)


def _count_text(least: int, most: int | None, noun: str) -> str:
    if most is None:
        return f"{least} or more {noun}s"
    return f"{least} {noun}{'s' * (least != 1)}" if least == most else f"{least} to {most} {noun}s"
