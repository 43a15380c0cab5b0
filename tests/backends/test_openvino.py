import threading

import numpy as np
import pytest

from asyncinfer._errors import RunError, UnsupportedError
from asyncinfer._values import close_enough
from asyncinfer.backends import Call
from tests.backends.helpers import differs, f32, load, run
from tests.backends.node_cases import data, matches, node_cases
from tests.models import bare, forest, minilm, parse, ppocr, silero, tokens

rng = np.random.default_rng(0)


def check_against_onnxruntime(session, reference, inputs, threads=1):
    outputs, call = [output.name for output in reference.get_outputs()], Call(threads)
    assert close_enough(reference.run(None, inputs), session.run(inputs, outputs, call))
    assert call.seconds > 0


@pytest.mark.parametrize(
    ("stage", "shape"),
    [("detect", (1, 3, 64, 96)), ("classify", (2, 3, 48, 192)), ("recognise", (2, 3, 48, 96))],
)
def test_ocr_models_agree(openvino, stage, shape):
    assert differs(openvino, ppocr(stage)) is None
    inputs = {"x": rng.random(shape, np.float32)}
    check_against_onnxruntime(load(openvino, ppocr(stage)), bare(str(ppocr(stage))), inputs)


def test_silero_agrees_whatever_its_rate(openvino):
    assert differs(openvino, silero()) is None
    session, reference = load(openvino, silero(), threads=2), bare(str(silero()))
    assert session.widen()
    # In 32 bits the last rate would be 16000.
    for rate, samples, threads in ((16000, 576, 1), (8000, 288, 2), (2**32 + 16000, 288, 1)):
        inputs = {
            "input": rng.random((3, samples), np.float32),
            "state": rng.random((2, 3, 128), np.float32),
            "sr": np.array(rate),
        }
        check_against_onnxruntime(session, reference, inputs, threads)


def test_minilm_runs_and_is_right_after_bad_tokens_and_stops(openvino):
    assert "indices" in differs(openvino, minilm())
    session, reference = load(openvino, minilm()), bare(str(minilm()))
    good = tokens(rng, 9)
    check_against_onnxruntime(session, reference, good)
    with pytest.raises(RunError, match=r"word_embeddings.*out of range"):
        run(session, "last_hidden_state", **good | {"input_ids": np.full((1, 9), 30522)})
    with pytest.raises(RunError):
        run(session, "last_hidden_state", **tokens(rng, 600))
    check_against_onnxruntime(session, reference, good)
    call = Call()
    threading.Timer(0.05, call.stop).start()
    with pytest.raises(RunError, match="stopped"):
        session.run(tokens(rng, 256, rows=32), ["last_hidden_state"], call)
    check_against_onnxruntime(session, reference, good)


def test_a_float_classifier_may_share_a_graph(openvino):
    model = parse(
        """g (float[n, 2] x) => (int64[n] y) <float[2, 2] w = {0, 1, 1, 0}, int64[2] c = {7, 9}> {
            scores = MatMul(x, w)
            best = ArgMax <axis = 1, keepdims = 0> (scores)
            y = Gather(c, best)
        }"""
    )
    assert differs(openvino, model) is None
    assert run(load(openvino, model), x=f32([1, 0], [0, 1], [1, 1])).tolist() == [9, 7, 7]


@pytest.mark.parametrize(
    ("graph", "good", "bad"),
    [
        ("g (int64[n] x) => (int64[n] y) { y = Identity(x) }", [2**24 - 1], [2**31]),
        ("g (int32[n] x) => (int32[n] y) { y = Mul(x, x) }", np.int32([4095]), np.int32([4097])),
        ("g (uint8[n] x) => (uint8[n] y) { y = Add(x, x) }", np.uint8([127]), np.uint8([128])),
        ("g (int64[n] x) => (int64[1] y) { y = ReduceSum(x) }", [1, 2], [2**23] * 300),
        ("g (int64[n] x) => (uint8[n] y) { y = Cast <to = 2> (x) }", [255], [256]),
        ("g (float[n] x) => (int64[n] y) { y = Cast <to = 7> (x) }", f32(-1.7), f32(1e10)),
        ("g (float[n] x) => (float[n] y) { y = Relu(x) }", f32(1), f32(np.nan)),
        ("g (float[n] x) => (float[n] y) { y = Relu(x) }", f32(1), f32()),
        ("g (float[n] x) => (float y) <int64 i = {1}> { y = Gather(x, i) }", f32(1, 2), f32(1)),
        (
            """g (float[n] x) => (int64 y) <int64 two = {2}> {
                size = Size(x) less = Sub(size, two) y = Div(less, two)
            }""",
            f32(1, 2, 3, 4, 5),
            f32(1),
        ),
    ],
)
def test_an_input_that_it_would_get_wrong_is_an_error(openvino, graph, good, bad):
    session = load(openvino, parse(graph))
    with pytest.raises(RunError, match="OpenVINO"):
        run(session, x=np.asarray(bad))
    check_against_onnxruntime(session, bare(parse(graph)), {"x": np.asarray(good)})


