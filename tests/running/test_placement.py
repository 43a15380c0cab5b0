import time

import numpy as np
import pytest

import asyncinfer
from tests.loops import doubler, on_each_loop, row, run_all, until
from tests.models import bare, forest, minilm, parse, silero, tokens


def slow_double(inputs):
    time.sleep(0.003)
    return {"y": inputs["x"] * 2}


def states(graph):
    return [status.state for status in graph.backends]


async def doubles(graph, count):
    for value in range(count):
        assert (await graph.run(row(value)))["y"].tolist() == [[2 * value] * 2]


@on_each_loop
async def test_a_second_backend_serves_once_it_agrees_and_takes_over_when_it_fails():
    first, second = doubler(slow_double, "first"), doubler(name="second")
    async with asyncinfer.open_runtime(backends=[first, second]) as runtime:
        graph = await runtime.load(first.model)
        assert states(graph) == ["serving", "on trial"]
        await doubles(graph, 40)
        assert states(graph) == ["serving", "serving"]
        assert len(second.calls) > 2 * len(first.calls)

        second.fail_next(asyncinfer.BackendUnavailableError("unplugged"))
        while states(graph) != ["serving", "resting"]:
            await doubles(graph, 1)
        assert "unplugged" in graph.backends[1].reason
        await until(lambda: states(graph) == ["serving", "serving"])
        calls = len(second.calls)
        await doubles(graph, 5)
        assert len(second.calls) > calls
        assert graph.statistics().failed == 0


async def test_a_backend_that_disagrees_never_answers():
    first = doubler(slow_double, "first")
    wrong = doubler(lambda inputs: {"y": inputs["x"] * 2 + 0.01}, "wrong")
    async with asyncinfer.open_runtime(backends=[first, wrong]) as runtime:
        graph = await runtime.load(first.model)
        await doubles(graph, 10)
        assert states(graph) == ["serving", "passed over"]
        assert "'y' differed" in graph.backends[1].reason


async def test_a_bad_input_gets_the_first_backends_error_and_takes_nobody_out():
    def picky(delay, name):
        def fn(inputs):
            time.sleep(delay)
            if inputs["x"].min() < 0:
                raise ValueError(f"{name} says no")
            return {"y": inputs["x"] * 2}

        return doubler(fn, name)

    backends = [picky(0.003, "first"), picky(0, "second")]
    async with asyncinfer.open_runtime(backends=backends) as runtime:
        graph = await runtime.load(backends[0].model)
        await doubles(graph, 20)
        with pytest.raises(asyncinfer.RunError, match="first says no"):
            await graph.run(row(-1))
        assert states(graph) == ["serving", "serving"]


@pytest.mark.parametrize(
    "model",
    [
        forest,
        lambda: parse("m (int64[n] x) => (int64[n] y) { y = Mul(x, x) }"),
        lambda: minilm("onnx/model_quantized.onnx"),
    ],
)
async def test_openvino_is_passed_over_where_it_cannot_load_or_could_differ(model):
    async with asyncinfer.open_runtime(backends=["onnxruntime", "openvino"]) as runtime:
        graph = await runtime.load(model())
        assert states(graph) == ["serving", "passed over"]
        assert graph.backends[1].reason


async def test_silero_gives_the_same_answers_on_two_engines():
    rng = np.random.default_rng(0)
    requests = [
        {
            "input": rng.normal(0, 0.1, (1, 576)).astype(np.float32),
            "state": rng.normal(0, 0.1, (2, 1, 128)).astype(np.float32),
            "sr": np.array(16000),
        }
        for _ in range(64)
    ]
    session = bare(silero())
    expected = [session.run(["stateN"], inputs)[0] for inputs in requests]
    async with asyncinfer.open_runtime(backends=["onnxruntime", "openvino"]) as runtime:
        graph = await runtime.load(silero())
        for _ in range(15):
            results = await run_all(graph, requests)
            np.testing.assert_allclose([r["stateN"] for r in results], expected, atol=1e-4)
        assert all(status.serving and status.calls for status in graph.backends)


async def test_lone_requests_get_all_threads_and_keep_their_answers(tmp_path):
    inputs = tokens(np.random.default_rng(0), 16)
    (expected,) = bare(minilm()).run(None, inputs)
    async with asyncinfer.open_runtime(threads=2) as runtime:
        graph = await runtime.load(minilm())
        for _ in range(3):
            await graph.run(inputs)
        await until(lambda: len(graph._endpoint.program.placement.ways) == 2)
        with runtime.trace(tmp_path / "trace.json"):
            for _ in range(6):
                result = await graph.run(inputs)
                np.testing.assert_allclose(result["last_hidden_state"], expected, atol=1e-4)
    assert '"threads": 2' in (tmp_path / "trace.json").read_text()
