"""`ModelBuilder`: makes a model an operator at a time, checking each call as it comes.

Values go by private names until `build`, so that any name is free for an input or output at any
time. Each call does everything that can fail before it changes anything.
"""

from __future__ import annotations

import itertools
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import onnx.numpy_helper
from numpy.typing import ArrayLike, DTypeLike

from .._errors import InvalidModelError
from .._tensors import Dimension, Feature
from . import _literals, _operators, _walk
from ._check import ONNX_ERRORS, check_model, check_nodes, gist, node_model, set_opsets
from ._features import describe
from ._links import fits
from ._model import Model
from ._names import Names, needed, rename_values
from ._proto import pb
from ._read import check_structure
from ._schema import DEFAULT_OPSETS, newest_opset, operator_schema
from ._stored import Stored
from ._wire import Payloads

# Shared by all builders, so that one builder's value is never taken for another's.
_serial_numbers = itertools.count()


@attrs.frozen(eq=False, repr=False)
class Symbol:
    """A value in a model that is being built: an input, a constant or an operator's result.

    Attributes:
        feature: What is known of its type.
    """

    feature: Feature
    _key: str
    _owner: ModelBuilder

    @property
    def dtype(self) -> np.dtype[Any] | None:
        """The dtype of its elements, if known."""
        return self.feature.dtype

    @property
    def shape(self) -> tuple[Dimension, ...] | None:
        """Its shape, as far as it is known."""
        return self.feature.shape

    def __repr__(self) -> str:
        return f"<Symbol {self.feature.name!r}: {self.feature.type_text}>"


@attrs.define
class _Shared:
    """What a builder and the builders of its subgraphs have in common."""

    opsets: dict[str, int]
    imported: set[str] = attrs.field(factory=lambda: {""})
    types: dict[str, pb.TypeProto] = attrs.field(factory=dict)
    constants: dict[str, pb.TensorProto] = attrs.field(factory=dict)
    dimensions: set[Dimension] = attrs.field(factory=set)
    payloads: Payloads = attrs.field(factory=dict)


