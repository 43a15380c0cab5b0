"""Small graphs: what is accepted runs the same in a batch, and each kind of coupling is refused."""

import numpy as np
import pytest

from asyncinfer._batching._proof import prove
from tests.models import bare

from .checks import assert_same_answers, model_of

MATRIX, SEQUENCE, IMAGE = "float[N,4] x", "float[N,S,4] x", "float[N,2,H,W] x"

# Cases use these by name. `rows` and `steps` are the first two sizes of `x`, as vectors.
PRELUDE = """
    zero = Constant<value_int=0>() one = Constant<value_int=1>() half = Constant<value_float=0.5>()
    i0 = Constant<value_ints=[0]>() i1 = Constant<value_ints=[1]>() i2 = Constant<value_ints=[2]>()
    i4 = Constant<value_ints=[4]>() rest = Constant<value_ints=[-1]>()
    shape = Shape(x) rows = Gather(shape, i0) steps = Gather(shape, i1)
    count = Gather(shape, zero) length = Gather(shape, one)
"""
RNN = "float[1,8,4] w, float[1,8,2] r"
OWN_ROW = "n = Range(zero, count, one) number = Unsqueeze(n, i1)"


def ints(*values):
    return f"Constant<value_ints={list(values)}>()"


def floats(*values):
    return f"Constant<value_floats={[float(value) for value in values]}>()"


def branches(then, otherwise):
    return f"<then_branch = t () => (a) {{ a = {then} }}, else_branch = e () => (b) {{ b = {otherwise} }}>"  # noqa: E501


def loop(body):
    """Runs `body`, from `s` to `next` and `go`, `length` times."""
    signature = "(int64 i, bool c, float[?,?] s) => (bool go, float[?,?] next)"
    return f'y = Loop(length, "", x) <body = b {signature} {{ {body} }}>'


