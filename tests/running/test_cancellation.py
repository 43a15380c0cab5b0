import asyncio
import random
import threading

import anyio
import numpy as np
import pytest
import trio

import asyncinfer
from tests.loops import (
    AT_ONCE,
    doubler,
    fake_graph,
    gather,
    on_asyncio,
    on_each_loop,
    row,
    seen,
    teach,
    until,
)
from tests.models import bare, digits, digits_mlp, minilm, parse, tokens

# It counts for far longer than any test may take, unless it is stopped.
ENDLESS = """m (int64 n) => (float y) <bool go = {1}, float zero = {0}> {
    y = Loop(n, go, zero) <body = b (int64 i, bool c, float a) => (bool d, float e) {
        d = Identity(c) e = Sin(a) }> }"""


async def in_scope(scope, call, *args):
    with scope:
        await call(*args)


@on_each_loop
async def test_cancelled_work_that_is_queued_never_runs():
    async with fake_graph() as (graph, fake, _):
        async with anyio.create_task_group() as tasks:
            with fake.hold():
                tasks.start_soon(graph.run, row(0))
                await fake.wait_for_calls(1)
                tasks.start_soon(in_scope, scope := anyio.CancelScope(), graph.run, row(1))
                await until(lambda: graph.statistics().queued == 1)
                scope.cancel()
        await graph.run(row(2))
        assert seen(fake) == [[0], [2]]
        assert graph.statistics().cancelled == 1


@on_each_loop
async def test_nothing_starts_in_a_cancelled_scope():
    async with fake_graph() as (graph, fake, _):
        with anyio.CancelScope() as scope:
            scope.cancel()
            await graph.run(row(1))
        assert scope.cancelled_caught
        await graph.run(row(2))
        assert seen(fake) == [[2]]


@on_each_loop
async def test_a_timeout_stops_the_real_engine():
    async with asyncinfer.open_runtime(threads=1) as runtime:
        graph = await runtime.load(parse(ENDLESS), name="endless")
        with pytest.raises(TimeoutError, match="endless"):
            await graph.run({"n": 2**60}, timeout=0.05)
        assert await graph.run({"n": 1}) == {"y": 0}


def test_a_timeout_stops_the_engine_for_a_thread():
    with asyncinfer.open_runtime(threads=1) as runtime:
        graph = runtime.load_sync(parse(ENDLESS))
        with pytest.raises(TimeoutError):
            graph.run_sync({"n": 2**60}, timeout=0.05)
        assert graph.run_sync({"n": 1}) == {"y": 0}


async def test_a_cancelled_minilm_run_leaves_the_model_usable():
    rng = np.random.default_rng(0)
    async with asyncinfer.open_runtime() as runtime:
        graph = await runtime.load(minilm())
        async with trio.open_nursery() as nursery:
            nursery.start_soon(graph.run, tokens(rng, 256, rows=32))
            await until(lambda: graph.statistics().running)
            nursery.cancel_scope.cancel()
        assert (graph.statistics().cancelled, graph.statistics().running) == (1, 0)
        inputs = tokens(rng, 8)
        (expected,) = bare(minilm()).run(None, inputs)
        np.testing.assert_allclose(
            (await graph.run(inputs))["last_hidden_state"], expected, atol=1e-4
        )


async def test_a_timeout_follows_a_virtual_clock(mock_clock):
    async with fake_graph() as (graph, fake, _), trio.open_nursery() as nursery:
        with fake.hold():
            run = graph.submit(nursery, row(1), timeout=3600, propagate=False)
            await trio.to_thread.run_sync(fake.wait_for_calls_sync)
            mock_clock.jump(3601)
            with pytest.raises(TimeoutError):
                await run.result()


def unstoppable():
    entered, leave = threading.Event(), threading.Event()

    def fn(inputs):
        entered.set()
        leave.wait()
        return {"y": inputs["x"]}

    return doubler(fn), entered, leave


