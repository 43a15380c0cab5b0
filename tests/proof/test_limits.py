"""The proof's effort is bounded. Each of these would take hours or all memory if it were not."""

import onnx
import pytest

from asyncinfer._batching._proof import cost_follows_shapes, prove
from asyncinfer._batching._proof._effort import MAX_DEPTH, MAX_STEPS

from .checks import model_of

X = "float[N,S] x"
HEADER = '<domain: "local", opset_import: ["" : 21, "local" : 1]>'


def calling(bodies):
    functions = " ".join(f"{HEADER} F{i} (a) => (b) {{ {body} }}" for i, body in enumerate(bodies))
    return model_of(X, "y = local.F0(x)", functions=functions)


def assert_past_limit(model, words):
    proof = prove(model)
    assert proof.layout is None
    assert words in proof.reason
    assert not cost_follows_shapes(model)


def test_ten_times_the_steps():
    model = model_of(X, "y = Relu(x)")
    one_node = onnx.GraphProto(node=model.graph.node).SerializeToString()
    model.graph.MergeFromString(one_node * 10 * MAX_STEPS)
    assert_past_limit(model, f"{MAX_STEPS:,} steps")


def test_functions_that_double_at_each_level():
    bodies = [f"t = local.F{i + 1}(a) b = local.F{i + 1}(t)" for i in range(30)]
    assert_past_limit(calling([*bodies, "b = Relu(a)"]), f"{MAX_STEPS:,} steps")


def test_ten_times_the_depth():
    def chain(depth):
        return calling([*(f"b = local.F{i}(a)" for i in range(1, depth)), "b = Relu(a)"])

    assert prove(chain(MAX_DEPTH)).layout is not None
    assert_past_limit(chain(10 * MAX_DEPTH), f"{MAX_DEPTH} deep")


def test_a_recursive_function():
    assert_past_limit(calling(["b = local.F1(a)", "b = local.F0(a)"]), "calls itself")


def test_nested_loops_that_each_need_a_second_pass():
    body = "n0 = Identity(x)"
    for i in range(1, 21):
        body = f"""l{i} = Loop("", "", x) <body = b (i{i}, c{i}, s{i}) => (c{i}, t{i}) {{
            {body} t{i} = Concat<axis=1>(s{i}, n{i - 1}) }}> n{i} = Identity(l{i})"""
    assert_past_limit(model_of(X, body, outputs="n20"), f"{MAX_STEPS:,} steps")


@pytest.mark.parametrize(
    "step",
    ["Mul(v{0}, v{0})", "Concat<axis=0>(v{0}, v{0})", "Tile(v{0}, big)", "Mul(v{0}, big)"],
)
@pytest.mark.parametrize("start", ["Identity(big)", "Add(width, big)", "ConstantOfShape(big)"])
def test_constants_and_sizes_that_explode(start, step):
    chain = " ".join(f"v{i + 1} = {step.format(i)}" for i in range(200))
    body = f"big = Constant<value_ints=[2000000000]>() width = Shape<start=1>(x) v0 = {start}"
    assert prove(model_of(X, f"{body} {chain} y = Relu(x)")).layout is not None


def test_a_search_with_too_many_choices():
    names = [f"x{i}" for i in range(200)]
    inputs = ", ".join(f"float[?,?,?] {name}" for name in names)
    proof = prove(model_of(inputs, f"s = Sum({', '.join(names)}) y = ReduceSum(s)"))
    assert proof.layout is None