ACCEPTED = {
    "softmax": (MATRIX, "y = Softmax(x)"),
    "flatten": (IMAGE, "t = Concat<axis=0>(rows, rest) y = Reshape(x, t)"),
    "baked width": ("float[N,2,2] x", "t = Concat<axis=0>(rest, i4) y = Reshape(x, t)"),
    "tokens folded": (
        SEQUENCE,
        """f = Flatten<axis=2>(x) g = Softmax(f)
        t = Concat<axis=0>(rest, steps, i4) y = Reshape(g, t)""",
    ),
    "time-major tokens folded": (
        SEQUENCE,
        """p = Transpose<perm=[1,0,2]>(x) f = Flatten<axis=2>(p) g = Softmax(f)
        t = Shape(p) y = Reshape(g, t)""",
    ),
    "heads folded": (
        SEQUENCE,
        """t = Concat<axis=0>(rows, steps, i2, i2) h = Reshape(x, t)
        p = Transpose<perm=[0,2,1,3]>(h) n = Mul(rows, i2) u = Concat<axis=0>(n, steps, i2)
        q = Reshape(p, u) k = Transpose<perm=[0,2,1]>(q) s = MatMul(q, k)
        v = Concat<axis=0>(rows, i2, steps, steps) y = Reshape(s, v)""",
    ),
    "class token": (
        SEQUENCE,
        """t = Concat<axis=0>(rows, i1, i4) n = Shape(t)
        ones = ConstantOfShape<value = int64[1] {1}>(n) m = Mul(ones, rest) e = Equal(t, m)
        u = Where(e, ones, t) c = Expand(half, u) y = Concat<axis=1>(c, x)""",
    ),
    "causal mask": (
        SEQUENCE,
        """t = Concat<axis=0>(steps, steps) full = Expand(half, t) m = Trilu(full)
        s = Einsum<equation="bid,bjd->bij">(x, x) y = Add(s, m)""",
    ),
    "positions": (
        SEQUENCE,
        "p = Range(zero, length, one) f = Cast<to=1>(p) u = Unsqueeze(f, i1) y = Add(x, u)",
    ),
    "own row by coordinates": (
        SEQUENCE + ", int64[N,1] at",
        OWN_ROW + " i = Concat<axis=-1>(number, at) y = GatherND(x, i)",
    ),
    "own row, flattened": (
        "float[N,S] x",
        OWN_ROW
        + """ start = Mul(number, steps) at = ArgMax<axis=1>(x) i = Add(at, start)
        f = Reshape(x, rest) y = Gather(f, i)""",
    ),
    "top k": (MATRIX, "v, i = TopK(x, i2) y = GatherElements<axis=1>(x, i)"),
    "slice of all rows": (MATRIX, "y = Slice(x, i0, rows, i0)"),
    "resize to sizes": (
        IMAGE,
        't = Concat<axis=0>(rows, steps, i4, i4) y = Resize<mode="linear">(x, "", "", t)',
    ),
    "lstm with lengths": (
        f"float[S,N,4] x, {RNN}, int32[N] lengths, float[1,N,2] h",
        'all, y = LSTM<hidden_size=2>(x, w, r, "", lengths, h, h)',
    ),
    "shared condition": (MATRIX + ", bool c", "y = If(c) " + branches("Neg(x)", "Abs(x)")),
    "growing loop": (MATRIX, loop("go = Identity(c) next = Concat<axis=1>(s, x)")),
    "scan over time": (
        SEQUENCE + ", float[N,4] h",
        """last, y = Scan(h, x) <num_scan_inputs=1, scan_input_axes=[1], body = b
        (float[?,?] s, float[?,?] e) => (float[?,?] n, float[?,?] o)
        { n = Add(s, e) o = Tanh(n) }>""",
    ),
    "unbind and stack": (
        MATRIX,
        "s = SplitToSequence<axis=1, keepdims=0>(x) y = ConcatFromSequence<axis=0, new_axis=1>(s)",
    ),
    "static quantisation": (MATRIX, "q = QuantizeLinear(x, half) y = DequantizeLinear(q, half)"),
    "quantised operators": (
        MATRIX,
        """z = Constant<value = uint8 {128}>() q = QuantizeLinear(x, half, z)
        c = com.microsoft.QLinearConcat<axis=1>(half, z, q, half, z, q, half, z)
        y = com.microsoft.QLinearAdd(c, half, z, c, half, z, half, z)""",
    ),
    "classes": (
        MATRIX,
        f"""i = ArgMax<axis=1>(x) c = {ints(5, 6, 7, 8)}
        e = ai.onnx.ml.ArrayFeatureExtractor(c, i) y = Reshape(e, rest)""",
    ),
    "linear model": (
        MATRIX,
        """s = ai.onnx.ml.Scaler<offset=[1.0], scale=[2.0]>(x)
        n = ai.onnx.ml.Normalizer<norm="L1">(s)
        y = ai.onnx.ml.LinearRegressor<coefficients=[1.0,2.0,3.0,4.0], intercepts=[0.0]>(n)""",
    ),
    "fused attention": (
        SEQUENCE + ", float[4,12] w, float[12] b, int32[N,S] mask, float[4] g",
        """a = com.microsoft.Attention<num_heads=2>(x, w, b, mask)
        n = com.microsoft.SkipLayerNormalization(a, x, g) y = com.microsoft.BiasGelu(n, g)""",
    ),
    "multi-head attention": (
        SEQUENCE + ", int32[N,S] mask",
        'y = com.microsoft.MultiHeadAttention<num_heads=2>(x, x, x, "", mask)',
    ),
    "fused embeddings": (
        "int32[N,S] x, float[2,4] words, float[9,4] places, float[4] g",
        'y, i = com.microsoft.EmbedLayerNormalization(x, "", words, places, "", g, g)',
    ),
    "fused rotation": (
        SEQUENCE + ", int64[N,S] at, float[9,2] cos, float[9,2] sin",
        "y = com.microsoft.RotaryEmbedding(x, at, cos, sin)",
    ),
}

