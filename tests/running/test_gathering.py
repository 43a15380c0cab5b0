"""Small crowds of tiny requests, answered in one call on their own loop."""

import contextlib
import functools
import threading
from math import inf

import anyio
import pytest
import trio

import asyncinfer
from asyncinfer._scheduler import _gathering, _scheduler, _server, _workers
from tests.loops import (
    AT_ONCE,
    PATIENCE,
    doubler,
    fake_graph,
    gather,
    on_each_loop,
    row,
    run_all,
    until,
)

CROWD = list(range(1, 9))
POISON = 13


@contextlib.asynccontextmanager
async def gathering_graph(twin=False, **load):
    """A graph that has learned what `CROWD` costs. Gives the calls that were made on this loop.

    With `twin`, it gives two such graphs.
    """
    on_loop, loop_thread = [], threading.get_ident()

    def double(inputs):
        if threading.get_ident() == loop_thread:
            on_loop.append(sorted(inputs["x"][:, 0].tolist()))
        assert POISON not in inputs["x"]
        return {"y": inputs["x"] * 2}

    load["batching"] = AT_ONCE
    async with fake_graph(doubler(double), threads=2, **load) as (first, fake, runtime):
        graphs = [first, await runtime.load(fake.model, **load)] if twin else [first]
        for graph in graphs:
            program = graph._endpoint.program
            program.runs_inline = program.forms_run_inline = True
            with anyio.fail_after(PATIENCE):
                while CROWD not in on_loop:
                    await run_all(graph, map(row, CROWD))
            del on_loop[:], fake.calls[:]
        yield graphs if twin else first, on_loop, fake


@pytest.fixture(autouse=True)
def every_call_is_quick(monkeypatch):
    monkeypatch.setattr(_workers, "HOP_BOOKKEEPING", 60)
    monkeypatch.setattr(_workers, "LONGEST_HOP", 60)
    monkeypatch.setattr(_scheduler, "MOST_SECONDS_ON_A_LOOP", inf)
    monkeypatch.setattr(_gathering, "WORTH_GATHERING", 0)
    monkeypatch.setattr(_server, "COSTLY_REQUEST", inf)
    monkeypatch.setattr(_server, "COSTLY_BATCH", inf)
    monkeypatch.setattr("asyncinfer._policy._policy.Policy._limit", lambda *_: 1000)


def values(results):
    return [result["y"][0, 0] if isinstance(result, dict) else result for result in results]


@on_each_loop
async def test_a_small_crowd_shares_one_call_on_its_loop():
    async with gathering_graph() as (graph, on_loop, _):
        before = graph.statistics()
        assert values(await run_all(graph, map(row, CROWD))) == [2 * n for n in CROWD]
        after = graph.statistics()
    assert on_loop == [CROWD]
    assert (after.completed - before.completed, after.engine_calls - before.engine_calls) == (8, 1)
    assert after.queued == after.running == 0


@on_each_loop
async def test_a_timeout_that_is_far_off_does_not_keep_a_crowd_apart():
    async with gathering_graph() as (graph, on_loop, _):
        await run_all(graph, map(row, CROWD), timeout=PATIENCE)
    assert on_loop == [CROWD]


@on_each_loop
async def test_a_lone_submitted_run_skips_the_worker_unless_it_waits_on_a_fence(monkeypatch):
    monkeypatch.setattr(_scheduler, "CHEAPER_THAN_QUEUING", 60)
    async with gathering_graph() as (graph, on_loop, _), anyio.create_task_group() as tasks:
        first = await graph.submit(tasks, row(1)).result()
        second = await graph.submit(tasks, row(2), after=[asyncinfer.Fence.all()]).result()
    assert values([first, second]) == [2, 4]
    assert on_loop == [[1]]


async def test_an_interrupt_in_a_submitted_run_on_the_loop_leaves_nothing_running(monkeypatch):
    class Interrupt(BaseException):
        pass

    def interrupted(*_):
        raise Interrupt

    monkeypatch.setattr(_scheduler, "CHEAPER_THAN_QUEUING", 60)
    async with gathering_graph() as (graph, _, _):
        monkeypatch.setattr(graph._endpoint.program, "run_inline", interrupted)
        with contextlib.suppress(BaseExceptionGroup):
            async with trio.open_nursery() as nursery:
                run = graph.submit(nursery, row(1))
        assert (run.state, graph.statistics().running) == ("cancelled", 0)


def calls_in_turn(graphs):
    return [
        functools.partial(graph.run, row(n + 20 * index))
        for n in CROWD
        for index, graph in enumerate(graphs)
    ]


@on_each_loop
async def test_the_crowds_of_two_graphs_are_gathered_side_by_side():
    async with gathering_graph(twin=True) as (graphs, on_loop, _):
        answers = values(await gather(*calls_in_turn(graphs)))
    assert answers == [2 * (n + shift) for n in CROWD for shift in (0, 20)]
    assert sorted(on_loop) == [CROWD, [n + 20 for n in CROWD]]


