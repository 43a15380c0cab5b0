"""Joining converts the older model's nodes. Each must keep its meaning, or be refused."""

import numpy as np
import onnx
import pytest

from asyncinfer._errors import UnsupportedError
from asyncinfer._model._model import Model
from tests.model.helpers import close, full, model, run
from tests.models import digits, forest

IMAGE = np.random.default_rng(0).normal(size=(2, 4, 5, 6)).astype(np.float32)
SCALES = "s = Constant<value = float[4] {1, 1, 2.5, 1.5}>()"
FOUR = "c = Constant<value = float[4] {1, 2, 3, 4}>()"

CASES = [
    *((opset, f"y = {op}{axis}(x)")
      for op in ("Softmax", "LogSoftmax", "Hardmax")
      for opset, axis in [(9, ""), (11, "<axis = 2>"), (12, "<axis = -1>"), (11, "<axis = 0>")]),
    (7, "y = Upsample<scales = [1.0, 1.0, 2.0, 3.0]>(x)"),
    (9, f"{SCALES} y = Upsample(x, s)"),
    (9, f'{SCALES} y = Upsample<mode = "linear">(x, s)'),
    (10, f'{SCALES} y = Resize<mode = "linear">(x, s)'),
    (11, f'{SCALES} r = Constant<value = float[0] {{}}>() y = Resize<mode = "cubic">(x, r, s)'),
    (9, "y = Clip<min = -0.5>(x)"),
    (9, "y = Clip<max = 0.5>(x)"),
    (9, "y = Clip(x)"),
    (11, 'm = Constant<value = float {0.5}>() y = Clip(x, "", m)'),
    (9, "y = Pad<pads = [0, 0, 1, 1, 0, 0, 2, 0], value = 3.0>(x)"),
    (9, "y = Pad<pads = [0, 0, 1, 1, 0, 0, 2, 0]>(x)"),
    (9, 'y = Pad<pads = [0, 0, 1, 1, 0, 0, 2, 0], mode = "reflect">(x)'),
    (9, "y = Slice<starts = [1], ends = [3], axes = [2]>(x)"),
    (9, "y = Slice<starts = [1, 1], ends = [2, 3]>(x)"),
    (9, "y, i = TopK<k = 2, axis = 1>(x)"),
    (9, "y = Dropout<ratio = 0.3>(x)"),
    (11, "y, z = Split<axis = 1>(x)"),
    (13, "z, y = Split<axis = 1>(x)"),
    (11, "z, y = Split<axis = 2, split = [2, 3]>(x)"),
    (11, "u = Unsqueeze<axes = [0, 2]>(x) y = Squeeze<axes = [2]>(u)"),
    (11, "u = Unsqueeze<axes = [0]>(x) y = Squeeze(u)"),
    *((11, f"y = Reduce{op}{axes}(x)")
      for op in ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "LogSumExp", "SumSquare")
      for axes in ("", "<axes = [1, 3], keepdims = 0>")),
    (7, f"{FOUR} y = BatchNormalization<spatial = 1>(x, c, c, c, c)"),
    (9, f"{FOUR} y = BatchNormalization(x, c, c, c, c)"),
    (7, "y = AveragePool<kernel_shape = [2, 2], pads = [1, 1, 1, 1]>(x)"),
    (10, "y = MaxPool<kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1>(x)"),
    (8, "y = Max(x, x)"),
    (9, "y = MeanVarianceNormalization(x)"),
    *((11, f"s = Constant<value = float[6] {{1, 2, 3, 4, 5, 6}}>() y = {op}(x, s)")
      for op in ("LayerNormalization", "SimplifiedLayerNormalization")),
    (9, "y = Flatten<axis = 2>(x)"),
    (9, "i = ArgMax<axis = 1>(x) u = ReduceMin<axes = [1]>(x) y = Scatter<axis = 1>(x, i, u)"),
    (9, "d = Cast<to = 11>(x) p = Pad<pads = [0, 0, 0, 1, 0, 0, 0, 1], value = 2.0>(d)"
        "y = Cast<to = 1>(p)"),
    (9, "s = Sign(x) d = Cast<to = 10>(s) p = Clip<min = 0.25>(d) y = Cast<to = 1>(p)"),
    (10, "r = Constant<value = float[1, 4] {0, 0, 3, 3}>() b = Constant<value = int64[1] {1}>()"
         "y = RoiAlign<output_height = 2, output_width = 2>(x, r, b)"),
    (16, "g = Constant<value = float[2, 1, 1, 2] {0.1, 0.3, -0.4, 0.7}>()"
         'y = GridSample<mode = "bicubic">(x, g)'),
    (17, "a = Constant<value = int64[1] {4}>() u = Unsqueeze(x, a) y = DFT(u)"),
    (17, "a = Constant<value = int64[1] {4}>() u = Unsqueeze(x, a) y = DFT<axis = 2>(u)"),
    (11, "c = Constant<value = bool {1}>() y = If(c) <"
         "then_branch = a () => (float[2, 4, 5, 6] p) { p = Softmax(x) },"
         "else_branch = b () => (float[2, 4, 5, 6] q) { q = Neg(x) }>"),
]  # fmt: skip