# Each names the operator that the refusal must blame.
REFUSED = {
    "mean of rows": ("ReduceMean", MATRIX, "m = ReduceMean(x, i0) y = Sub(x, m)"),
    "maximum of all": ("ReduceMax", MATRIX, "m = ReduceMax(x) y = Div(x, m)"),
    "softmax of rows": ("Softmax", MATRIX, "y = Softmax<axis=0>(x)"),
    "running sum": ("CumSum", MATRIX, "y = CumSum(x, zero)"),
    "similarities": ("MatMul", MATRIX, "t = Transpose(x) y = MatMul(x, t)"),
    "covariance": ("Gemm", MATRIX, "y = Gemm<transA=1>(x, x)"),
    "bare squeeze": ("Squeeze", "float[N,1] x", "y = Squeeze(x)"),
    "broadcast at one row": ("Add", MATRIX, "m = ReduceSum<keepdims=0>(x, i1) y = Add(x, m)"),
    "baked batch": ("Reshape", MATRIX, "t = Concat<axis=0>(i1, rest) y = Reshape(x, t)"),
    "uneven reshape": ("Reshape", "float[N,6] x", "t = Concat<axis=0>(rest, i4) y = Reshape(x, t)"),
    "reshape as transpose": ("Reshape", MATRIX, "t = Concat<axis=0>(i4, rows) y = Reshape(x, t)"),
    "unfolded in the wrong order": (
        "Reshape",
        MATRIX,
        "t = Transpose(x) f = Reshape(t, rest) y = Reshape(f, shape)",
    ),
    "flat output": ("Reshape", MATRIX, "y = Reshape(x, rest)"),
    "first row": ("Gather", MATRIX, "y = Gather(x, i0)"),
    "first rows": ("Slice", MATRIX, "y = Slice(x, i0, i4, i0)"),
    "as many columns as rows": ("Slice", MATRIX, "y = Slice(x, i0, rows, i1)"),
    "padded rows": ("Pad", MATRIX, f"p = {ints(1, 0, -1, 0)} y = Pad(x, p)"),
    "triangle": ("Trilu", MATRIX, "y = Trilu(x)"),
    "row count": ("Div", MATRIX, "n = Cast<to=1>(rows) y = Div(x, n)"),
    "row count as output": ("Identity", MATRIX, "y = Identity(shape)"),
    "row numbers": ("Cast", MATRIX, OWN_ROW + " f = Cast<to=1>(number) y = Add(x, f)"),
    "column past its row": (
        "Add",
        "float[N,4] x, int64[N,1] at",
        OWN_ROW + " s = Mul(number, i4) i = Add(s, at) f = Reshape(x, rest) y = Gather(f, i)",
    ),
    "row number as column": (
        "Concat",
        "float[N,4] x, int64[N,1] at",
        OWN_ROW + " i = Concat<axis=1>(at, number) y = GatherND(x, i)",
    ),
    "noise on shared values": (
        "RandomNormal",
        MATRIX,
        "n = RandomNormal<shape=[4]>() y = Add(x, n)",
    ),
    "training dropout": ("Dropout", MATRIX + ", bool on", "y = Dropout(x, half, on)"),
    "training batch norm": (
        "BatchNormalization",
        MATRIX + ", float[4] p",
        "y, m, v = BatchNormalization<training_mode=1>(x, p, p, p, p)",
    ),
    "dynamic quantisation": ("DynamicQuantizeLinear", MATRIX, "y, s, z = DynamicQuantizeLinear(x)"),
    "scale by row": ("QuantizeLinear", MATRIX + ", float[3] s", "y = QuantizeLinear<axis=0>(x, s)"),
    "resized rows": ("Resize", MATRIX, f's = {floats(2, 1)} y = Resize(x, "", s)'),
    "neighbour's NaN": (
        "Resize",
        MATRIX,
        f's = {floats(1, 2)} y = Resize<mode="linear">(x, "", s)',
    ),
    "pool indices": ("MaxPool", "float[N,1,4] x", "p, y = MaxPool<kernel_shape=[2]>(x)"),
    "rows as time": ("LSTM", f"float[N,1,4] x, {RNN}", "y = LSTM<hidden_size=2>(x, w, r)"),
    "one length for all": (
        "LSTM",
        f"float[3,N,4] x, {RNN}, int32[1] n",
        'y = LSTM<hidden_size=2>(x, w, r, "", n)',
    ),
    "non-zero": ("NonZero", MATRIX, "y = NonZero(x)"),
    "branch on data": ("If", "bool[N,1] x", "y = If(x) " + branches("Not(x)", "Identity(x)")),
    "branch on the row count": (
        "Equal",
        MATRIX,
        "c = Equal(rows, i1) y = If(c) " + branches("Neg(x)", "Abs(x)"),
    ),
    "coupling in a rare branch": (
        "Softmax",
        MATRIX + ", bool c",
        "y = If(c) " + branches("Neg(x)", "Softmax<axis=0>(x)"),
    ),
    "loop that turns its state": ("Loop", MATRIX, loop("go = Identity(c) next = Transpose(s)")),
    "loop until converged": ("Loop", MATRIX, loop("go = Less(s, half) next = Tanh(s)")),
    "vector of features": (
        "Normalizer",
        MATRIX,
        "m = ReduceSum<keepdims=0>(x, i1) y = ai.onnx.ml.Normalizer(m)",
    ),
    "unknown operator": ("Mystery", MATRIX, "y = local.Mystery(x)"),
}


