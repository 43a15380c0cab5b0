import asyncio
import contextvars
import threading

import anyio
import numpy as np
import pytest
import sniffio
import trio

import asyncinfer
from asyncinfer import BrokenFenceError, Event, Fence
from tests.loops import (
    AT_ONCE,
    fake_graph,
    gather,
    on_asyncio,
    on_each_loop,
    row,
    seen,
    teach,
    until,
)
from tests.models import parse

ADD_ONE = parse("m (float[n] x) => (float[n] y) <float one = {1}> { y = Add(x, one) }")


def test_an_event_settles_once():
    event = Event()
    assert event.state == "pending"
    with pytest.raises(TimeoutError):
        event.wait_sync(timeout=0)
    event.signal()
    event.wait_sync()
    for again in (event.signal, lambda: event.fail(ValueError())):
        with pytest.raises(asyncinfer.InvalidStateError):
            again()
    assert event.state == "signalled"


def test_all_breaks_with_one_and_any_only_with_all():
    a, b, c = Event(), Event(), Event()
    every, either, hopeless = Fence.all(a, b), Fence.any([a, b]), Fence.any(a, c)
    a.fail(error := ValueError("first"))
    assert (every.state, either.state, hopeless.state) == ("failed", "pending", "pending")
    b.signal()
    c.fail(KeyError())
    assert (either.state, hopeless.state, Fence.all().state) == ("signalled", "failed", "signalled")
    with pytest.raises(BrokenFenceError) as caught:
        hopeless.wait_sync()
    assert caught.value.__cause__ is error


@on_each_loop
async def test_inputs_are_read_only_after_the_fence_and_outputs_feed_other_backends():
    buffer, ready = np.full(1, np.nan), Event()  # float64, so it needs converting too
    async with asyncinfer.open_runtime() as runtime, anyio.create_task_group() as tasks:
        first = await runtime.load(ADD_ONE)
        second = await runtime.load(ADD_ONE, backends="reference")
        a = first.submit(tasks, {"x": buffer}, after=[ready])
        b = second.submit(tasks, {"x": a["y"]})
        await anyio.wait_all_tasks_blocked()
        assert (first.statistics().waiting, first.statistics().running) == (1, 0)
        buffer[:] = 10
        threading.Thread(target=ready.signal).start()
        assert await first.run({"x": b["y"]}) == {"y": 13}
        assert (a.state, await b.result()) == ("signalled", {"y": 12})


@on_each_loop
async def test_the_loops_own_events_are_fences_too():
    event = trio.Event() if sniffio.current_async_library() == "trio" else asyncio.Event()
    async with fake_graph() as (graph, fake, _), anyio.create_task_group() as tasks:
        run = graph.submit(tasks, row(1), after=[event])
        graph.submit(tasks, row(2), after=[type(event)()]).cancel()
        await anyio.wait_all_tasks_blocked()
        assert not fake.calls
        event.set()
        await run.wait()
    assert seen(fake) == [[1]]


@on_each_loop
async def test_runs_that_become_ready_together_share_a_batch():
    async with fake_graph(batching=AT_ONCE) as (graph, fake, _):
        await teach(graph)
        fake.calls.clear()
        async with anyio.create_task_group() as tasks:
            root = graph.submit(tasks, row(1))
            for _ in range(4):
                graph.submit(tasks, {"x": root["y"]})
    assert seen(fake) == [[1], [2] * 4]


@on_each_loop
async def test_an_error_is_raised_in_the_nursery_once_and_breaks_every_dependent():
    async with fake_graph() as (graph, fake, _):
        fake.fail_next()
        with pytest.RaisesGroup(asyncinfer.RunError) as caught:
            async with anyio.create_task_group() as tasks:
                root = graph.submit(tasks, row(1))
                child = graph.submit(tasks, {"x": root["y"]})
                grandchild = graph.submit(tasks, row(2), after=[child])
                graph.submit(tasks, row(3), after=[Event()])
        with pytest.raises(BrokenFenceError) as broken:
            await grandchild.result()
        assert broken.value.__cause__ is caught.value.exceptions[0]
        assert (len(fake.calls), graph.statistics().waiting) == (1, 0)