class ModelBuilder:
    """Builds a `Model` from inputs, constants, operators and outputs.

    A call that is wrong raises `InvalidModelError` at once, and leaves the builder as it was.

    Args:
        opset: The version of the default domain.
        name: The model's name.
        opsets: Versions for other domains. Each is imported when an operator first uses it, by
            default at version 1 (4 for `ai.onnx.ml`).
    """

    def __init__(
        self,
        *,
        opset: int = DEFAULT_OPSETS[""],
        name: str = "model",
        opsets: Mapping[str, int] | None = None,
    ) -> None:
        versions = DEFAULT_OPSETS | {"": opset}
        versions |= {_walk.standard_domain(domain): v for domain, v in (opsets or {}).items()}
        for domain, version in versions.items():
            if not 1 <= version <= (newest_opset(domain) or version):
                raise InvalidModelError(f"{domain or 'ai.onnx'!r} has no opset {version}")
        self._shared = _Shared(versions)
        self._parent: ModelBuilder | None = None
        self._graph = pb.GraphProto(name=name)
        self._results: set[str] = set()
        self._node_names: set[str] = set()
        # The public name of each input and output, by its private one.
        self._public: dict[str, str] = {}

    def subgraph(self, name: str = "subgraph") -> ModelBuilder:
        """A builder for a branch or loop body, which may use this one's values.

        Pass it as a graph attribute: `builder.op("If", flag, then_branch=a, else_branch=b)`.
        """
        child = ModelBuilder(name=name)
        child._shared, child._parent = self._shared, self
        return child

    def input(
        self,
        name: str,
        dtype: DTypeLike | Feature,
        shape: Sequence[Dimension] | None = None,
        *,
        description: str = "",
        default: ArrayLike | None = None,
    ) -> Symbol:
        """Add an input.

        Args:
            name: Its name.
            dtype: Its element type; or a `Feature` whose whole type it takes, which is the way
                to a sequence, map or optional.
            shape: For each axis a size, a name (axes of one name are equal), or None for a size
                that is free. `[]` is a scalar.
            description: Words for whoever uses the model.
            default: Makes it an overridable input with this value.
        """
        self._check_public_name(name)
        key = _private_name(name)
        value = self._declare(name, key, pb.TypeProto(), dtype, shape, description)
        if default is not None:
            self._graph.initializer.append(self._default(name, value, default))
        self._graph.input.append(value)
        self._public[key] = name
        self._shared.dimensions.update(describe(self._graph.name, value).shape or ())
        return self._symbol(key, value.type, name)

    def constant(self, value: ArrayLike, dtype: DTypeLike | None = None) -> Symbol:
        """Add a copy of `value`. Arrays keep their dtype; Python's floats become float32."""
        tensor = self._tensor(value, dtype)
        tensor.name = key = _private_name("constant")
        self._graph.initializer.append(tensor)
        if tensor.data_location != tensor.EXTERNAL:
            self._shared.constants[key] = tensor
        feature = Feature(key, element_type=tensor.data_type, shape=tuple(tensor.dims))
        return self._symbol(key, _literals.type_proto(feature), "constant")

    def op(
        self,
        operator: str,
        /,
        *inputs: Symbol | None,
        outputs: int | Sequence[str] | None = None,
        domain: str = "",
        name: str | None = None,
        **attributes: Any,
    ) -> Any:
        """Add an operator. Returns a `Symbol`, or a tuple of them if there are several.

        Args:
            operator: Its name, such as `"MatMul"`.
            *inputs: Its inputs, with None for an optional one that is left out.
            outputs: How many outputs to take, or which, by their names in the operator's schema.
                By default, those that are not optional.
            domain: Its domain. For one that ONNX does not define, nothing can be checked.
            name: A name for the node, which engines use in profiles and errors.
            **attributes: Each takes the type that the schema gives it. A tensor is an array, an
                element type may be a dtype, and a graph is a `subgraph()` or a `GraphProto`.
        """
        shared, domain = self._shared, _walk.standard_domain(domain)
        opsets = {used: shared.opsets.get(used, 1) for used in (*shared.imported, domain)}
        known = newest_opset(domain) is not None
        schema = operator_schema(operator, opset=opsets[domain], domain=domain) if known else None
        attributes = {key: value for key, value in attributes.items() if value is not None}
        keys = ["" if value is None else self._key_of(value) for value in inputs]
        while keys and not keys[-1] and len(keys) > (schema.min_inputs if schema else 0):
            keys.pop()
        if schema:
            _operators.check_call(schema, keys, attributes)
        if name and name in self._node_names:
            raise InvalidModelError(f"there is already a node named {name!r}")

        node = pb.NodeProto(op_type=operator, domain=domain or None, name=name, input=keys)
        for key, value in attributes.items():
            kind = schema.attributes[key].type if schema else None
            node.attribute.append(self._attribute(operator, key, kind, value))
        positions = _operators.output_positions(schema, node, outputs, shared.types)
        required = schema.min_outputs if schema else 0
        node.output.extend(
            _private_name(name or operator) if at in positions or at < required else ""
            for at in range(max(required, max(positions) + 1))
        )
        types = self._infer(node, opsets, inputs) if schema else {}

        self._graph.node.append(node)
        self._results.update(node.output)
        self._node_names.add(node.name)
        shared.imported.add(domain)
        results = [node.output[at] for at in positions]
        symbols = tuple(self._symbol(key, types.get(key), name or operator) for key in results)
        return symbols[0] if len(symbols) == 1 else symbols

    def output(
        self,
        name: str,
        value: Symbol,
        dtype: DTypeLike | Feature | None = None,
        shape: Sequence[Dimension] | None = None,
        *,
        description: str = "",
    ) -> None:
        """Make `value` an output. Give `dtype` or `shape` where they cannot be inferred."""
        self._check_public_name(name)
        key = self._key_of(value)
        inferred = self._shared.types.get(key, pb.TypeProto())
        declared = self._declare(name, key, inferred, dtype, shape, description)
        wanted = describe(self._graph.name, declared)
        if not fits(value.feature, wanted, {}):
            raise InvalidModelError(
                f"the output {name!r} is {value.feature.type_text}, not {wanted.type_text}"
            )
        if key not in self._results or key in self._public:
            declared.name = key = self.op("Identity", value)._key
        self._graph.output.append(declared)
        self._public[key] = name

    def build(self) -> Model:
        """The model so far, which has passed ONNX's checker. The builder can go on being used."""
        name = self._graph.name
        if self._parent is not None:
            raise InvalidModelError(f"{name} is a subgraph: pass it to an operator instead")
        if not self._graph.output:
            raise InvalidModelError(f"{name} has no outputs")
        model = pb.ModelProto(graph=self._graph, producer_name="asyncinfer")
        shared = self._shared
        set_opsets(model, {used: shared.opsets.get(used, 1) for used in sorted(shared.imported)})
        rename_values(model.graph, self._public, _PlainNames(self._public.values()))
        check_structure(name, model)
        try:
            check_model(model)
        except ONNX_ERRORS as error:
            raise InvalidModelError(f"{name}: {gist(error)}") from error
        return Model(Stored(name, model, dict(shared.payloads)))

    def _check_public_name(self, name: str) -> None:
        if not isinstance(name, str) or not name:
            raise InvalidModelError(f"an input or output needs a name, got {name!r}")
        if name in self._public.values():
            raise InvalidModelError(f"there is already an input or output named {name!r}")

    def _declare(
        self,
        name: str,
        key: str,
        inferred: pb.TypeProto,
        dtype: DTypeLike | Feature | None,
        shape: Sequence[Dimension] | None,
        description: str,
    ) -> pb.ValueInfoProto:
        whole = _literals.type_proto(dtype) if isinstance(dtype, Feature) else inferred
        value = pb.ValueInfoProto(name=key, type=whole, doc_string=description or None)
        tensor = _walk.innermost(value.type)
        if dtype is not None and not isinstance(dtype, Feature):
            tensor.elem_type = _literals.element_type(dtype)
        if shape is not None:
            tensor.shape.CopyFrom(_literals.shape_proto(shape))
        if not tensor.elem_type:
            raise InvalidModelError(f"the type of {name!r} is not known: give its dtype and shape")
        # ONNX requires the rank of a model's own tensors, though not of a subgraph's.
        if not (self._parent or tensor.HasField("shape") or describe(name, value).element):
            raise InvalidModelError(f"the rank of {name!r} is not known: give its shape")
        return value

    def _default(self, name: str, value: pb.ValueInfoProto, default: ArrayLike) -> pb.TensorProto:
        feature = describe(self._graph.name, value)
        tensor = self._tensor(default, feature.dtype)
        given = Feature(name, element_type=tensor.data_type, shape=tuple(tensor.dims))
        if not fits(given, feature, {}):
            raise InvalidModelError(
                f"the default of {name!r} must be {feature.type_text}, got {given.type_text}"
            )
        tensor.name = value.name
        return tensor

    def _symbol(self, key: str, declared: pb.TypeProto | None, name: str) -> Symbol:
        if declared is not None:
            self._shared.types[key] = declared
        value = pb.ValueInfoProto(name=name, type=declared)
        return Symbol(describe(self._graph.name, value), key, self)

    def _key_of(self, value: Symbol) -> str:
        if not isinstance(value, Symbol):
            raise InvalidModelError(
                f"expected a value from the builder, got {type(value).__name__}; "
                "make one with constant()"
            )
        if not self._sees(value._owner):
            raise InvalidModelError(f"{value!r} belongs to another builder")
        return value._key

    def _sees(self, other: ModelBuilder | None) -> bool:
        return other is self or (self._parent is not None and self._parent._sees(other))

    def _tensor(self, value: Any, dtype: DTypeLike | None = None) -> pb.TensorProto:
        if isinstance(value, pb.TensorProto):
            value = onnx.numpy_helper.to_array(value)
        return _literals.tensor(self._graph.name, "constant", value, dtype, self._shared.payloads)

    def _as_graph(self, value: Any) -> pb.GraphProto:
        if isinstance(value, ModelBuilder) and self._sees(value._parent):
            return value._graph
        if not isinstance(value, pb.GraphProto):
            raise TypeError
        # It refers to the inputs around it by their public names.
        outer: dict[str, str] = {}
        builder: ModelBuilder | None = self
        while builder is not None:
            outer = {name: key for key, name in builder._public.items()} | outer
            builder = builder._parent
        holder = pb.GraphProto()
        graph: pb.GraphProto = holder.node.add().attribute.add(g=value).g
        if unknown := needed(holder.node[0]) - outer.keys():
            raise InvalidModelError(f"the graph {value.name!r} uses unknown {sorted(unknown)}")
        rename_values(holder, outer, Names())
        return graph

    def _attribute(self, op: str, name: str, kind: str | None, value: Any) -> pb.AttributeProto:
        try:
            convert = {"tensor": self._tensor, "graph": self._as_graph}
            return _literals.attribute(name, kind, value, convert)  # type: ignore[arg-type]
        except TypeError:
            raise InvalidModelError(
                f"the attribute {name!r} of {op} must be {kind or 'of an ONNX type'}, "
                f"got {reprlib.repr(value)}"
            ) from None

    def _infer(
        self, node: pb.NodeProto, opsets: Mapping[str, int], inputs: Sequence[Symbol | None]
    ) -> dict[str, pb.TypeProto]:
        shared = self._shared
        constants = [shared.constants[key] for key in needed(node) if key in shared.constants]
        try:
            types = check_nodes(node_model(node, opsets, shared.types, constants))
        except ONNX_ERRORS as error:
            given = ", ".join(value.feature.type_text if value else "None" for value in inputs)
            raise InvalidModelError(f"{node.op_type}({given}): {gist(error)}") from error
        # Inference invents names for unknown sizes, and would invent the same for the next node.
        for declared in types.values():
            for axis in _walk.innermost(declared).shape.dim:
                if axis.dim_param and axis.dim_param not in shared.dimensions:
                    axis.ClearField("dim_param")
        return types


def _private_name(stem: str) -> str:
    return f"{stem}#{next(_serial_numbers)}"


class _PlainNames(Names):
    def claim(self, wanted: str) -> str:
        return super().claim(wanted.rpartition("#")[0] or wanted)
