"""The runtime's promises, kept through remote workers.

A subclass gives a `backend` fixture that can have two workers, and `workers()`.
"""

import numpy as np
import trio

import asyncinfer
from tests.models import parse
from tests.remote.helpers import COUNT, FOREVER, NEGATE, is_gone

ACCUMULATE = parse("""
    accumulate (float[n, 2] x, float[n, 2] total) => (float[n, 2] y, float[n, 2] next) {
        next = Add(x, total)
        y = Neg(next)
    }""")


async def until(condition):
    with trio.fail_after(30):
        while not condition():
            await trio.sleep(0.01)


class RuntimeCases:
    async def test_batching_fences_streams_and_cancellation(self, backend):
        async with asyncinfer.open_runtime(backends=[backend], threads=2) as runtime:
            await check_batching_while_workers_are_killed(runtime, self.workers)
            await check_fences(runtime)
            await check_streams(runtime)
            await check_cancellation(runtime)
            workers = self.workers()
        await until(lambda: all(map(is_gone, workers)))


async def check_batching_while_workers_are_killed(runtime, workers):
    graph = await runtime.load(NEGATE)
    done = False

    async def caller(number):
        while not done:
            x = np.array([number], np.float32)
            assert (await graph.run({"x": x}))["y"].tolist() == [-number]
            number += 32

    async def progress():
        goal = graph.statistics().completed + 500
        await until(lambda: graph.statistics().completed > goal)

    async with trio.open_nursery() as nursery:
        for number in range(32):
            nursery.start_soon(caller, number)
        await progress()
        workers()[0].kill()
        await progress()
        for worker in workers():
            worker.kill()
        await progress()
        done = True
    statistics = graph.statistics()
    assert statistics.failed == 0
    assert statistics.engine_calls < statistics.completed / 2


async def check_fences(runtime):
    graph = await runtime.load(NEGATE)
    ready, buffer = asyncinfer.Event(), np.zeros(2, np.float32)
    async with trio.open_nursery() as nursery:
        first = graph.submit(nursery, {"x": buffer}, after=[ready])
        second = graph.submit(nursery, {"x": first["y"]})
        buffer[:] = [1, 2]
        ready.signal()
        assert (await first.result())["y"].tolist() == [-1, -2]
        assert (await second.result())["y"].tolist() == [1, 2]


async def check_streams(runtime):
    graph = await runtime.load(ACCUMULATE)

    async def follow(step):
        async with graph.open_stream(state={"total": "next"}) as stream:
            for count in range(1, 20):
                outputs = await stream.step({"x": np.full((1, 2), step, np.float32)})
                assert outputs["y"].tolist() == [[-step * count] * 2]

    async with trio.open_nursery() as nursery:
        for step in range(8):
            nursery.start_soon(follow, step)


async def check_cancellation(runtime):
    graph = await runtime.load(COUNT)
    with trio.move_on_after(0.2) as scope:
        await graph.run(FOREVER)
    assert scope.cancelled_caught
    await until(lambda: graph.statistics().running == 0)
    assert (await graph.run({"n": np.array(5)}))["y"] == 5