@on_each_loop
async def test_without_propagation_only_result_raises_and_cancel_raises_nothing():
    async with fake_graph() as (graph, fake, _):
        fake.fail_next()
        async with anyio.create_task_group() as tasks:
            failing = graph.submit(tasks, row(1), propagate=False)
            cancelled = graph.submit(tasks, row(2), after=[Event()])
            dependent = graph.submit(tasks, {"x": cancelled["y"]})
            cancelled.cancel()
        errors = await gather(failing.result, cancelled.result, dependent.result)
        assert list(map(type, errors)) == [asyncinfer.RunError, BrokenFenceError, BrokenFenceError]
        assert (failing.state, cancelled.state, dependent.state) == (
            "failed",
            "cancelled",
            "cancelled",
        )


@on_each_loop
async def test_nothing_starts_in_a_cancelled_nursery():
    ready = Event()
    async with fake_graph() as (graph, fake, _):
        async with anyio.create_task_group() as tasks:
            armed = graph.submit(tasks, row(1), after=[ready])
            await anyio.wait_all_tasks_blocked()
            tasks.cancel_scope.cancel()
            ready.signal()
            late = graph.submit(tasks, row(2))
        assert (armed.state, late.state, fake.calls) == ("cancelled", "cancelled", [])


@on_asyncio
async def test_an_asyncio_task_group_works_and_leaks_nothing_if_it_fails_first():
    async with fake_graph() as (graph, fake, _):
        with pytest.RaisesGroup(KeyError):
            async with asyncio.TaskGroup() as tasks:
                never = graph.submit(tasks, row(1))
                raise KeyError
        assert (never.state, graph.statistics().waiting, fake.calls) == ("cancelled", 0, [])
        with pytest.raises(RuntimeError):
            graph.submit(tasks, row(1))
        fake.fail_next()
        with pytest.RaisesGroup(asyncinfer.RunError):
            async with asyncio.TaskGroup() as tasks:
                graph.submit(tasks, row(1))
        async with asyncio.TaskGroup() as tasks:
            run = graph.submit(tasks, row(1))
        assert (run.state, graph.statistics().waiting) == ("signalled", 0)


@on_each_loop
async def test_closing_with_an_unsignalled_fence_does_not_hang():
    with pytest.RaisesGroup(asyncinfer.ClosedError):
        async with anyio.create_task_group() as tasks, fake_graph() as (graph, _, _):
            first = graph.submit(tasks, row(1), after=[Event()])
            second = graph.submit(tasks, {"x": first["y"]})
    with pytest.raises(asyncinfer.ClosedError):
        await second.result()


@on_each_loop
async def test_a_timeout_covers_the_wait_for_fences():
    async with fake_graph() as (graph, _, _):
        with pytest.raises(TimeoutError):
            await graph.run(row(1), after=[Event()], timeout=0.01)
        with pytest.raises(TimeoutError):
            graph.run_sync(row(1), after=[Event()], timeout=0.01)


async def test_submit_refuses_bad_input_at_once():
    async with fake_graph() as (graph, _, _), trio.open_nursery() as nursery:
        for after in ([], [Event()]):
            for inputs in ({}, {"x": np.ones(3)}, {"x": np.array([["a", "b"]])}):
                with pytest.raises(asyncinfer.InvalidInputError):
                    graph.submit(nursery, inputs, after=after)
        with pytest.raises(asyncinfer.InvalidInputError, match="no output 'z'"):
            graph.submit(nursery, row(1))["z"]
        with pytest.raises(TypeError):
            graph.submit(nursery, row(1), after=[threading.Event()])


