import time

import numpy as np
import pytest

import asyncinfer
from asyncinfer import Batching
from asyncinfer._values import close_enough
from tests.loops import AT_ONCE, doubler, fake_graph, on_each_loop, row, run_all, seen, teach
from tests.models import bare, digits, forest, minilm, parse, ppocr, tokens

CENTRE = """m (float[n, 2] x) => (float[n, 2] y) <int64[1] a = {0}> {
    mean = ReduceMean(x, a) y = Sub(x, mean) }"""


def random_rows(count, shape, seed=0):
    rng = np.random.default_rng(seed)
    return [{"x": rng.normal(size=shape(rng)).astype(np.float32)} for _ in range(count)]


async def served(model, requests, rounds=3, **load):
    """Check every answer against the bare engine's, and return the graph."""
    session = bare(model)
    names = [output.name for output in session.get_outputs()]
    expected = [session.run(names, inputs) for inputs in requests]
    async with asyncinfer.open_runtime() as runtime:
        graph = await runtime.load(model, **load)
        for _ in range(rounds):
            for result, values in zip(await run_all(graph, requests), expected, strict=True):
                assert isinstance(result, dict), result
                assert close_enough(values, list(result.values()))
    return graph


def was_batched(graph):
    statistics = graph.statistics()
    return graph.batching.enabled and statistics.engine_calls < statistics.completed


async def test_a_forest_with_a_zipmap_and_mixed_row_counts():
    pixels = digits()[0]
    assert was_batched(
        await served(forest(), [{"X": pixels[i : i + 1 + i % 3]} for i in range(90)])
    )


async def test_minilm_with_declared_padding():
    rng = np.random.default_rng(0)
    requests = [tokens(rng, length) for length in rng.integers(3, 12, 48)]
    padding = Batching(pad={"sequence_length": 0})
    assert was_batched(await served(minilm(), requests, batching=padding))


async def test_quantised_minilm_runs_alone_and_says_why():
    rng = np.random.default_rng(0)
    graph = await served(minilm("onnx/model_quantized.onnx"), [tokens(rng, 8) for _ in range(8)], 1)
    assert not graph.batching.enabled
    assert "DynamicQuantizeLinear" in graph.batching.reason
    assert graph.batching.reason in repr(graph)
    assert graph.statistics().engine_calls == 8


async def test_ocr_classifier_with_two_widths():
    requests = random_rows(12, lambda rng: (1, 3, 48, rng.choice([96, 192])))
    assert (await served(ppocr("classify"), requests, 2)).batching.enabled


async def test_requests_share_a_call_only_when_their_shared_inputs_are_equal():
    model = parse(
        "m (float[n, 2] x, float k) => (float[n, 2] y, float z) { y = Mul(x, k) z = Neg(k) }"
    )
    requests = [{**row(i), "k": np.array(i % 3, np.float32)} for i in range(60)]
    assert was_batched(await served(model, requests))


async def test_a_request_whose_inputs_disagree_on_rows_is_not_merged():
    model = parse("m (float[?, 2] x, float[?, 2] s) => (float[?, 2] y) { y = Add(x, s) }")
    rng = np.random.default_rng(0)
    requests = [
        {
            name: rng.normal(size=(rows, 2)).astype(np.float32)
            for name, rows in zip("xs", counts, strict=True)
        }
        for counts in [(1, 2), (2, 1), (1, 1), (0, 0)] * 15
    ]
    assert was_batched(await served(model, requests))


@on_each_loop
async def test_only_the_guilty_requests_of_a_batch_fail():
    model = parse("m (int64[n] i) => (float[n] y) <float[2] t = {10, 20}> { y = Gather(t, i) }")
    indices = [9 if n % 17 == 0 else n % 2 for n in range(100)]
    async with asyncinfer.open_runtime() as runtime:
        graph = await runtime.load(model)
        for _ in range(3):
            results = await run_all(graph, [{"i": [index]} for index in indices])
            for index, result in zip(indices, results, strict=True):
                assert (
                    isinstance(result, asyncinfer.RunError)
                    if index == 9
                    else result == {"y": 10 + 10 * index}
                )
        assert graph.batching.enabled
        assert graph.statistics().failed == 3 * indices.count(9)


async def test_results_own_their_memory():
    async with fake_graph(batching=AT_ONCE) as (graph, fake, _):
        await teach(graph)
        results = await run_all(graph, [row(n) for n in range(20)])
        assert len(fake.calls[-1]["x"]) > 1
    assert all(r["y"].base is None and r["y"].flags.writeable for r in results)


async def test_max_size_caps_every_call_and_false_switches_batching_off():
    async with fake_graph(batching=Batching(axes={"x": 0}, max_size=3)) as (graph, fake, _):
        for _ in range(3):
            await run_all(graph, [row(n) for n in range(40)])
        assert max(map(len, seen(fake))) == 3
    graph = await served(forest(), [{"X": digits()[0][:1]}] * 20, batching=False)
    assert (graph.batching.enabled, graph.statistics().engine_calls) == (False, 60)


