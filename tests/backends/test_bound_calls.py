"""Tiny calls that recur, which ONNX Runtime makes on bound buffers."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import asyncinfer
from asyncinfer.backends import Call
from asyncinfer.backends._onnxruntime import _session
from asyncinfer.backends._onnxruntime._backend import OnnxRuntimeBackend
from tests.backends.helpers import f32, load
from tests.backends.node_cases import data, matches, node_cases
from tests.models import bare, parse


@pytest.fixture(autouse=True)
def bind_at_once(monkeypatch):
    monkeypatch.setattr(_session, "BINDING_PERIOD", 1)


def recurring(model, *outputs):
    session = load(OnnxRuntimeBackend(), parse(model) if type(model) is str else model)
    call = Call()
    call.inline = call.recurs = True
    return session, lambda **inputs: session.run(inputs, outputs, call)


def test_each_answer_is_its_callers_own():
    session, run = recurring("m (float[n] x, float s) => (float[n] y) { y = Mul(x, s) }", "y")
    answers = [run(x=f32(n, 0, 1)[::2], s=np.array(n, np.float32))[0] for n in range(5)]
    assert session._bound
    assert [answer.tolist() for answer in answers] == [[n * n, n] for n in range(5)]
    assert all(answer.base is None for answer in answers[1:])


def test_outputs_that_no_operator_writes():
    model = "m (float[1] x) => (float[1] x, float[1] w) <float[1] w = {7}> { unused = Neg(x) }"
    _, run = recurring(model, "x", "w")
    assert [np.concatenate(run(x=f32(n))).tolist() for n in range(3)] == [[0, 7], [1, 7], [2, 7]]


@pytest.mark.parametrize("lengths", [(3, 3, 1, 3), (1, 1, 3, 0)])
def test_an_output_may_change_its_shape(lengths):
    _, run = recurring("m (float[3] x) => (int64[1, k] y) { y = NonZero(x) }", "y")
    for length in lengths:
        (indices,) = run(x=(np.arange(3) < length).astype(np.float32))
        assert indices.tolist() == [list(range(length))]


def test_an_error_is_raised_and_leaves_no_trace():
    model = "m (int64[1] i) => (float[1] y) <float[2] t = {5, 6}> { y = Gather(t, i) }"
    _, run = recurring(model, "y")
    for _ in range(2):
        assert [run(i=np.array([n]))[0].item() for n in (0, 1, 0)] == [5, 6, 5]
        with pytest.raises(asyncinfer.RunError, match="out of data bounds"):
            run(i=np.array([2]))


def test_a_seeded_model_keeps_its_sequence():
    model = "m (float[1] x) => (float[1] y) { y = RandomUniformLike<seed = 1.0>(x) }"
    (_, run), engine = recurring(model, "y"), bare(parse(model))
    for _ in range(3):
        assert run(x=f32(0)) == engine.run(None, {"x": f32(0)})


def test_threads_never_share_a_buffer():
    _, run = recurring("m (float[1] x) => (float[1] y) { y = Neg(x) }", "y")
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda n: run(x=f32(n))[0].item(), range(2000)))
    assert answers == [-n for n in range(2000)]


def test_every_operator_gives_the_same_after_other_inputs():
    bound = 0
    for case in node_cases():
        inputs, expected = data(case)
        try:
            session, run = recurring(case.model, *expected)
            first = run(**inputs)
        except (asyncinfer.AsyncInferError, TypeError):
            continue
        if session._bound:
            bound += 1
            others = {k: v * 0.5 if v.dtype.kind == "f" else v for k, v in inputs.items()}
            try:
                plain = session.run(others, list(expected), Call())
            except asyncinfer.RunError:
                continue
            assert matches(case, plain, run(**others)), case.name
            assert matches(case, first, run(**inputs)), case.name
    assert bound > 1200