@pytest.mark.parametrize(
    ("graph", "reason"),
    [
        ("g (int64[n] x) => (int64[n] y) { y = Add(x, x) }", "32 bits"),
        ("g (float[n] x) => (int64[n] y) { y = Cast <to = 7> (x) }", "integer arithmetic"),
        ("g (float x) => (float y) <float m = {-inf}> { y = Max(x, m) }", "infinite"),
        ("g (float x, float w) => (float y) <float w = {1}> { y = Add(x, w) }", "override"),
    ],
)
def test_known_differences_are_named(openvino, graph, reason):
    assert reason in differs(openvino, parse(graph))


@pytest.mark.parametrize(
    "graph",
    [
        "g (int64[n] x) => (int64[n] y) { y = Div(x, x) }",
        "g (int64 x) => (bool y) <int64 c = {4294967296}> { y = Equal(x, c) }",
        "g (float x) => (float y) { d = Cast <to = 11> (x) e = Exp(d) y = Cast <to = 1> (e) }",
        "g (float x) => (float y) { h = Cast <to = 10> (x) y = Cast <to = 1> (h) }",
        "g (bfloat16[n] x) => (bfloat16[n] y) { y = Identity(x) }",
        "g (float[n] x, int64[2] p) => (float[m] y) { y = Pad(x, p) }",
        """g (float[n] x, bool c) => (float y) { y = If(c) <
            then_branch = a () => (float p) <int64 i = {5}> { p = Gather(x, i) },
            else_branch = b () => (float q) <float z = {0}> { q = Identity(z) }> }""",
    ],
)
def test_what_cannot_be_checked_is_refused(openvino, graph):
    with pytest.raises(UnsupportedError, match="OpenVINO cannot run"):
        load(openvino, parse(graph))


def test_quantised_and_tree_models_are_refused(openvino):
    for model in (minilm("onnx/model_quantized.onnx"), forest()):
        assert not openvino.info.supports(model)
        assert differs(openvino, model)


def test_a_missing_input_is_not_filled_from_the_call_before(openvino):
    session = load(openvino, parse("g (float[n] x, float[n] z) => (float[n] y) { y = Add(x, z) }"))
    assert run(session, x=f32(1), z=f32(2)) == 3
    with pytest.raises(RunError, match="'z'"):
        run(session, x=f32(1))


def test_options(openvino, tmp_path):
    path = tmp_path / "no extension"
    path.write_bytes(parse("g (float[n] x) => (float[n] y) { y = Neg(x) }").SerializeToString())
    session = load(openvino, path, threads=2, intra_op_threads=2, precision="bfloat16")
    assert (session.fixed_threads, session.widen(), run(session, x=f32(1))) == (2, False, -1)
    with pytest.raises(UnsupportedError, match="NO_SUCH_KEY"):
        load(openvino, path, config={"NO_SUCH_KEY": "1"})


@pytest.mark.slow
def test_no_node_test_gets_a_wrong_answer(openvino):
    answered, wrong = 0, []
    for case in node_cases():
        inputs, expected = data(case)
        try:
            actual = load(openvino, case.model).run(inputs, list(expected), Call())
        except (UnsupportedError, RunError):
            continue
        answered += 1
        if not matches(case, list(expected.values()), actual):
            wrong.append(case.name)
    assert not wrong
    assert answered > 800
