"""Finding the axes, and what declarations count for."""

import numpy as np
import onnx
import pytest

from asyncinfer._batching._proof import Layout, prove

from .checks import assert_same_answers, model_of


@pytest.mark.parametrize(
    ("inputs", "body", "expected"),
    [
        ("float[?,?] x, float[?,?] w", "y = MatMul(x, w)", {"x": 0, "w": None}),
        ("float[?,2] x, float[?] w", "y = Mul(x, w)", {"x": 0, "w": None}),
        ("float[-1,2] x, float[-1,2] w", "y = Mul(x, w)", {"x": 0, "w": 0}),
        ("float[time,batch] x", "y = Relu(x)", {"x": 1}),
        ("float[batch,?] x", "y = Softmax<axis=0>(x)", {"x": 1}),
        ("float[?,?] x, float[?,?] w", "t = Transpose(w) y = Add(x, t)", {"x": 0, "w": 1}),
    ],
)
def test_axes_are_found(inputs, body, expected):
    model = model_of(inputs, body)
    layout = prove(model).layout
    assert layout.inputs == expected
    assert_same_answers(model, layout)


def test_many_time_major_caches():
    caches = range(24)
    model = model_of(
        "float[1,?,4] x, " + ", ".join(f"float[?,?,4] past{i}" for i in caches),
        " ".join(f"y{i} = Concat<axis=0>(past{i}, x)" for i in caches),
        outputs=" ".join(f"y{i}" for i in caches),
    )
    assert set(prove(model).layout.inputs.values()) == {1}


def test_declared_axes_are_used_and_checked():
    model = model_of("float[?,?] x", "y = Transpose(x)")
    assert prove(model, {"x": 1}).layout == Layout({"x": 1}, {"y": 0})
    assert prove(model, {"y": 0}).layout == Layout({"x": 1}, {"y": 0})
    assert "declared with 0" in prove(model, {"x": 0, "y": 0}).reason
    assert "dynamic axis 2" in prove(model, {"x": 2}).reason
    assert "'z'" in prove(model, {"z": 0}).reason


def test_a_shared_output():
    model = model_of("float[N,4] x", "y = Relu(x) width = Shape<start=1>(x)", outputs="y width")
    layout = prove(model).layout
    assert layout.outputs == {"y": 0, "width": None}
    assert_same_answers(model, layout)


def test_an_input_with_an_initializer_is_that_constant():
    model = model_of("float[N,4] x, int64[1] axes", "y = ReduceSum(x, axes)")
    assert prove(model).layout is None
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([1]), "axes"))
    assert prove(model).layout == Layout({"x": 0}, {"y": 0})


def test_declared_shapes_are_not_evidence():
    model = model_of("float[N,4] x", "y = Softmax<axis=0>(x)")
    model.graph.output[0].type.CopyFrom(model.graph.input[0].type)
    assert prove(model).layout is None


@pytest.mark.parametrize("inputs", ["float[1,4] x", "float[] x", "seq(float[N]) x"])
def test_no_axis_to_batch(inputs):
    proof = prove(model_of(inputs, "y = Identity(x)"))
    assert proof.layout is None
    assert "input" in proof.reason.lower()
