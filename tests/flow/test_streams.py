import functools
import random

import anyio
import numpy as np
import pytest

import asyncinfer
from tests.loops import gather, on_each_loop
from tests.models import bare, parse, silero

RUNNING_SUM = parse(
    """m (int64[n] i, float[n] sum) => (float[n] y, float[n] next) <float[3] t = {0, 1, 2}> {
    x = Gather(t, i) next = Add(x, sum) y = Identity(next) }"""
)
WINDOW = parse("m (float[n, t] x) => (float[n, t] y) { y = Identity(x) }")
DECODER = """m (int64[b, 1] token, float[b, past, 4] cache)
    => (int64[b, 1] next, float[b, ?, 4] grown) <float[6, 4] table = {%s}> {
    e = Gather(table, token) grown = Concat <axis = 1> (cache, e)
    keys = Transpose <perm = [0, 2, 1]> (grown) scores = MatMul(e, keys) weights = Softmax(scores)
    mixed = MatMul(weights, grown) waved = Sin(mixed) columns = Transpose(table)
    logits = MatMul(waved, columns) next = ArgMax <axis = 2, keepdims = 0> (logits) }"""


def solo_speech(session, chunks, rate, overlap):
    state, tail, outputs = np.zeros((2, 1, 128), np.float32), np.zeros((1, overlap), np.float32), []
    for chunk in chunks:
        audio = np.concatenate([tail, chunk], 1)
        output, state = session.run(None, {"input": audio, "state": state, "sr": np.array(rate)})
        tail = audio[:, -overlap:]
        outputs.append(output)
    return outputs, state


@on_each_loop
async def test_two_hundred_silero_streams_with_cancellations_match_their_solo_runs():
    session, chance = bare(silero()), random.Random(0)

    async def call(graph, seed):
        rate, size, overlap = (8000, 256, 32) if seed % 3 == 0 else (16000, 512, 64)
        chunks = np.random.default_rng(seed).normal(0, 0.2, (8, 1, size)).astype(np.float32)
        if seed % 50 == 7:
            chunks[2] = np.nan
        await anyio.sleep(chance.random() * 0.01)
        declared = {"constants": {"sr": rate}, "overlap": {"input": overlap}}
        async with graph.open_stream(state={"state": "stateN"}, **declared) as stream:
            taken, outputs = [], []
            for chunk in chunks[: chance.randint(4, 8)]:
                with anyio.move_on_after(chance.choice([0, 0.001, 0.01, 100, 100, 100])):
                    outputs.append((await stream.step({"input": chunk}))["output"])
                    taken.append(chunk)
            return taken, rate, overlap, outputs, stream.state["state"]

    async with asyncinfer.open_runtime() as runtime:
        graph = await runtime.load(silero())
        calls = await gather(*[functools.partial(call, graph, seed) for seed in range(200)])
        statistics = graph.statistics()
    for taken, rate, overlap, outputs, state in calls:
        expected, expected_state = solo_speech(session, taken, rate, overlap)
        np.testing.assert_allclose(outputs, expected, atol=1e-4)
        np.testing.assert_allclose(state, expected_state, atol=1e-4)
    assert statistics.cancelled
    assert statistics.engine_calls < statistics.completed


@on_each_loop
async def test_a_growing_cache_generates_what_it_does_alone():
    model = parse(DECODER % ", ".join(map(str, np.random.default_rng(1).normal(0, 2, 24))))
    session, empty = bare(model), np.zeros((1, 0, 4), np.float32)

    async def generate(graph, token):
        tokens = [np.array([[token]])]
        async with graph.open_stream(state={"cache": "grown"}, initial={"cache": empty}) as stream:
            for _ in range(10):
                tokens.append((await stream.step({"token": tokens[-1]}))["next"])
            return tokens, stream.state["cache"]

    async with asyncinfer.open_runtime() as runtime:
        graph = await runtime.load(model)
        with pytest.raises(asyncinfer.InvalidInputError, match="initial"):
            graph.open_stream(state={"cache": "grown"})
        streams = await gather(*[functools.partial(generate, graph, n % 6) for n in range(60)])
        assert graph.statistics().engine_calls < 300
    for tokens, final_cache in streams:
        token, cache = tokens[0], empty
        for generated in tokens[1:]:
            token, cache = session.run(None, {"token": token, "cache": cache})
            assert generated == token
        np.testing.assert_array_equal(final_cache, cache)


@pytest.mark.parametrize("batching", [True, False])
@on_each_loop
async def test_state_survives_errors_and_is_the_streams_own(batching):
    async with asyncinfer.open_runtime() as runtime:
        graph = await runtime.load(RUNNING_SUM, batching=batching)
        async with graph.open_stream(state={"sum": "next"}) as stream:
            assert list(await stream.step({"i": [2, 1]})) == ["y"]
            stream.state["sum"][:] = 100
            with pytest.raises(asyncinfer.RunError):
                await stream.step({"i": [9, 9]})
            with pytest.raises(asyncinfer.InvalidInputError, match="itself gives 'sum'"):
                await stream.step({"i": [1, 1], "sum": [0, 0]})
            with pytest.raises(TimeoutError):
                await stream.step({"i": [1, 1]}, timeout=0)
            assert (await stream.step({"i": [1, 1]}))["y"].tolist() == [3, 2]
            stream.reset()
            assert await stream.step({"i": [1]}) == {"y": 1}
        with pytest.raises(asyncinfer.ClosedError):
            await stream.step({"i": [1]})


