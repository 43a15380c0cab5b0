"""Operators that work along some axes: reductions, scans and normalisations."""

from collections.abc import Iterable

import attrs

from .._node import MICROSOFT, Node, Result, rule
from .._sizes import as_length, some_length
from .._values import Tensor, broadcast, position, same_rows
from .._verdict import Refusal


def _reduce(x: Tensor, axes: Iterable[int], *, keep: bool) -> Tensor:
    reduced = {x.along(axis) for axis in axes}
    if keep:
        return x.with_shape(1 if axis in reduced else size for axis, size in enumerate(x.shape))
    return x.with_shape(size for axis, size in enumerate(x.shape) if axis not in reduced)


def _within(x: Tensor, axes: Iterable[int]) -> Tensor:
    """For work along these axes that keeps the shape."""
    for axis in axes:
        x.along(axis)
    return x.data()


def _from(x: Tensor, axis: int) -> range:
    return range(position(axis, x.rank), x.rank)


@rule(
    """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare"""
)
def reduce(node: Node) -> Result:
    x, axes = node[0], node.axes(1)
    if not axes and node.get("noop_with_empty_axes"):
        return x.data()
    return _reduce(x, axes or range(x.rank), keep=node.get("keepdims", 1))


@rule("ArgMax ArgMin")
def arg_extreme(node: Node) -> Result:
    x, axis = node[0], node.get("axis", 0)
    return attrs.evolve(_reduce(x, [axis], keep=node.get("keepdims", 1)), below=x.shape[axis])


@rule("Det")
def determinant(node: Node) -> Result:
    return _reduce(node[0], [-2, -1], keep=False)


@rule("TopK")
def top_k(node: Node) -> Result:
    (k,) = node.required_sizes(1, "k")
    return [node[0].with_size(node.get("axis", -1), as_length(k))] * 2


@rule("CumSum CumProd")
def cumulative(node: Node) -> Result:
    (axis,) = node.axes(1)
    return _within(node[0], [axis])


@rule("Softmax LogSoftmax Hardmax")
def softmax(node: Node) -> Result:
    x = node[0]
    # It used to flatten every axis from this one on.
    return _within(x, [node.get("axis", -1)] if node.opset >= 13 else _from(x, node.get("axis", 1)))


@rule("QLinearSoftmax", domain=MICROSOFT)
def quantized_softmax(node: Node) -> Result:
    return _within(node[0], _from(node[0], node.get("axis", -1)))


@rule("LpNormalization")
def lp_normalization(node: Node) -> Result:
    return _within(node[0], [node.get("axis", -1)])


@rule("MeanVarianceNormalization")
def mean_variance_normalization(node: Node) -> Result:
    x = node[0]
    return _within(x, node.get("axes", [0, 2, 3]) or range(x.rank))


@rule("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
def layer_normalization(node: Node) -> Result:
    x = node[0]
    statistics = _reduce(x, _from(x, node.get("axis", -1)), keep=True)
    broadcast(*node.tensors())
    return [x.data(), statistics, statistics]


@rule("SkipLayerNormalization SkipSimplifiedLayerNormalization", domain=MICROSOFT, rows=(0, 1))
def skip_layer_normalization(node: Node) -> Result:
    x = node[0]
    # The engine repeats a smaller `skip` by its own rule, so only leading rows are safe.
    same_rows((x, 0), (None if node[1].shared else node[1], 0))
    statistics = _reduce(broadcast(x, node[1]), [-1], keep=True)
    return [x.data(), statistics, statistics, x.data()]


@rule("BatchNormalization")
def batch_normalization(node: Node) -> Result:
    x = node[0]
    if node.get("training_mode") or len(node.outputs) > 1:
        raise Refusal("is in training mode, where it takes its statistics from all rows")
    if x.axis == 1 or not node.get("spatial", 1):
        x.expect_rows(0)
    return x.data()


@rule("InstanceNormalization GroupNormalization LRN")
def per_sample_normalization(node: Node) -> Result:
    node[0].expect_rows(0)
    return node[0].data()


@rule("DFT")
def fourier_transform(node: Node) -> Result:
    x = node[0]
    (axis,) = node.axes(2, "axis") or [1 if node.opset < 20 else -2]
    return x.with_size(axis, some_length()).with_size(-1, some_length())


@rule("STFT")
def short_time_fourier_transform(node: Node) -> Result:
    x = node[0]
    x.expect_rows(0)
    return x.with_shape((x.shape[0], some_length(), some_length(), 2))
