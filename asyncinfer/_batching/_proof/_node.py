"""A node as a rule sees it, and the table of rules."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import attrs

from asyncinfer._model._proto import pb

from ._effort import Effort
from ._sizes import Size
from ._values import MAX_CONTENT, Tensor, Value
from ._verdict import Refusal

ML = "ai.onnx.ml"
MICROSOFT = "com.microsoft"

_ATTRIBUTE_FIELDS: dict[int, str] = {
    pb.AttributeProto.INT: "i",
    pb.AttributeProto.INTS: "ints",
    pb.AttributeProto.FLOAT: "f",
    pb.AttributeProto.FLOATS: "floats",
    pb.AttributeProto.STRING: "s",
    pb.AttributeProto.STRINGS: "strings",
    pb.AttributeProto.TENSOR: "t",
    pb.AttributeProto.SPARSE_TENSOR: "sparse_tensor",
    pb.AttributeProto.GRAPH: "g",
}


class Scope(Protocol):
    """The place in the model where a node stands."""

    effort: Effort

    def run_subgraph(self, graph: pb.GraphProto, arguments: Sequence[Value]) -> list[Value]: ...


@attrs.define
class Node:
    """One visit to a node. `node[i]` is its input `i`, which must be a tensor."""

    op_type: str
    opset: int
    inputs: list[Value | None]
    outputs: Sequence[str]
    attributes: Mapping[str, pb.AttributeProto]
    scope: Scope

    def __getitem__(self, index: int) -> Tensor:
        value = self.inputs[index]
        if not isinstance(value, Tensor):
            raise Refusal(f"needs a tensor as input {index}")
        return value

    def optional(self, index: int) -> Tensor | None:
        return self[index] if index < len(self.inputs) and self.inputs[index] else None

    def tensors(self) -> list[Tensor]:
        return [self[index] for index, value in enumerate(self.inputs) if value]

    def get(self, name: str, default: Any = None) -> Any:
        """An attribute's value. Strings are bytes."""
        attribute = self.attributes.get(name)
        if attribute is None:
            return default
        value = getattr(attribute, _ATTRIBUTE_FIELDS[attribute.type])
        if hasattr(value, "__len__"):
            self.scope.effort.spend(len(value) // MAX_CONTENT)
        return value

    def sizes(self, index: int, attribute: str = "") -> list[Size] | None:
        """The elements of a small input, or of the attribute that it was in older opsets."""
        if attribute in self.attributes:
            value = self.get(attribute)
            if isinstance(value, int):
                return [value]
            if len(value) > MAX_CONTENT:
                raise Refusal(f"has more than {MAX_CONTENT} {attribute}")
            return list(value)
        operand = self.optional(index)
        return None if operand is None else list(operand.elements().flat)

    def required_sizes(self, index: int, attribute: str = "") -> list[Size]:
        sizes = self.sizes(index, attribute)
        if sizes is None:
            raise Refusal(f"lacks input {index}")
        return sizes

    def axes(self, index: int, attribute: str = "axes") -> list[int]:
        """As `sizes`, for numbers that must be constants. Empty if absent."""
        sizes = self.sizes(index, attribute) or []
        axes = [size for size in sizes if isinstance(size, int)]
        if len(axes) < len(sizes):
            raise Refusal("chooses its axes at run time")
        return axes


Result: TypeAlias = Value | list[Value]
Apply: TypeAlias = Callable[[Node], Result]

ANY = range(2**31)


@attrs.frozen
class Rule:
    """How one operator treats rows. The interpreter refuses whatever a rule does not ask for.

    Attributes:
        apply: Gives the outputs, or raises `Refusal`. It sees shared inputs too, for their shapes.
        rows: The inputs that may have rows.
        counts: The inputs that may hold the row count.
        deterministic: Whether shared inputs give shared outputs even when `apply` refuses them.
    """

    apply: Apply
    rows: Container[int]
    counts: Container[int]
    deterministic: bool


RULES: dict[tuple[str, str], Rule] = {}


def rule(
    op_types: str,
    *,
    domain: str = "",
    rows: Container[int] = (0,),
    counts: Container[int] = (),
    deterministic: bool = True,
) -> Callable[[Apply], Apply]:
    """Makes a function the rule of some operators, whose names are separated by spaces."""

    def register(apply: Apply) -> Apply:
        for op_type in op_types.split():
            RULES[domain, op_type] = Rule(apply, rows, counts, deterministic)
        return apply

    return register