def joined_at(first, opset):
    second = model("g (float[] a) => (float[] b) { b = Identity(a) }", opset)
    return first.join(second, {"y": "a"})


@pytest.mark.parametrize(("old", "body"), CASES)
def test_a_node_means_the_same_in_every_later_opset(old, body):
    first = model(f"g (float[2, 4, 5, 6] x) => (float[] y) {{ {body} }}", old)
    expected = run(first, x=IMAGE)["y"]
    for new in (10, 11, 13, 14, 18, 21):
        if new > old:
            joined = joined_at(first, new)
            assert joined.opsets[""] == new
            close(run(joined, x=IMAGE)["b"], expected)


@pytest.mark.parametrize(
    ("old", "body", "why"),
    [
        (10, f"{SCALES} y = Resize(x, s)", "nearest pixel"),
        (11, f"{SCALES} y = Resize<coordinate_transformation_mode = "
             '"tf_half_pixel_for_nn">(x, s, s)', "tf_half_pixel_for_nn"),
        (7, f"{FOUR} y = BatchNormalization<spatial = 0>(x, c, c, c, c)", "spatial"),
        (9, "y = ThresholdedRelu(x)", "does not define"),
    ],
)  # fmt: skip
def test_a_node_with_no_equivalent_is_refused_by_name(old, body, why):
    first = model(f"g (float[2, 4, 5, 6] x) => (float[] y) {{ {body} }}", old)
    with pytest.raises(UnsupportedError, match=f"'y' from opset {old} to 21.*{why}"):
        joined_at(first, 21)


def with_function(body):
    return full(f"""
        <ir_version: 8, opset_import: ["" : 11, "local" : 1]>
        g (float[2, 4, 5, 6] x) => (float[] y) {{ y = local.F<k = 2, ks = [1]>(x) }}
        <domain: "local", opset_import: ["" : 11]>
        F <k, ks> (p) => (q) {{ {body} }}
    """)


@pytest.mark.parametrize(
    "body",
    [
        "q = Softmax(p)",
        "q = Softmax<axis: int = @k>(p)",
        "q = Concat<axis: int = @k>(p, p)",
        "r = ReduceMean<axes = [1]>(p) q = Unsqueeze<axes = [0]>(r)",
    ],
)
def test_functions_are_converted(body):
    first = with_function(body)
    close(run(joined_at(first, 21), x=IMAGE)["b"], run(first, x=IMAGE)["y"])


def test_a_function_attribute_cannot_become_an_input():
    with pytest.raises(UnsupportedError, match="ReduceSum"):
        joined_at(with_function("q = ReduceSum<axes: ints = @ks>(p)"), 21)


def custom(version, node="y = com.example.Op(x)"):
    return full(f"""<ir_version: 8, opset_import: ["" : 17, "com.example" : {version}]>
        g (float[n] x) => (float[n] y) {{ {node} }}""")


def test_versions_of_a_custom_domain_must_agree_where_both_use_it():
    assert custom(1).join(custom(2, "y = Neg(x)")).opsets["com.example"] == 1
    with pytest.raises(UnsupportedError, match=r"opset 1 to 2 of 'com.example'"):
        custom(1).join(custom(2))


def test_broadcasting_from_before_opset_7():
    first = model(
        """g (float[2, 4, 5, 6] x) => (float[] y) <float[6] c = {1, 2, 3, 4, 5, 6}> {
        s = Add(x, x) y = Mul<broadcast = 1>(s, c) }""",
        6,
    )
    scales = np.float32([1, 2, 3, 4, 5, 6])
    close(run(joined_at(first, 21), x=IMAGE)["b"], 2 * IMAGE * scales)


def test_a_forest_is_not_moved_to_the_opset_that_withdrew_it():
    def scaler(version):
        return full(f"""<ir_version: 10, opset_import: ["ai.onnx.ml" : {version}]>
            g (float[n, 64] x) => (float[n, 64] y) {{
                y = ai.onnx.ml.Scaler<offset = [0.0], scale = [1.0]>(x)
            }}""")

    rows = digits()[0][:5]
    joined = scaler(3).join(Model.load(forest()))
    onnx.checker.check_model(joined.to_proto())
    assert run(joined, x=rows)["output_probability"] == run(forest(), X=rows)["output_probability"]
    with pytest.raises(UnsupportedError, match="TreeEnsembleClassifier"):
        scaler(5).join(Model.load(forest()))
