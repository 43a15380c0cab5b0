import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from asyncinfer._errors import InvalidModelError
from asyncinfer._model._builder import ModelBuilder
from asyncinfer._model._schema import operator_schema
from tests.model.helpers import WEIGHT, X, close, model, names, run


@pytest.fixture
def builder():
    return ModelBuilder()


@pytest.fixture
def x(builder):
    return builder.input("x", np.float32, ["batch", 64])


def built(builder):
    result = builder.build()
    onnx.checker.check_model(result.to_proto(), full_check=True)
    return result


def test_a_built_model_runs(builder, x):
    weight = WEIGHT.copy()
    logits = builder.op("MatMul", x, builder.constant(weight))
    weight[:] = 0
    builder.output("y", builder.op("Softmax", logits, axis=1), description="chances")
    result = built(builder)
    (y,) = result.outputs
    assert (y.type_text, y.description) == ("float32[batch, 64]", "chances")
    assert result.opsets == {"": 21}
    powers = np.exp(X @ WEIGHT)
    close(run(result, x=X)["y"], powers / powers.sum(1, keepdims=True))


def test_attributes_take_the_schemas_type(builder, x):
    leaky = builder.op("LeakyRelu", x, alpha=2)
    turned = builder.op("Transpose", leaky, perm=np.array([1, 0]))
    builder.output("y", builder.op("Cast", turned, to=np.float64))
    shape = builder.constant([2])
    builder.output("sevens", builder.op("ConstantOfShape", shape, value=np.int8([7])))
    builder.output("floats", builder.op("Constant", value_floats=[1, 2]))
    builder.output("words", builder.op("Constant", value_strings=["é", b"b"]))
    builder.output("large", builder.op("Constant", value=WEIGHT))
    builder.output("index", builder.op("ArgMax", x, axis=np.int32(1), keepdims=False))
    nothing = builder.op("Optional", type=x.feature)
    builder.output("has", builder.op("OptionalHasElement", nothing))
    outputs = run(built(builder), x=X)
    close(outputs["y"], np.where(X < 0, 2 * X, X).T.astype(np.float64))
    close(outputs["sevens"], np.int8([7, 7]))
    close(outputs["floats"], np.float32([1, 2]))
    close(outputs["large"], WEIGHT)
    close(outputs["index"], X.argmax(1))
    assert (outputs["words"].tolist(), outputs["has"]) == (["é", "b"], False)


def test_a_sparse_attribute(builder):
    parts = numpy_helper.from_array(np.float32([5]), "v"), numpy_helper.from_array(np.int64([1]))
    sparse = helper.make_sparse_tensor(*parts, [3])
    builder.output("y", builder.op("Neg", builder.op("Constant", sparse_value=sparse)))
    close(run(built(builder))["y"], np.float32([0, -5, 0]))


@pytest.mark.parametrize(
    ("value", "dtype", "text"),
    [
        (0.5, None, "float32[]"),
        (np.float64(0.5), None, "float64[]"),
        ([[1, 2]], None, "int64[1, 2]"),
        (["a", "b"], None, "string[2]"),
        (np.arange(3, dtype=">i4"), None, "int32[3]"),
        (np.zeros((0, 2), np.uint8), None, "uint8[0, 2]"),
        ([1, 2, 3], ml_dtypes.int4, "int4[3]"),
        ([1.5], "bfloat16", "bfloat16[1]"),
    ],
)
def test_constants(builder, value, dtype, text):
    builder.output("y", builder.constant(value, dtype))
    result = built(builder)
    assert result.outputs[0].type_text == text
    stored = numpy_helper.to_array(result.to_proto().graph.initializer[0])
    assert stored.tolist() == np.asarray(value).tolist()