@pytest.mark.parametrize("name", ACCEPTED)
def test_accepted(name):
    inputs, body = ACCEPTED[name]
    model = model_of(inputs, PRELUDE + body)
    proof = prove(model)
    assert proof.layout is not None, proof.reason
    for entry in model.graph.input:
        names = [dim.dim_param for dim in entry.type.tensor_type.shape.dim]
        assert proof.layout.inputs[entry.name] == (names.index("N") if "N" in names else None)
    assert_same_answers(model, proof.layout)


@pytest.mark.parametrize("name", REFUSED)
def test_refused(name):
    op_type, inputs, body = REFUSED[name]
    proof = prove(model_of(inputs, PRELUDE + body))
    assert proof.layout is None
    assert f"({op_type})" in proof.reason
    assert "malformed" not in proof.reason


@pytest.mark.parametrize(("opset", "accepted"), [(12, False), (13, True), (1000, False)])
def test_softmax_depends_on_the_opset(opset, accepted):
    model = model_of("float[4,N] x", "y = Softmax<axis=0>(x)", opset=opset)
    assert (prove(model).layout is not None) == accepted


def test_linear_resize_does_spread_a_neighbours_nan():
    _, inputs, body = REFUSED["neighbour's NaN"]
    x = np.array([[1] * 4, [np.nan] * 4], np.float32)
    (y,) = bare(model_of(inputs, body)).run(None, {"x": x})
    assert np.isnan(y[0]).any()


def test_decoder_step_with_a_growing_cache():
    model = model_of(
        "float[N,2,S,4] x, float[N,2,P,4] keys, float[N,2,P,4] values, int64[N,S] at, "
        "float[9,2] cos, float[9,2] sin",
        """q = RotaryEmbedding(x, cos, sin, at)
        y, new_keys, new_values = Attention<is_causal=1>(q, q, x, "", keys, values)""",
        outputs="y new_keys new_values",
        opset=23,
    )
    layout = prove(model).layout
    assert layout.inputs == {"x": 0, "keys": 0, "values": 0, "at": 0, "cos": None, "sin": None}
    assert_same_answers(model, layout)


@pytest.mark.parametrize(
    ("call", "accepted"), [("<along=1>", True), ("<along=0>", False), ("", False)]
)
def test_functions_pass_their_attributes_on(call, accepted):
    header = '<domain: "local", opset_import: ["" : 21, "local" : 1]>'
    functions = f"""
        {header} Outer <along> (a) => (b) {{ b = local.Inner<axis: int = @along>(a) }}
        {header} Inner <axis: int = 0> (a) => (b) {{ b = Softmax<axis: int = @axis>(a) }}"""
    model = model_of(MATRIX, f"y = local.Outer{call}(x)", functions=functions)
    assert (prove(model).layout is not None) == accepted
