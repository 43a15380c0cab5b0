"""Operators that work on each element, with or without broadcasting."""

from .._node import ANY, MICROSOFT, ML, Node, Result, rule
from .._values import Tensor, broadcast
from .._verdict import Refusal


@rule(
    """Abs Acos Acosh Asin Asinh Atan Atanh BitCast BitwiseNot Cast Ceil Celu Clip Cos Cosh Elu Erf
    Exp Expm1 Floor Gelu HardSigmoid HardSwish IsInf IsNaN LeakyRelu Log Log1p Mish Neg Not
    Reciprocal RegexFullMatch Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt
    Swish Tan Tanh ThresholdedRelu"""
)
@rule("Gelu QuickGelu QLinearSigmoid QLinearLeakyRelu", domain=MICROSOFT)
@rule("Binarizer CategoryMapper LabelEncoder", domain=ML)
def unary(node: Node) -> Result:
    return node[0].data()


@rule("Identity", counts=(0,))
def identity(node: Node) -> Result:
    return [value for value in node.inputs if value]


@rule("CastLike", rows=(0, 1), counts=(1,))
def cast_like(node: Node) -> Result:
    return node[0].data()


@rule(
    """Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal GeGLU Greater GreaterOrEqual Less
    LessOrEqual Max Mean Min Mod Mul Or Pow PRelu StringConcat Sub Sum SwiGLU Where Xor""",
    rows=ANY,
)
@rule("BiasGelu FastGelu", domain=MICROSOFT)
@rule("QLinearAdd QLinearMul", domain=MICROSOFT, rows=(0, 3))
@rule("QLinearWhere", domain=MICROSOFT, rows=(0, 1, 4))
def broadcasting(node: Node) -> Result:
    return broadcast(*node.tensors())


@rule("Dropout", deterministic=False)
def dropout(node: Node) -> Result:
    if not _is_zero(node.optional(2), absent=True) and not _is_zero(node.optional(1), absent=False):
        raise Refusal("may be in training mode, where it draws random numbers")
    return [node[0].data()] * 2


def _is_zero(setting: Tensor | None, *, absent: bool) -> bool:
    if setting is None:
        return absent
    return setting.content is not None and list(setting.content.flat) == [0]


@rule("QuantizeLinear DequantizeLinear")
@rule("QuantizeLinear DequantizeLinear", domain=MICROSOFT)
def static_quantization(node: Node) -> Result:
    x, scale = node[0], node[1]
    if x.axis is not None and (node.get("block_size") or scale.rank > 1):
        raise Refusal("has a scale for each block of a fixed number of rows")
    if x.axis is not None and not scale.single:
        x.along(node.get("axis", 1))
    return x.data()
