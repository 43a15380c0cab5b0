"""Real exports, with no declaration."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

from asyncinfer._batching._proof import Layout, cost_follows_shapes, prove
from tests import models

from .checks import ROW_COUNTS, assert_same_answers, model_of, random_requests


@pytest.mark.parametrize("export", [models.digits_mlp, models.forest])
def test_scikit_learn(export):
    model = onnx.load_from_string(export())
    layout = prove(model).layout
    assert layout == Layout({"X": 0}, {entry.name: 0 for entry in model.graph.output})
    assert_same_answers(model, layout)
    assert cost_follows_shapes(model)


def test_minilm_with_a_pooling_head():
    model = onnx.load(models.minilm())
    head = model_of(
        "float x",
        """f = Cast<to=1>(attention_mask) m = Unsqueeze<axes=[-1]>(f)
        s = Shape(last_hidden_state) e = Expand(m, s) kept = Mul(last_hidden_state, e)
        total = ReduceSum<axes=[1], keepdims=0>(kept) n = ReduceSum<axes=[1], keepdims=0>(e)
        mean = Div(total, n) norm = ReduceL2<axes=[1]>(mean) y = Div(mean, norm)""",
    )
    model.graph.node.extend(head.graph.node)
    model.graph.output.extend(head.graph.output)
    layout = prove(model).layout
    assert {*layout.inputs.values(), *layout.outputs.values()} == {0}
    rng = np.random.default_rng(0)
    assert_same_answers(model, layout, [models.tokens(rng, 5, rows) for rows in ROW_COUNTS])
    assert cost_follows_shapes(model)


def test_quantised_minilm_is_refused():
    proof = prove(onnx.load(models.minilm("onnx/model_quantized.onnx")))
    assert proof.layout is None
    assert "(DynamicQuantizeLinear) takes its quantisation scale from all rows" in proof.reason


@pytest.mark.parametrize("stage", ["detect", "classify", "recognise"])
def test_ppocr(stage):
    model = onnx.load(models.ppocr(stage))
    layout = prove(model).layout
    assert layout == Layout({"x": 0}, {model.graph.output[0].name: 0})
    assert_same_answers(
        model, layout, random_requests(model, layout, length=64 if stage == "detect" else 48)
    )


def test_silero():
    model = onnx.load(models.silero())
    layout = prove(model).layout
    assert layout == Layout({"input": 0, "state": 1, "sr": None}, {"output": 0, "stateN": 1})
    requests = random_requests(model, layout, length=576)
    assert_same_answers(model, layout, [each | {"sr": np.array(16000)} for each in requests])
    assert not cost_follows_shapes(model)


def test_weights_are_not_needed():
    model = onnx.load_from_string(models.digits_mlp())
    expected = prove(model)
    for weights in model.graph.initializer:
        if weights.ByteSize() > 4096:
            weights.ClearField("raw_data")
            weights.ClearField("float_data")
            weights.data_location = onnx.TensorProto.EXTERNAL
    assert prove(model) == expected


def test_the_proof_does_not_import_onnx():
    code = "import sys, asyncinfer._batching._proof; sys.exit('onnx' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