@on_each_loop
async def test_steps_run_in_call_order_and_a_cancelled_one_is_skipped():
    order, sums = [], {}

    async def step(stream, name, scope):
        with scope:
            order.append(name)
            sums[name] = (await stream.step({"i": [1]}))["y"][0]

    async with asyncinfer.open_runtime() as runtime:
        graph = await runtime.load(RUNNING_SUM)
        async with (
            graph.open_stream(state={"sum": "next"}) as stream,
            anyio.create_task_group() as tasks,
        ):
            for name in range(20):
                tasks.start_soon(step, stream, name, scope := anyio.CancelScope())
                if name % 3 == 0:
                    scope.cancel()
    assert [sums[name] for name in order if name % 3] == list(range(1, 14))


async def test_overlap_prefixes_the_step_before_whatever_the_caller_does_to_its_buffer():
    async with asyncinfer.open_runtime() as runtime:
        graph = await runtime.load(WINDOW)
        async with graph.open_stream(overlap={"x": 3}) as stream:
            buffer, outputs = np.zeros((1, 2), np.float32), []
            for value in (1, 2, 3):
                buffer[:] = value
                outputs.append((await stream.step({"x": buffer}))["y"][0].tolist())
            assert outputs == [[0, 0, 0, 1, 1], [0, 1, 1, 2, 2], [1, 2, 2, 3, 3]]
            assert (await stream.step({"x": [[4]]}))["y"].tolist() == [[2, 3, 3, 4]]
            with pytest.raises(asyncinfer.InvalidInputError, match="cannot follow an overlap"):
                await stream.step({"x": np.zeros((2, 2))})


@pytest.mark.parametrize(
    "declared",
    [
        {"state": {"summ": "next"}},
        {"state": {"sum": "nope"}},
        {"state": {"i": "next"}},
        {"state": {"sum": "next"}, "constants": {"sum": [0]}},
        {"state": {"sum": "next"}, "overlap": {"sum": 1}},
        {"initial": {"sum": [0]}},
        {"overlap": {"i": 0}},
    ],
)
def test_a_wrong_declaration_is_refused_at_the_open(declared):
    with asyncinfer.open_runtime() as runtime, pytest.raises(asyncinfer.InvalidInputError):
        runtime.load_sync(RUNNING_SUM).open_stream(**declared)


async def test_a_stream_cannot_be_entered_twice_at_once():
    async with asyncinfer.open_runtime() as runtime:
        graph = await runtime.load(WINDOW)
        async with graph.open_stream() as stream:
            with pytest.raises(asyncinfer.InvalidStateError):
                await stream.__aenter__()
            assert await stream.step({"x": [[1]]}) == {"y": 1}


MIXER = """m (float[n, t] x, float[2, n, 3] s, float[n, 1] gain, float k)
    => (float[n, t] y, float[2, n, 3] next) <int64[1] last = {-1}, int64[2] others = {0, 2}> {
    sum = ReduceSum(x, last) scaled = Mul(sum, gain) moved = Add(s, scaled) next = Mul(moved, k)
    level = ReduceMean <keepdims = 0> (s, others) column = Unsqueeze(level, last)
    y = Add(x, column) }"""


@on_each_loop
async def test_a_crowd_of_streams_matches_solo_runs_through_every_change_of_shape_and_reset():
    session = bare(parse(MIXER))

    def solo(seed):
        rng = np.random.default_rng(seed)
        rows = 1 + seed % 2
        constants = {"gain": rng.normal(size=(rows, 1)).astype("f4"), "k": np.array(0.5, "f4")}
        fresh = np.zeros((2, rows, 3), "f4"), np.zeros((rows, 2), "f4")
        (state, tail), steps = fresh, []
        for step in range(40):
            chunk = rng.normal(size=(rows, 3 if step == 20 + seed % 5 else 4)).astype("f4")
            given = chunk.tolist() if step == 10 + seed % 7 else chunk
            x = np.concatenate([tail, chunk], 1)
            expected, state = session.run(None, {"x": x, "s": state, **constants})
            tail, resets = x[:, -2:], step == 28 + seed % 3
            steps.append((given, expected, state, resets))
            if resets:
                state, tail = fresh
        return constants, steps

    async def play(graph, constants, steps):
        declared, packed = {"constants": constants, "overlap": {"x": 2}}, 0
        async with graph.open_stream(state={"s": "next"}, **declared) as stream:
            for step, (given, expected, state, resets) in enumerate(steps):
                outputs = await stream.step({"x": given}, priority=int(step == 33))
                assert list(outputs) == ["y"]
                assert abs(outputs["y"] - expected).max() < 1e-4
                assert abs(stream.state["s"] - state).max() < 1e-4
                packed += stream._packed is not None
                if resets:
                    stream.reset()
        return packed

    # Beforehand: a solo run lets go of the GIL, and a worker would then take each step by itself.
    solos = [solo(seed) for seed in range(100)]
    async with asyncinfer.open_runtime() as runtime:
        graph = await runtime.load(parse(MIXER))
        packed = await gather(*[functools.partial(play, graph, *each) for each in solos])
    assert sum(packed) > 0