@on_each_loop
async def test_calls_past_the_limit_of_a_turn_go_to_a_worker(monkeypatch):
    async with gathering_graph(twin=True) as (graphs, on_loop, fake):
        monkeypatch.setattr("asyncinfer._policy.Bucket.seconds_for", lambda *_: 2)
        monkeypatch.setattr("asyncinfer._scheduler._program.Program.may_inline", lambda *_: False)
        monkeypatch.setattr(_scheduler, "MOST_SECONDS_ON_A_LOOP", 3)
        await gather(*calls_in_turn(graphs))
    assert [len(call) for call in on_loop] == [len(CROWD)]
    assert sum(len(inputs["x"]) for inputs in fake.calls) == 2 * len(CROWD)


@on_each_loop
async def test_only_the_guilty_fail():
    async with gathering_graph() as (graph, on_loop, _):
        *answers, error = values(await run_all(graph, map(row, [*CROWD[1:], POISON])))
    assert on_loop == [[*CROWD[1:], POISON]]
    assert answers == [2 * n for n in CROWD[1:]]
    assert isinstance(error, asyncinfer.RunError)


@pytest.mark.parametrize("leaver", [0, 4, 7], ids=["the gatherer", "another", "before it calls"])
@on_each_loop
async def test_one_who_is_cancelled_never_runs_and_strands_nobody(leaver):
    scopes, answers = [], {}

    async def call(graph):
        scopes.append(scope := anyio.CancelScope())
        value = len(scopes)
        if value == len(CROWD):
            scopes[leaver].cancel()
        with scope:
            answers[value] = (await graph.run(row(value)))["y"][0, 0]

    async with gathering_graph() as (graph, _, fake):
        with anyio.fail_after(PATIENCE):
            await gather(*[functools.partial(call, graph)] * len(CROWD))
        assert graph.statistics().queued == 0
    assert answers == {n: 2 * n for n in CROWD if n != leaver + 1}
    assert not any(leaver + 1 in inputs["x"] for inputs in fake.calls)


@on_each_loop
async def test_a_loop_that_blocks_while_gathering_holds_up_no_other_caller():
    async def block(graph):
        other_loop = threading.Thread(target=trio.run, args=(graph.run, row(20)))
        other_loop.start()
        other_loop.join(PATIENCE)
        assert not other_loop.is_alive()
        return graph.run_sync(row(30), timeout=PATIENCE)

    async with gathering_graph() as (graph, _, _):
        calls = [functools.partial(graph.run, row(n)) for n in CROWD]
        calls.insert(4, functools.partial(block, graph))
        assert values(await gather(*calls)) == [2, 4, 6, 8, 60, 10, 12, 14, 16]


@on_each_loop
async def test_a_crowd_past_max_queued_is_not_gathered():
    async with gathering_graph(max_queued=8) as (graph, on_loop, _):
        results = await run_all(graph, map(row, range(20, 32)))
    assert [type(result) for result in results].count(asyncinfer.OverloadedError) == 4
    assert on_loop == []


@on_each_loop
async def test_a_close_fails_those_being_gathered():
    async def close(graph):
        graph._endpoint.scheduler.deliver(graph._endpoint.refuse("closed"))

    async with gathering_graph() as (graph, on_loop, _):
        calls = [functools.partial(graph.run, row(n)) for n in CROWD]
        calls.insert(4, functools.partial(close, graph))
        results = await gather(*calls)
    assert [type(result) for result in results].count(asyncinfer.ClosedError) == len(CROWD)
    assert on_loop == []


@on_each_loop
async def test_those_being_gathered_keep_their_model_through_a_swap():
    turns = iter(CROWD)

    async def call():
        if (value := next(turns)) == 5:
            graph._endpoint.swap(successor)
        await graph.run(row(value))

    async with gathering_graph(twin=True) as ((graph, other), on_loop, _):
        old, successor = graph._endpoint.program, other._endpoint.program
        with anyio.fail_after(PATIENCE):
            await gather(*[call] * len(CROWD))
        await until(lambda: old.drained)
    assert sorted(on_loop) == [CROWD[:4], CROWD[4:]]


@on_each_loop
async def test_requests_of_a_new_sort_are_not_taken_to_be_quick():
    """Their cost could differ by any amount, whatever the size of their inputs."""
    async with gathering_graph() as (graph, on_loop, _):
        await run_all(graph, map(row, CROWD), outputs=["y"])
    assert on_loop == []


@pytest.mark.parametrize("delay", range(4))
@on_each_loop
async def test_a_latecomer_in_a_cancelled_scope_is_not_gathered(delay):
    async def late(graph):
        for _ in range(delay):
            await anyio.lowlevel.checkpoint()
        with anyio.CancelScope() as scope:
            scope.cancel()
            await graph.run(row(99))

    async with gathering_graph() as (graph, on_loop, _):
        calls = [functools.partial(graph.run, row(n)) for n in CROWD]
        await gather(functools.partial(late, graph), *calls)
    assert not any(99 in call for call in on_loop)


async def test_an_interrupt_in_the_call_ends_only_the_gatherer(monkeypatch):
    class Interrupt(BaseException):
        pass

    def interrupted(*_):
        raise Interrupt

    async def call(graph, value):
        with contextlib.suppress(Interrupt):
            return await graph.run(row(value))

    async with gathering_graph() as (graph, _, fake):
        monkeypatch.setattr(graph._endpoint.program, "_run_together", interrupted)
        results = await gather(*(functools.partial(call, graph, n) for n in CROWD))
    assert results.count(None) == 1
    assert sum(len(inputs["x"]) for inputs in fake.calls) == len(CROWD) - 1