def test_optional_inputs_and_outputs_can_be_left_out(builder, x):
    builder.output("capped", builder.op("Clip", x, None, builder.constant(0.5)))
    ones = builder.constant(np.ones(64, np.float32))
    mean = builder.op("LayerNormalization", x, ones, None, outputs=["Mean"])
    builder.output("mean", mean)
    sequence = builder.op("Unsqueeze", x, builder.constant([1]))
    w, r = builder.constant(WEIGHT[None, :4]), builder.constant(WEIGHT[None, :4, :4])
    builder.output("last", builder.op("RNN", sequence, w, r, hidden_size=4, outputs=["Y_h"]))
    _, right = builder.op("Split", x, axis=1, num_outputs=2)
    _, top = builder.op("TopK", right, builder.constant([1]))
    builder.output("top", top)
    result = built(builder)
    assert result.to_proto().graph.node[3].output == ["", "last"]
    outputs = run(result, x=X)
    close(outputs["capped"], np.minimum(X, 0.5))
    close(outputs["mean"], X.mean(1, keepdims=True))
    close(outputs["top"][:, 0], X[:, 32:].argmax(1))


def test_subgraphs_capture_outer_values(builder, x):
    body = builder.subgraph()
    body.input("step", np.int64, [])
    body.output("again", body.input("go", bool, []))
    total = body.input("x", np.float32, ["batch", 64])
    yes, no = body.subgraph(), body.subgraph()
    yes.output("y", yes.op("Add", total, x))
    no.output("y", total)
    flag = builder.input("flag", bool, [], default=True)
    body.output("sum", body.op("If", flag, then_branch=yes, else_branch=no))
    looped = builder.op("Loop", builder.constant(3), None, x, body=body)
    builder.output("y", looped, shape=["batch", 64])
    result = built(builder)
    assert names(result.overridable_inputs) == ["flag"]
    close(run(result, x=X)["y"], 4 * X)
    close(run(result, x=X, flag=np.array(False))["y"], X)
    with pytest.raises(InvalidModelError, match="another builder"):
        builder.op("Neg", total)


def test_a_graph_proto_as_an_attribute(builder, x):
    branch = onnx.parser.parse_graph("b () => (float[batch, 64] y) { y = Neg(x) }")
    flag = builder.constant(True)
    builder.output("y", builder.op("If", flag, then_branch=branch, else_branch=branch))
    close(run(built(builder), x=X)["y"], -X)


def test_other_domains_are_imported_as_used(builder, x):
    scaled = builder.op("Scaler", x, domain="ai.onnx.ml", offset=[0], scale=[2])
    gelu = builder.op("QuickGelu", scaled, domain="com.microsoft", alpha=0.0)
    with pytest.raises(InvalidModelError, match="give its dtype"):
        builder.output("y", gelu)
    builder.output("y", builder.op("Neg", gelu), np.float32, ["batch", 64])
    labels = range(64)
    builder.output("map", builder.op("ZipMap", x, domain="ai.onnx.ml", classlabels_int64s=labels))
    result = built(builder)
    assert result.opsets == {"": 21, "ai.onnx.ml": 4, "com.microsoft": 1}
    close(run(result, x=X)["y"], -X)


def test_a_feature_gives_an_input_its_type(builder):
    (sequence,) = model("g (seq(float[2]) s) => (int64 n) { n = SequenceLength(s) }").inputs
    builder.output("n", builder.op("SequenceLength", builder.input("items", sequence)))
    assert run(built(builder), items=[np.float32([1, 2])] * 3)["n"] == 3


def test_dynamic_dimensions_stay_distinct(builder):
    a, b = (builder.input(name, np.float32, [None, "k"]) for name in "ab")
    builder.output("p", builder.op("NonZero", a))
    builder.output("q", builder.op("NonZero", b))
    builder.output("r", builder.op("Concat", a, b, axis=0))
    result = built(builder)
    assert [y.shape for y in result.outputs] == [(2, None), (2, None), (None, "k")]
    assert run(result, a=X, b=X[:1])["r"].shape == (4, 64)


