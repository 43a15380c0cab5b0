"""Keeps OpenVINO's treatment of integers, NaN and infinity from giving a silent wrong answer.

It holds 64-bit integers in 32 bits, runs many integer operators in float32, saturates where ONNX
wraps, gathers zeros for an index that is out of range, and turns NaN into plausible numbers. All is
well while integers stay below 2**24, indices in range and inputs finite. So one pass over its own
graph, where every type is known, follows each value from its origin and adds a check wherever one
could leave those bounds. The checks are one more output, computed with no GIL. A model that cannot
be checked so is refused.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
import openvino as ov
from openvino import opset13 as ops
from openvino import passes

EXACT_LIMIT = 1 << 24

_MOVES = frozenset(
    "Broadcast Concat Gather Identity Pad Reshape Select Slice Split Squeeze StridedSlice Tile "  # noqa: SIM905
    "Transpose Unsqueeze VariadicSplit".split()
)
_COMPARISONS = frozenset({"Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual"})
# Their results are no larger than their operands, or than a size.
_BOUNDED = frozenset({"Maximum", "Minimum", "Range", "ReduceMax", "ReduceMin", "TopK"})


def _sum_of_sizes(values: Any, *_: Any) -> Any:
    return ops.reduce_sum(ops.reshape(ops.abs(values), [-1], False), 0)


# For each operator, a float whose size bounds that of the result.
_ESTIMATES: dict[str, Callable[..., Any]] = {
    "Add": ops.add,
    "Subtract": ops.subtract,
    "Multiply": ops.multiply,
    "Negative": ops.negative,
    "Abs": ops.abs,
    "Convert": lambda value: value,
    "ConvertLike": lambda value, _: value,
    "CumSum": _sum_of_sizes,
    "ReduceSum": _sum_of_sizes,
}


class Unguardable(Exception):
    """OpenVINO could get this model wrong, and no check would show it."""


class _Origin(enum.IntEnum):
    SIZES = 0  # follows from shapes and small constants
    DATA = 1  # follows from the values of inputs
    HUGE = 2  # holds a constant past the limit, which is harmless only as the end of a slice


@attrs.define
class Guards:
    """What a session must check.

    Attributes:
        limited: The positions of inputs that must stay within the limit.
        clipped: Those only compared with small constants, so that clipping changes nothing.
        failures: What each element of the added output means if it is false.
        differs: Why some input that ONNX has an answer for would be refused.
    """

    limited: set[int] = attrs.field(factory=set)
    clipped: set[int] = attrs.field(factory=set)
    failures: list[str] = attrs.field(factory=list)
    differs: str | None = None


def add_guards(model: Any) -> Guards:
    """Add the checks to `model`, after its own outputs. Raises `Unguardable`."""
    folding = passes.Manager()
    folding.register_pass(passes.ConstantFolding())
    folding.run_passes(model)
    walk = _Walk(model)
    walk.visit(model, _Origin.DATA)
    guards = walk.guards
    if walk.has_infinity:
        guards.differs = "it clips infinite constants"
        if walk.tests_floats:
            raise Unguardable("it clips infinite constants, which the model may test for")
    for index, port in enumerate(model.inputs):
        name = repr(port.get_node().friendly_name)
        if port.get_element_type().is_real():
            walk.require(model, ops.is_finite(port), f"{name} holds NaN or infinity")
        elif port.get_element_type().bitwidth <= 16:
            continue
        elif all(_compares_with_constant(use.get_node()) for use in port.get_target_inputs()):
            guards.clipped.add(index)
        else:
            guards.limited.add(index)
            guards.differs = (
                f"it holds integers, such as {name}, in 32 bits or fewer, "
                "and does not check indices"
            )
    if walk.checks:
        model.add_results([ops.result(ops.concat(walk.checks, 0))])
    return guards


class _Walk:
    def __init__(self, main: Any) -> None:
        self._main = main
        self.guards = Guards()
        self.checks: list[Any] = []
        self.has_infinity = False
        self.tests_floats = False

    def visit(self, graph: Any, integer_inputs: _Origin) -> _Origin:
        """Check one graph, and return the worst origin among its results."""
        origins: dict[str, _Origin] = {}
        for node in graph.get_ordered_ops():
            if node.get_type_name() == "Parameter":
                origin = integer_inputs if _is_integer(node.output(0)) else _Origin.DATA
            else:
                operands = [origins[port.get_node().name] for port in node.input_values()]
                origin = self._visit_node(graph, node, operands)
            origins[node.name] = origin
        return max((origins[result.name] for result in graph.results), default=_Origin.SIZES)

    def _visit_node(self, graph: Any, node: Any, operands: list[_Origin]) -> _Origin:
        kind = node.get_type_name()
        if kind == "Constant":
            return self._visit_constant(node)
        if kind == "ShapeOf":
            return _Origin.SIZES
        if kind in ("Slice", "StridedSlice"):
            return operands[0]
        if node.get_output_element_type(0) == ov.Type.f64:
            raise Unguardable(f"it would compute {_label(node)} in float32, not float64")
        if kind == "Pad" and not _pads_are_safe(node, operands):
            raise Unguardable(f"{_label(node)} may have negative pads, which corrupt its memory")
        if kind == "Gather" and not _indices_are_safe(node):
            self.require(graph, _indices_fit(node), f"an index of {_label(node)} is out of range")
        if kind in ("Equal", "IsInf", "IsNaN") and node.get_input_element_type(0).is_real():
            self.tests_floats = True
        worst = max(operands, default=_Origin.SIZES)
        if kind in _MOVES or _keeps_values(node):
            return worst
        if worst is _Origin.HUGE:
            raise Unguardable(f"{_label(node)} takes an integer constant past 2**24")
        if kind == "If":
            pairs = zip(node.input_values(), operands, strict=True)
            given = max((each for port, each in pairs if _is_integer(port)), default=_Origin.SIZES)
            bodies = node.get_then_body(), node.get_else_body()
            return max(operands[0], *(self.visit(body, given) for body in bodies))
        if any(_is_integer(port) and port.get_target_inputs() for port in node.outputs()):
            self._visit_arithmetic(graph, node, worst)
        return worst

    def _visit_constant(self, node: Any) -> _Origin:
        element = node.get_element_type()
        if element in (ov.Type.f16, ov.Type.f32):
            self.has_infinity |= bool(np.isinf(node.data).any())
        elif element.is_integral_number() and not within_limit(node.data):
            return _Origin.HUGE
        return _Origin.SIZES

    def _visit_arithmetic(self, graph: Any, node: Any, origin: _Origin) -> None:
        kind = node.get_type_name()
        problem = f"{_label(node)} gives integers too large for OpenVINO to compute exactly"
        if origin is _Origin.SIZES:
            if kind == "Divide":
                self.require(graph, _rounds_as_onnx(node), f"{_label(node)} is below zero")
            if kind == "Multiply" and graph is self._main:
                self.require(graph, _result_fits(node, 1 << 31), problem)
        elif kind not in _BOUNDED and not _is_from_boolean(node):
            if kind not in _ESTIMATES:
                raise Unguardable(f"it does not compute {_label(node)} exactly on integers")
            self.require(graph, _result_fits(node, EXACT_LIMIT), problem)
            self.guards.differs = f"it does integer arithmetic, such as {_label(node)}, in 32 bits"

    def require(self, graph: Any, condition: Any, failure: str) -> None:
        if graph is not self._main:
            raise Unguardable(f"inside a branch, nothing would show whether {failure}")
        self.checks.append(ops.reduce_logical_and(ops.reshape(condition, [-1], False), 0, True))
        self.guards.failures.append(failure)


def _label(node: Any) -> str:
    return f"{node.get_type_name()} {node.friendly_name!r}"


def _is_integer(port: Any) -> bool:
    element = port.get_element_type()
    return bool(element.is_integral_number())


def within_limit(array: Any) -> bool:
    if array.size == 1:
        return bool(abs(array.item()) < EXACT_LIMIT)
    return not array.size or bool(
        int(array.min()) > -EXACT_LIMIT and int(array.max()) < EXACT_LIMIT
    )


def _keeps_values(node: Any) -> bool:
    """Whether it converts between integer types, and loses nothing within the limit."""
    if node.get_type_name() not in ("Convert", "ConvertLike"):
        return False
    is_wide = node.get_output_element_type(0) in (ov.Type.i32, ov.Type.i64)
    return is_wide and _is_integer(node.input_value(0))


def _is_from_boolean(node: Any) -> bool:
    is_conversion = node.get_type_name() == "Convert"
    return bool(is_conversion and node.get_input_element_type(0) == ov.Type.boolean)


def _constant(port: Any) -> Any:
    node = port.get_node()
    return node.data if node.get_type_name() == "Constant" else None


def _compares_with_constant(node: Any) -> bool:
    return node.get_type_name() in _COMPARISONS and any(
        _constant(port) is not None for port in node.input_values()
    )


def _pads_are_safe(pad: Any, operands: list[_Origin]) -> bool:
    amounts = [_constant(port) for port in pad.input_values()[1:3]]
    are_negative = any(each is not None and (each < 0).any() for each in amounts)
    return max(operands[1:3]) is _Origin.SIZES and not are_negative


def _indices_are_safe(gather: Any) -> bool:
    indices, axis = _constant(gather.input_value(1)), _constant(gather.input_value(2))
    shape = gather.get_input_partial_shape(0)
    if indices is None or axis is None or shape.rank.is_dynamic:
        return False
    size = shape[axis.item()].get_min_length()
    return bool(np.all((-size <= indices) & (indices < size)))


def _indices_fit(gather: Any) -> Any:
    table, indices, axis = gather.input_values()
    size = ops.convert(ops.gather(ops.shape_of(table), axis, 0), "f32")
    index = ops.convert(indices, "f32")
    return ops.logical_and(ops.less(index, size), ops.greater_equal(index, ops.negative(size)))


def _rounds_as_onnx(divide: Any) -> Any:
    """ONNX rounds a quotient towards zero, and OpenVINO down."""
    dividend, divisor = (ops.convert(port, "f32") for port in divide.input_values())
    zero = np.float32(0)
    return ops.logical_and(ops.greater_equal(dividend, zero), ops.greater(divisor, zero))


def _result_fits(node: Any, limit: int) -> Any:
    operands = (ops.convert(port, "f32") for port in node.input_values())
    estimate = _ESTIMATES[node.get_type_name()](*operands)
    limits = np.iinfo(node.get_output_element_type(0).to_dtype())
    low, high = max(limits.min - 1, -limit), min(limits.max + 1, limit)
    return ops.logical_and(
        ops.greater(estimate, np.float32(low)), ops.less(estimate, np.float32(high))
    )
