import asyncio
import itertools
import threading
import time

import anyio
import pytest

import asyncinfer
from tests.flow.test_pipelines import collect
from tests.loops import AT_ONCE, fake_graph, on_asyncio, on_each_loop, row, until


async def async_source(items):
    for item in items:
        yield item


def values(results):
    return [result["y"][0, 0] for result in results]


def through(kind, graph, runtime):
    return graph if kind == "graph" else runtime.pipeline(graph)


each_kind = pytest.mark.parametrize("kind", ["graph", "pipeline"])


@each_kind
@pytest.mark.parametrize("source", [list, iter, async_source])
@on_each_loop
async def test_every_item_is_answered_in_order_or_with_its_input(kind, source):
    items = [row(n) for n in range(500)]
    async with fake_graph(threads=2, batching=AT_ONCE) as (graph, fake, runtime):
        target = through(kind, graph, runtime)
        assert values(await collect(target, source(items))) == list(range(0, 1000, 2))
        assert len(fake.calls) < 400
        bare = [item["x"] for item in items]
        pairs = await collect(target, source(bare), ordered=False, with_inputs=True, window=7)
        assert sorted((x[0, 0], r["y"][0, 0]) for x, r in pairs) == [(n, 2 * n) for n in range(500)]
        assert await collect(target, source([])) == []


@each_kind
@pytest.mark.parametrize("ending", ["break", "raise", "cancel", "bad item"])
@pytest.mark.parametrize("source", [iter, "async"])
@on_each_loop
async def test_the_window_bounds_the_source_and_any_ending_closes_it(kind, ending, source):
    pulled, closed = [], []

    def endless():
        try:
            for n in itertools.count():
                pulled.append(n)
                yield {} if ending == "bad item" and n == 5 else row(n)
        finally:
            closed.append(True)

    async def async_endless():
        try:
            for item in (items := endless()):
                yield item
        finally:
            await anyio.sleep(0)
            items.close()

    async with fake_graph() as (graph, _, runtime):
        taken, error = [], None
        items = endless() if source is iter else async_endless()
        try:
            with anyio.CancelScope() as scope:
                async with through(kind, graph, runtime).map(items, window=4) as results:
                    async for result in results:
                        taken.append(result)
                        if len(taken) == 5 and ending != "bad item":
                            if ending == "break":
                                break
                            if ending == "raise":
                                raise KeyError
                            scope.cancel()
                            await anyio.sleep_forever()
        except (KeyError, asyncinfer.InvalidInputError) as caught:
            error = caught
        assert (error is not None) == (ending in ("raise", "bad item"))
        assert (values(taken), closed) == ([0, 2, 4, 6, 8], [True])
        assert len(pulled) <= 5 + 4
        assert graph.statistics().queued == graph.statistics().running == 0


@each_kind
@on_each_loop
async def test_errors_can_be_returned_but_a_sources_own_is_raised_after_its_items(kind):
    def source():
        yield from (row(1), {}, row(2))
        raise OSError("disk")

    async with fake_graph() as (graph, _, runtime):
        taken = []
        with pytest.raises(OSError, match="disk"):
            async with through(kind, graph, runtime).map(source(), errors="return") as results:
                async for result in results:
                    taken.append(result)
    assert isinstance(taken.pop(1), asyncinfer.InvalidInputError)
    assert values(taken) == [2, 4]


@on_each_loop
async def test_results_flow_while_the_source_blocks():
    answered = threading.Semaphore(0)

    def source():
        for n in range(5):
            yield row(n)
            answered.acquire()

    async with fake_graph() as (graph, _, _), graph.map(source()) as results:
        assert [answered.release() async for _ in results] == [None] * 5


async def test_a_source_that_never_returns_does_not_hang_the_exit(monkeypatch):
    monkeypatch.setattr("asyncinfer._flow._sources.PATIENCE", 0.01)
    stuck, unstick, closed = threading.Event(), threading.Event(), threading.Event()

    def source():
        try:
            stuck.set()
            unstick.wait()
            yield row(1)
        finally:
            closed.set()

    async with fake_graph() as (graph, fake, _):
        async with graph.map(source()):
            await until(stuck.is_set)
        unstick.set()
        await until(closed.is_set)
        assert not fake.calls


@each_kind
@on_each_loop
async def test_latest_drops_stale_items_and_counts_them(kind):
    async with fake_graph() as (graph, fake, runtime):

        async def camera():
            yield row(0)
            await fake.wait_for_calls(1)
            for n in range(1, 10):
                yield row(n)
            hold.release()

        hold = fake.hold()
        async with through(kind, graph, runtime).map(camera(), overflow="latest") as results:
            assert values([result async for result in results]) == [0, 18]
        assert results.dropped == 8


@each_kind
async def test_a_default_window_fits_a_small_queue(kind):
    async with fake_graph(max_queued=2) as (graph, _, runtime):
        assert len(await collect(through(kind, graph, runtime), [row(1)] * 100)) == 100
        with pytest.raises(ValueError, match="window"):
            graph.map([], window=0)


@pytest.mark.parametrize("where", ["stage", "source", "each"])
@on_asyncio
async def test_awaiting_something_cancelled_is_an_error_and_not_a_quiet_end(where):
    async def stumble(n):
        if n == 2:
            (future := asyncio.Future()).cancel()
            await future
        return n

    async with asyncinfer.open_runtime() as runtime:
        with pytest.raises(asyncinfer.RunError, match="cancelled") as caught:
            if where == "stage":
                await collect(runtime.pipeline(stumble), range(5))
            elif where == "source":
                await collect(runtime.pipeline(abs), (await stumble(n) for n in range(5)))
            else:
                await runtime.pipeline(asyncinfer.each(stumble)).run(range(5))
    assert isinstance(caught.value.__cause__, asyncio.CancelledError)


async def test_a_stage_that_raises_stop_async_iteration_does_not_end_the_map_quietly():
    async def exhausted(n):
        return await anext(async_source([]))

    async with asyncinfer.open_runtime() as runtime:
        with pytest.raises(RuntimeError, match="StopAsyncIteration"):
            await collect(runtime.pipeline(exhausted), range(3))


@pytest.mark.parametrize("source", [list, iter])
@on_each_loop
async def test_an_error_in_the_block_is_not_lost_to_a_cancellation(source):
    async with fake_graph() as (graph, _, _):
        with pytest.raises(KeyError), anyio.CancelScope() as scope:
            async with graph.map(source([row(1)])):
                scope.cancel()
                raise KeyError


async def test_results_of_any_type_are_delivered():
    class Table:
        def nbytes(self):
            return 0

    async with asyncinfer.open_runtime() as runtime:
        with anyio.fail_after(5):
            assert len(await collect(runtime.function(lambda n: Table()), range(3))) == 3


@on_each_loop
async def test_other_tasks_get_turns_while_items_are_slow_to_convert():
    turns, converted_in = 0, []

    class Slow:
        def __array__(self, dtype=None, copy=None):
            converted_in.append(turns)
            time.sleep(0.002)
            return row(1)["x"]

    async def count_turns():
        nonlocal turns
        while True:
            await anyio.sleep(0)
            turns += 1

    async with fake_graph() as (graph, _, _), anyio.create_task_group() as tasks:
        tasks.start_soon(count_turns)
        await collect(graph, [Slow()] * 40, window=40)
        tasks.cancel_scope.cancel()
    assert max(map(converted_in.count, converted_in)) <= 8