@on_each_loop
async def test_a_lane_only_orders():
    async with fake_graph(threads=4) as (graph, fake, runtime), anyio.create_task_group() as tasks:
        lane, gate = runtime.lane(), Event()
        lane.wait_for(gate)
        fake.fail_next()
        runs = [
            graph.submit(tasks, row(n), lane=lane, priority=n, propagate=False) for n in range(5)
        ]
        halfway = lane.fence()
        runs[2].cancel()
        await anyio.wait_all_tasks_blocked()
        assert (fake.calls, halfway.state) == ([], "pending")
        gate.signal()
        await lane.synchronize()
        assert seen(fake) == [[0], [1], [3], [4]]
        assert [run.state[0] for run in runs] == list("fscss")


@pytest.mark.parametrize("shape", ["chain", "fan", "lane"])
@pytest.mark.parametrize("cancel", [False, True])
async def test_fifty_thousand_runs(shape, cancel):
    count, start = 50_000, Event()
    async with asyncinfer.open_runtime() as runtime:
        graph = await runtime.load(ADD_ONE)
        lane = runtime.lane() if shape == "lane" else None
        async with trio.open_nursery() as nursery:
            runs = [graph.submit(nursery, {"x": [0]}, after=[start], lane=lane)]
            for _ in range(count - 1):
                source = runs[-1] if shape == "chain" else runs[0]
                runs.append(graph.submit(nursery, {"x": source["y"]}, lane=lane))
            end = Fence.all(runs)
            await trio.testing.wait_all_tasks_blocked()
            runs[0].cancel() if cancel else start.signal()
        assert (
            {run.state for run in runs} == {end.state} == {"cancelled" if cancel else "signalled"}
        )
        assert cancel or await runs[-1].result() == {"y": count if shape == "chain" else 2}


@on_each_loop
async def test_a_function_may_block_call_a_graph_and_join_a_graph_of_runs():
    caller = contextvars.ContextVar("caller")
    async with asyncinfer.open_runtime(threads=1) as runtime, anyio.create_task_group() as tasks:
        graph = await runtime.load(ADD_ONE)
        function = runtime.function(lambda y: (caller.get(), graph.run_sync({"x": y})["y"]))
        caller.set("me")
        middle = function.submit(tasks, graph.submit(tasks, {"x": [0]})["y"])
        assert await graph.run({"x": middle[1]}) == {"y": 3}
        assert (await middle.result())[0] == "me"
        with pytest.raises(ZeroDivisionError):
            await runtime.function(lambda n: 1 / n).run(0)
        with pytest.raises(asyncinfer.InvalidStateError):
            await runtime.function(lambda _: runtime.close()).run(0)


@on_each_loop
async def test_a_function_is_bounded_and_a_cancellation_waits_for_it():
    leave, returned = threading.Event(), []
    async with asyncinfer.open_runtime() as runtime:
        function = runtime.function(lambda n: (leave.wait(), returned.append(n)), concurrency=2)
        async with anyio.create_task_group() as tasks:
            for n in range(5):
                function.submit(tasks, n)
            await until(lambda: function.statistics().running == 2)
            tasks.cancel_scope.cancel()
            threading.Timer(0.02, leave.set).start()
        assert sorted(returned) == [0, 1]


@on_each_loop
async def test_a_batched_function_fails_only_the_guilty_argument():
    sizes = []

    def invert(numbers):
        sizes.append(len(numbers))
        return [1 / n for n in numbers]

    async with asyncinfer.open_runtime() as runtime:
        function = runtime.function(invert, batched=True)
        results = await gather(*[lambda n=n: function.run(n) for n in range(-30, 30)])
    assert isinstance(results.pop(30), ZeroDivisionError)
    assert results == [1 / n for n in range(-30, 30) if n]
    assert max(sizes) > 1


async def test_a_deadline_that_cancels_a_run_cancels_its_waiter_too(autojump_clock):
    with asyncinfer.open_runtime() as runtime:
        function = runtime.function(abs)
        for _ in range(50):  # trio cancels the tasks of a scope in no fixed order
            with trio.move_on_after(1) as scope:
                async with trio.open_nursery() as nursery:
                    await function.submit(nursery, 1, after=[Event()]).result()
            assert scope.cancelled_caught
