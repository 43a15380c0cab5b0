import contextvars
import itertools
import random

import anyio
import numpy as np
import pytest

import asyncinfer
from asyncinfer import branch, each, keep
from tests.flow.test_streams import RUNNING_SUM
from tests.loops import fake_graph, on_each_loop, row, seen, until
from tests.models import parse


def negate(source, target, kind="float[n]"):
    return parse(f"m ({kind} {source}) => ({kind} {target}) {{ {target} = Neg({source}) }}")


async def collect(mappable, source, **options):
    async with mappable.map(source, **options) as results:
        return [result async for result in results]


@on_each_loop
async def test_stages_of_every_kind_nest_on_one_thread():
    offset = contextvars.ContextVar("offset")

    async def total(item):
        return sum(part["neg"]["z"][0] + part["size"] for part in item["parts"]) + item["extra"]

    async with asyncinfer.open_runtime(threads=1) as runtime:
        first, second = await runtime.load(negate("x", "y")), await runtime.load(negate("y", "z"))
        inner = runtime.pipeline(
            lambda item: item["lists"], each(branch(neg=runtime.pipeline(first, second), size=len))
        )
        pipeline = runtime.pipeline(
            lambda n: {"lists": [[value] for value in range(n)], "extra": offset.get()},
            keep(parts=inner),
            lambda item: total(item),
        )
        offset.set(100)
        assert await pipeline.run(3) == 106
        assert await collect(pipeline, range(20)) == [100 + n * (n + 1) // 2 for n in range(20)]
        assert await runtime.pipeline(first).run({"x": [1], "ignored": 0}) == {"y": -1}


@pytest.mark.parametrize(
    "second", [negate("x", "z"), negate("y", "z", "float[n, 2]"), negate("y", "z", "int64[n]")]
)
async def test_neighbours_that_cannot_fit_are_refused(second):
    async with asyncinfer.open_runtime() as runtime:
        graphs = await runtime.load(negate("x", "y")), await runtime.load(second)
        with pytest.raises(asyncinfer.InvalidInputError, match="needs"):
            runtime.pipeline(*graphs)


@on_each_loop
async def test_an_error_is_bare_names_its_stage_and_stops_its_siblings():
    async def invert(n):
        if n:
            await anyio.sleep_forever()
        return 1 / n

    async with asyncinfer.open_runtime() as runtime:
        pipeline = runtime.pipeline(list, each(invert))
        with pytest.raises(ZeroDivisionError) as caught:
            await pipeline.run([1, 0, 2])
        assert caught.value.__notes__ == [
            "in element 1",
            "in stage 2 of the pipeline: each(invert)",
        ]
        with pytest.raises(TimeoutError):
            await pipeline.run([1], timeout=0.01)


@on_each_loop
async def test_later_stages_go_first():
    async with fake_graph() as (graph, fake, runtime):
        resume = anyio.Event()

        async def pause(outputs):
            await resume.wait()
            return outputs["y"]

        pipeline = runtime.pipeline(graph, pause, graph)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(pipeline.run, row(1))
            await until(lambda: graph.statistics().completed)
            with fake.hold():
                for _ in range(3):
                    tasks.start_soon(pipeline.run, row(10))
                await until(lambda: graph.statistics().queued == 2)
                resume.set()
                await until(lambda: graph.statistics().queued == 3)
    assert seen(fake)[:3] == [[1], [10], [2]]


@on_each_loop
async def test_items_pass_a_stream_in_the_order_of_entry_even_when_some_fail():
    chance = random.Random(0)

    async def dawdle(values):
        await anyio.sleep(chance.random() * 0.005)
        if values is None:
            raise KeyError
        return [np.array([value]) for value in values]

    items = [None if n % 7 == 3 else [chance.randrange(3) for _ in range(n % 4)] for n in range(40)]
    async with asyncinfer.open_runtime() as runtime:
        graph = await runtime.load(RUNNING_SUM)
        async with graph.open_stream(state={"sum": "next"}) as stream:
            results = await collect(runtime.pipeline(dawdle, each(stream)), items, errors="return")
            stream.reset()
            assert await collect(stream, [[1]] * 9) == [{"y": n} for n in range(1, 10)]
    sums = [step["y"][0] for result in results if isinstance(result, list) for step in result]
    assert sums == list(itertools.accumulate(value for item in items for value in item or ()))


async def test_each_takes_a_list_that_is_longer_than_the_queue():
    async with fake_graph(max_queued=500) as (graph, _, runtime):
        results = await runtime.pipeline(each(graph)).run([row(n) for n in range(3000)])
    assert [result["y"][0, 0] for result in results] == list(range(0, 6000, 2))


async def test_a_long_list_passes_a_stream_in_order():
    async with asyncinfer.open_runtime() as runtime:
        graph = await runtime.load(RUNNING_SUM)
        async with graph.open_stream(state={"sum": "next"}) as stream:
            results = await runtime.pipeline(each(stream)).run([[1]] * 600)
    assert results == [{"y": n} for n in range(1, 601)]
