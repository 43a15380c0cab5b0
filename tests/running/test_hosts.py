"""Loops that run tasks in unusual ways."""

import asyncio

import pytest
import trio

import asyncinfer
from tests.loops import fake_graph, on_asyncio, row, run_all


@on_asyncio
async def test_eager_tasks():
    def eagerly(loop, coroutine, **options):
        return asyncio.Task(coroutine, loop=loop, **(options | {"eager_start": True}))

    asyncio.get_running_loop().set_task_factory(eagerly)
    async with fake_graph() as (graph, fake, runtime):
        lane = runtime.lane()
        async with asyncio.TaskGroup() as tasks:
            first = graph.submit(tasks, row(1), lane=lane)
            second = graph.submit(tasks, {"x": first["y"]}, lane=lane)
            plain = tasks.create_task(graph.run(row(3)))
        assert [(await second.result())["y"][0, 0], plain.result()["y"][0, 0]] == [4, 6]

        fake.fail_next()
        with pytest.RaisesGroup(asyncinfer.RunError):
            async with asyncio.TaskGroup() as tasks:
                waiting = graph.submit(tasks, row(1), after=[asyncinfer.Event()])
                graph.submit(tasks, row(1))
        assert waiting.state == "cancelled"


test_eager_tasks.__test__ = hasattr(asyncio, "eager_task_factory")  # new in Python 3.12


@pytest.mark.filterwarnings("ignore:It looks like Trio")
@on_asyncio
async def test_trio_runs_inside_a_task_that_was_just_answered():
    """As in a notebook's cell."""
    async with fake_graph() as (graph, _, _):
        for value in (1, 2):
            await graph.run(row(0))
            assert trio.run(graph.run, row(value))["y"][0, 0] == 2 * value


@on_asyncio
async def test_trio_as_a_guest_shares_a_graph_with_its_host():
    loop = asyncio.get_running_loop()
    async with fake_graph() as (graph, _, _):

        async def doubles():
            for _ in range(20):
                results = await run_all(graph, [row(n) for n in range(5)], timeout=30)
                assert [result["y"][0, 0] for result in results] == [0, 2, 4, 6, 8]

        guest = loop.create_future()
        trio.lowlevel.start_guest_run(
            doubles,
            run_sync_soon_threadsafe=loop.call_soon_threadsafe,
            done_callback=guest.set_result,
            host_uses_signal_set_wakeup_fd=True,
        )
        await doubles()
        (await guest).unwrap()
