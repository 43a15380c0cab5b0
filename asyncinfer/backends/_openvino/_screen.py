"""Refuses, from the ONNX graph alone, what OpenVINO is not known to compute rightly."""

from __future__ import annotations

from ..._model._proto import pb
from ..._model._source import ModelSource
from ..._model._walk import label, nodes, standard_domain, tensors
from ..._tensors import ELEMENT_NAMES, FeatureKind

_ELEMENTS = frozenset(
    ELEMENT_NAMES.index(name)
    for name in "float32 bool int8 int16 int32 int64 uint8 uint16 uint32 uint64".split()  # noqa: SIM905
)

# Those that give no wrong answer in ONNX's node tests. Left out besides are those that quantise,
# draw random numbers, loop, or take indices that `_guards` does not check.
OPERATORS = frozenset(
    """
    Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization Cast
    CastLike Ceil Celu Clip Concat Constant ConstantOfShape Conv ConvTranspose Cos Cosh CumSum
    DepthToSpace Div Dropout Elu Equal Erf Exp Expand EyeLike Flatten Floor GRU Gather Gelu Gemm
    GlobalAveragePool GlobalLpPool GlobalMaxPool Greater GreaterOrEqual GridSample
    GroupNormalization HardSigmoid HardSwish Identity If InstanceNormalization IsInf IsNaN LRN LSTM
    LayerNormalization LeakyRelu Less LessOrEqual Log LogSoftmax LpNormalization MatMul Max MaxPool
    Mean MeanVarianceNormalization Min Mish Mod Mul Neg Not Or PRelu Pad Pow RMSNormalization RNN
    Range Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin
    ReduceProd ReduceSum ReduceSumSquare Relu Reshape Resize Round Selu Shape Shrink Sigmoid Sign
    Sin Sinh Size Slice Softmax Softplus Softsign Split Sqrt Squeeze Sub Sum Swish Tan Tanh
    ThresholdedRelu Transpose Trilu Unsqueeze Upsample Where Xor
    """.split()  # noqa: SIM905
)

# Attributes that it ignores or misreads, with the value that it does handle.
_ONLY_DEFAULT = {
    ("AveragePool", "ceil_mode"): 0,
    ("LSTM", "input_forget"): 0,
    ("MaxPool", "ceil_mode"): 0,
    ("Resize", "antialias"): 0,
    ("Resize", "exclude_outside"): 0,
    ("Resize", "keep_aspect_ratio_policy"): b"stretch",
}
# The same for optional inputs, by position: peepholes, and training mode.
_NO_INPUT = {"LSTM": 7, "Dropout": 2}


def refusal(source: ModelSource) -> str | None:
    """Why the model must not reach OpenVINO, if it must not."""
    for feature in (*source.inputs, *source.outputs):
        if feature.kind is not FeatureKind.TENSOR or feature.element_type not in _ELEMENTS:
            return f"{feature.name!r} is {feature.type_text}, which it does not pass faithfully"
        if 0 in (feature.shape or ()):
            return f"{feature.name!r} is always empty, which can crash it"
    model = source.skeleton
    if any(tensor.data_type == pb.TensorProto.STRING for tensor in tensors(model)):
        return "the model holds strings"
    functions = {(function.domain, function.name) for function in model.functions}
    for node in nodes(model):
        if (node.domain, node.op_type) in functions:
            continue
        if not _is_trusted(node):
            return f"it is not known to compute {node.op_type} {label(node)!r} as ONNX defines"
    return None


def _is_trusted(node: pb.NodeProto) -> bool:
    if standard_domain(node.domain) or node.op_type not in OPERATORS:
        return False
    for attribute in node.attribute:
        key, value = (node.op_type, attribute.name), attribute.s or attribute.i
        if key == ("Cast", "to") and value not in _ELEMENTS:
            return False
        if key in _ONLY_DEFAULT and (attribute.ref_attr_name or value != _ONLY_DEFAULT[key]):
            return False
    return not any(node.input[_NO_INPUT.get(node.op_type, len(node.input)) :])
