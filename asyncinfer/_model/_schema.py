"""What ONNX says an operator takes and gives."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import attrs
import onnx.defs
import onnx.helper

from .._errors import InvalidModelError
from ._names import suggestion
from ._walk import standard_domain

# New enough for today's operators and old enough for today's engines. The next opset of
# ai.onnx.ml withdraws the tree operators that exporters write.
DEFAULT_OPSETS = {"": 21, "ai.onnx.ml": 4}
_UNBOUNDED = 2**31 - 1


@attrs.frozen
class Operand:
    """One input or output of an operator.

    Attributes:
        name: Its name in the specification.
        optional: Whether it may be left out.
        variadic: Whether it may be repeated.
        types: The types that it allows, such as `"tensor(float)"`.
        description: The specification's words on it.
    """

    name: str
    optional: bool
    variadic: bool
    types: tuple[str, ...] = attrs.field(repr=False)
    description: str = attrs.field(repr=False)


@attrs.frozen
class Attribute:
    """One attribute of an operator.

    Attributes:
        name: Its name.
        type: Its ONNX type in lower case, such as `"int"`, `"floats"`, `"tensor"` or `"graph"`.
        required: Whether it must be given.
        default: Its value otherwise, or None.
        description: The specification's words on it.
    """

    name: str
    type: str
    required: bool
    default: Any
    description: str = attrs.field(repr=False)


@attrs.frozen
class OperatorSchema:
    """One version of an operator.

    Attributes:
        name: Its name.
        domain: Its domain; `""` is the default one.
        since_version: The opset in which it last changed.
        deprecated: Whether that change withdrew it.
        inputs: Its inputs, in order.
        outputs: Its outputs, in order.
        attributes: Its attributes, by name.
        min_inputs: The fewest inputs that it takes.
        max_inputs: The most, or None for any number.
        min_outputs: The fewest outputs that it gives.
        max_outputs: The most, or None for any number.
        description: The specification's words on it.
    """

    name: str
    domain: str
    since_version: int
    deprecated: bool
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    attributes: Mapping[str, Attribute] = attrs.field(hash=False)
    min_inputs: int
    max_inputs: int | None
    min_outputs: int
    max_outputs: int | None
    description: str = attrs.field(repr=False)


def operator_schema(name: str, *, opset: int | None = None, domain: str = "") -> OperatorSchema:
    """Describe an operator as it is in one opset: by default, the one that `ModelBuilder` uses.

    Raises:
        InvalidModelError: That opset has no such operator. The message suggests the nearest.
    """
    domain = standard_domain(domain)
    opset = DEFAULT_OPSETS.get(domain, 1) if opset is None else opset
    schema = find_schema(name, opset, domain)
    if schema is None:
        raise InvalidModelError(_why_unknown(name, opset, domain))
    return OperatorSchema(
        name=schema.name,
        domain=schema.domain,
        since_version=schema.since_version,
        deprecated=schema.deprecated,
        inputs=tuple(map(_operand, schema.inputs)),
        outputs=tuple(map(_operand, schema.outputs)),
        attributes=MappingProxyType({k: _attribute(v) for k, v in schema.attributes.items()}),
        min_inputs=schema.min_input,
        max_inputs=None if schema.max_input == _UNBOUNDED else schema.max_input,
        min_outputs=schema.min_output,
        max_outputs=None if schema.max_output == _UNBOUNDED else schema.max_output,
        description=(schema.doc or "").strip(),
    )


def find_schema(name: str, opset: int, domain: str) -> onnx.defs.OpSchema | None:
    return onnx.defs.get_schema(name, opset, domain) if onnx.defs.has(name, opset, domain) else None


def newest_opset(domain: str) -> int | None:
    """The newest that the installed ONNX defines; None for a domain that it knows nothing of."""
    versions = onnx.defs.C.schema_version_map()
    return versions[domain][1] if domain in versions else None


def _why_unknown(name: str, opset: int, domain: str) -> str:
    schemas = onnx.defs.get_all_schemas_with_history()
    namesakes = [schema for schema in schemas if schema.name == name]
    if versions := [schema.since_version for schema in namesakes if schema.domain == domain]:
        return f"{name} is not in opset {opset}: it came in opset {min(versions)}"
    where = f" in domain {domain!r}" if domain else ""
    if namesakes:
        return f"there is no operator {name!r}{where}; did you mean domain={namesakes[0].domain!r}?"
    known = sorted({schema.name for schema in schemas if schema.domain == domain})
    return f"there is no operator {name!r}{where}{suggestion(name, known)}"


def _operand(formal: Any) -> Operand:
    options = onnx.defs.OpSchema.FormalParameterOption
    return Operand(
        formal.name,
        formal.option == options.Optional,
        formal.option == options.Variadic,
        tuple(sorted(formal.types)),
        formal.description,
    )


def _attribute(formal: Any) -> Attribute:
    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(plain, value))
        return value.decode() if isinstance(value, bytes) else value

    default = plain(onnx.helper.get_attribute_value(formal.default_value))
    kind = onnx.AttributeProto.AttributeType.Name(int(formal.type)).lower()
    return Attribute(formal.name, kind, formal.required, default, formal.description)