def test_any_name_is_free_for_an_input_or_output(builder, x):
    first = builder.op("Neg", x)
    second = builder.op("Neg", builder.op("Add", first, builder.input("Neg", np.float32, [])))
    for name, value in ("Add", second), ("again", second), ("constant", x):
        builder.output(name, value)
    outputs = run(built(builder), x=X, Neg=np.array(1, np.float32))
    close(outputs["Add"], X - 1)
    close(outputs["again"], X - 1)
    close(outputs["constant"], X)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda b, x: b.op("Matmul", x, x), "did you mean 'MatMul'"),
        (lambda b, x: b.op("Scaler", x), "domain='ai.onnx.ml'"),
        (lambda b, x: b.op("Attention", x, x, x), "came in opset 23"),
        (lambda b, x: b.op("Upsample", x, x), "withdrawn"),
        (lambda b, x: b.op("Softmax", x, axes=1), "did you mean 'axis'"),
        (lambda b, x: b.op("Scaler", x, domain="ai.onnx.ml", scal=[1]), "did you mean 'scale'"),
        (lambda b, x: b.op("ReduceSum", x, axes=[1]), "'axes' is an input"),
        (lambda b, x: b.op("Softmax", x, axis=1.5), "must be int, got 1.5"),
        (lambda b, x: b.op("Transpose", x, perm="10"), "must be ints"),
        (lambda b, x: b.op("Op", x, domain="org.example", a=object()), "'a' of Op"),
        (lambda b, x: b.op("Concat", x), "needs the attribute 'axis'"),
        (lambda b, x: b.op("Add", x), r"takes 2 inputs \(A, B\), got 1"),
        (lambda b, x: b.op("Add", None, x), "needs its input 'A'"),
        (lambda b, x: b.op("Add", x, 1.0), "constant"),
        (lambda b, x: b.op("Not", x), r"Not\(float32\[batch, 64\]\)"),
        (lambda b, x: b.op("Softmax", x, axis=5), "axis"),
        (lambda b, x: b.op("Neg", x, outputs=2), "gives 1 output"),
        (lambda b, x: b.op("Dropout", x, outputs=["masks"]), "did you mean 'mask'"),
        (lambda b, x: b.op("Neg", ModelBuilder().constant(1)), "another builder"),
        (lambda b, x: b.input("x", np.float32, []), "already"),
        (lambda b, x: b.input("z", np.float32), "give its shape"),
        (lambda b, x: b.input("z", "datetime64", []), "not an ONNX element type"),
        (lambda b, x: b.input("z", np.float32, [1.5]), "a size is"),
        (lambda b, x: b.input("z", np.float32, [2], default=[1]), "default of 'z'"),
        (lambda b, x: b.constant(1.5, np.int32), "fraction"),
        (lambda b, x: b.constant([[1], [1, 2]]), "constant"),
        (lambda b, x: b.output("z", x, shape=[2, 3]), r"not float32\[2, 3\]"),
    ],
)
def test_a_wrong_call_fails_at_once_and_changes_nothing(builder, x, call, words):
    builder.output("y", builder.op("Neg", x))
    before = builder.build().to_proto()
    with pytest.raises(InvalidModelError, match=words):
        call(builder, x)
    assert builder.build().to_proto() == before


def test_what_cannot_be_built(builder):
    with pytest.raises(InvalidModelError, match="no outputs"):
        builder.build()
    with pytest.raises(InvalidModelError, match="no opset 999"):
        ModelBuilder(opset=999)


def test_operator_schema():
    conv = operator_schema("Conv", opset=21, domain="ai.onnx")
    assert [(i.name, i.optional) for i in conv.inputs] == [("X", False), ("W", False), ("B", True)]
    assert (conv.min_inputs, conv.max_inputs, names(conv.outputs)) == (2, 3, ["Y"])
    assert (conv.attributes["auto_pad"].default, conv.since_version) == ("NOTSET", 11)
    assert (conv.attributes["pads"].type, conv.attributes["pads"].default) == ("ints", None)
    concat = operator_schema("Concat")
    assert concat.max_inputs is None
    assert concat.attributes["axis"].required
    assert operator_schema("Softmax", opset=12).attributes["axis"].default == 1


def test_every_operator_has_a_schema():
    for schema in onnx.defs.get_all_schemas_with_history():
        found = operator_schema(schema.name, opset=schema.since_version, domain=schema.domain)
        assert found.attributes.keys() == schema.attributes.keys()