@on_each_loop
async def test_an_oversized_request_is_split_where_rows_are_proved_independent():
    model = parse("m (int64[n] i) => (float[n] y) <float[2] t = {10, 20}> { y = Gather(t, i) }")
    async with asyncinfer.open_runtime() as runtime:
        graph = await runtime.load(model, batching=Batching(max_size=4))
        out = np.zeros(10, np.float32)
        assert (await graph.run({"i": [0, 1] * 5}, out={"y": out}))["y"] is out
        assert out.tolist() == [10, 20] * 5
        with pytest.raises(asyncinfer.RunError):
            await graph.run({"i": [0] * 40 + [9]})
        statistics = graph.statistics()
        assert statistics.engine_calls > 3
        assert (statistics.completed, statistics.failed, statistics.queued) == (1, 1, 0)


async def test_batch_size_falls_to_one_where_batching_does_not_pay():
    def worse_together(inputs):
        time.sleep(0.002 * len(inputs["x"]) ** 2)
        return {"y": inputs["x"]}

    async with fake_graph(doubler(worse_together), batching=AT_ONCE) as (graph, fake, _):
        await run_all(graph, [row(1)] * 120)
    assert sum(len(rows) == 1 for rows in seen(fake)[-40:]) > 30


async def test_a_declaration_that_the_probe_refutes_raises_and_no_answer_is_wrong():
    async with asyncinfer.open_runtime() as runtime:
        graph = await runtime.load(parse(CENTRE), batching=Batching(axes={"x": 0}))
        # Equal rows agree even when they are coupled, so they must not count as a probe.
        await run_all(graph, [row(1)] * 40)
        results = await run_all(graph, [row(n) for n in range(40)])
        assert any(isinstance(result, asyncinfer.BatchingError) for result in results)
        assert all(not result["y"].any() for result in results if isinstance(result, dict))
        assert not graph.batching.enabled


async def test_the_probe_overrules_a_proof_that_the_engine_contradicts():
    coupled = doubler(lambda inputs: {"y": inputs["x"] - inputs["x"].mean(0)})
    async with asyncinfer.open_runtime(backends=[coupled]) as runtime:
        graph = await runtime.load(parse("m (float[n, 2] x) => (float[n, 2] y) { y = Neg(x) }"))
        assert graph.batching.enabled
        assert not any(r["y"].any() for r in await run_all(graph, [row(n) for n in range(40)]))
        assert "probe" in graph.batching.reason


async def test_exact_false_accepts_coupled_rows():
    async with asyncinfer.open_runtime() as runtime:
        graph = await runtime.load(parse(CENTRE), batching=Batching(exact=False))
        assert any(r["y"].any() for r in await run_all(graph, [row(n) for n in range(40)]))


async def test_padding_by_input_and_axis_trims_what_grows_and_nothing_else():
    model = parse(
        """m (float[?, ?] x) => (float[?, ?] y, float[?, ?] top) <int64[1] a = {1}> {
        y = Neg(x) top = ReduceMax(x, a) }"""
    )
    requests = random_rows(80, lambda rng: (1, rng.integers(1, 30)))
    graph = await served(model, requests, 5, batching=Batching(pad={("x", -1): -1e9}))
    assert graph.statistics().engine_calls < 300  # of 400 requests


@pytest.mark.parametrize(
    ("body", "message"),
    [("y = Concat <axis = 1> (x, x)", "cannot be trimmed"), ("y = Softmax(x)", "changes with")],
)
async def test_padding_that_the_model_does_not_ignore_raises(body, message):
    model = parse(f"m (float[n, t] x) => (float[n, ?] y) {{ {body} }}")
    async with asyncinfer.open_runtime() as runtime:
        graph = await runtime.load(model, batching=Batching(pad={"t": 0}))
        results = await run_all(graph, random_rows(60, lambda rng: (1, rng.integers(20, 26))))
    errors = [result for result in results if isinstance(result, asyncinfer.BatchingError)]
    assert message in str(errors[0])


@pytest.mark.parametrize(
    ("batching", "message"),
    [
        (Batching(axes={"z": 0}), "no input 'z'"),
        (Batching(axes={"x": 2}), "no axis 2"),
        (Batching(axes={"x": 1}), "is fixed"),
        (Batching(pad={"t": 0}), "no input has a dimension named 't'"),
        (Batching(pad={"n": 0}), "not along its batch axis"),
        (Batching(pad={"n": "a"}), "got text"),
    ],
)
async def test_a_declaration_that_does_not_fit_fails_the_load(batching, message):
    async with asyncinfer.open_runtime() as runtime:
        with pytest.raises(asyncinfer.BatchingError, match=message):
            await runtime.load(
                parse("m (float[n, 2] x) => (float[n, 2] y) { y = Neg(x) }"), batching=batching
            )


def test_the_float32_values_of_a_map_may_differ_by_float32_rounding():
    score = np.float32(0.959)
    assert close_enough({0: float(score)}, {0: float(np.nextafter(score, np.float32(1)))})
    assert not close_enough({0: float(score)}, {0: 0.96})