@on_each_loop
async def test_a_caller_stays_while_the_engine_has_its_arrays():
    fake, entered, leave = unstoppable()
    async with fake_graph(fake) as (graph, _, _):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(in_scope, scope := anyio.CancelScope(), graph.run, row(1))
            await until(entered.is_set)
            scope.cancel()
            await anyio.sleep(0.02)
            left_early = scope.cancelled_caught
            leave.set()
        assert not left_early
        assert scope.cancelled_caught


@on_asyncio
async def test_repeated_task_cancel_does_not_let_a_caller_leave_early():
    fake, entered, leave = unstoppable()
    async with fake_graph(fake) as (graph, _, _):
        task = asyncio.create_task(graph.run(row(1)))
        await until(entered.is_set)
        for _ in range(3):
            task.cancel()
            await asyncio.sleep(0.005)
        left_early = task.done()
        leave.set()
        await asyncio.wait([task])
        assert not left_early
        assert task.cancelled()


@on_asyncio
async def test_asyncio_timeouts_work():
    async with fake_graph() as (graph, fake, _):
        with fake.hold():
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(graph.run(row(1)), 0.01)
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(0.01):
                    await graph.run(row(1))
        assert graph.statistics().cancelled == 2


@pytest.mark.parametrize("all_leave", [False, True])
@on_each_loop
async def test_a_batch_stops_only_when_all_its_callers_have_left(all_leave):
    async with fake_graph(batching=AT_ONCE) as (graph, fake, _):
        await teach(graph)
        fake.calls.clear()
        ready = asyncinfer.Event()
        async with anyio.create_task_group() as tasks:
            hold = fake.hold()
            first, second = (graph.submit(tasks, row(n), after=[ready]) for n in (1, 2))
            ready.signal()
            await fake.wait_for_calls(1)
            assert seen(fake) == [[1, 2]]
            first.cancel()
            assert first.state == "cancelled"
            if all_leave:
                second.cancel()
                # There is one worker, so a second call shows that the first was stopped.
                graph.submit(tasks, row(3))
                await fake.wait_for_calls(2)
            hold.release()
        assert all_leave or (await second.result())["y"].tolist() == [[4, 4]]


@on_each_loop
async def test_survivors_of_random_cancellations_have_their_own_answers():
    pixels = digits()[0]
    (expected,) = bare(digits_mlp()).run(["probabilities"], {"X": pixels})
    rng = random.Random(0)

    async def caller():
        for _ in range(60):
            index = rng.randrange(len(pixels))
            with anyio.move_on_after(rng.choice([0, 1e-4, 1e-3, 3e-3, 10])):
                result = await graph.run({"X": pixels[index : index + 1]})
                assert abs(result["probabilities"] - expected[index]).max() < 1e-5

    async with asyncinfer.open_runtime() as runtime:
        graph = await runtime.load(digits_mlp())
        assert await gather(*[caller] * 100) == [None] * 100
        statistics = graph.statistics()
    assert statistics.completed > 1000
    assert statistics.cancelled  # how many are still unanswered by then depends on the machine
    assert statistics.queued == statistics.running == statistics.failed == 0


@on_each_loop
async def test_a_load_can_be_cancelled():
    fake, began = doubler(), threading.Event()

    def load(source, options, call):
        stopped = threading.Event()
        call.on_stop(stopped.set)
        began.set()
        stopped.wait()
        raise asyncinfer.RunError("stopped")

    fake.load = load
    async with asyncinfer.open_runtime(backends=[fake]) as runtime:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(in_scope, scope := anyio.CancelScope(), runtime.load, fake.model)
            await until(began.is_set)
            scope.cancel()
        assert scope.cancelled_caught


async def test_a_request_whose_deadline_was_moved_still_runs():
    async with fake_graph() as (graph, fake, _), trio.open_nursery() as nursery:
        with fake.hold():
            nursery.start_soon(graph.run, row(0))
            await fake.wait_for_calls(1)
            scope = trio.CancelScope(relative_deadline=0.05)
            nursery.start_soon(in_scope, scope, graph.run, row(1))
            await trio.testing.wait_all_tasks_blocked()
            scope.deadline += 1000
            await trio.sleep(0.06)
    assert seen(fake) == [[0], [1]]
