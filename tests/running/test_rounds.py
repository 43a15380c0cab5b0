"""Rounds: a worker takes a steady crowd's arrivals without asking the policy."""

import contextlib
import threading
from math import inf
from time import monotonic

import anyio
import numpy as np
import pytest

import asyncinfer
from asyncinfer._policy import Policy
from asyncinfer._scheduler import _server
from tests import models
from tests.loops import AT_ONCE, PATIENCE, doubler, fake_graph, on_each_loop, row, seen, until

FIRST, SECOND = list(range(1, 9)), list(range(11, 19))
POISON = 13


@pytest.fixture(autouse=True)
def rounds(monkeypatch):
    """Every batch counts as brief and cheap, however slow the machine. Lists the rounds' sizes."""
    sizes, next_round = [], _server.next_round

    def watched(*arguments):
        if (batch := next_round(*arguments)) is not None:
            sizes.append(len(batch.requests))
        return batch

    monkeypatch.setattr(_server, "next_round", watched)
    monkeypatch.setattr(_server, "_is_brief", lambda batch: len(batch.requests) > 1)
    monkeypatch.setattr(_server, "COSTLY_REQUEST", inf)
    monkeypatch.setattr(_server, "COSTLY_BATCH", inf)
    monkeypatch.setattr(Policy, "_limit", lambda *_: 16)
    return sizes


class Crowd:
    """Callers of a graph whose engine makes a call only when it is let."""

    def __init__(self, poison):
        self.permits = threading.Semaphore(0)
        self.outcomes, self.scopes = {}, {}

        def double(inputs):
            assert self.permits.acquire(timeout=PATIENCE)
            assert poison not in inputs["x"]
            return {"y": inputs["x"] * 2}

        self.fake = doubler(double)

    async def _call(self, value, options):
        with anyio.CancelScope() as self.scopes[value]:
            try:
                self.outcomes[value] = (await self.graph.run(row(value), **options))["y"][0, 0]
            except asyncinfer.AsyncInferError as error:
                self.outcomes[value] = type(error)

    async def send(self, values, **options):
        for value in values:
            self.tasks.start_soon(self._call, value, options)
            await until(lambda value=value: value in self.scopes)

    async def next_call(self):
        calls = len(self.fake.calls)
        self.permits.release()
        await self.fake.wait_for_calls(calls + 1)


@contextlib.asynccontextmanager
async def in_a_brief_batch(poison=-1, batching=AT_ONCE, **load):
    """`FIRST` are in the engine. Afterwards everything has ended, and the counts add up."""
    crowd = Crowd(poison)
    async with fake_graph(crowd.fake, batching=batching, **load) as (crowd.graph, fake, _):
        crowd.permits.release()
        await crowd.graph.run(row(0))
        async with anyio.create_task_group() as crowd.tasks:
            await crowd.send([0])
            await fake.wait_for_calls(2)
            await crowd.send(FIRST)
            await crowd.next_call()
            assert seen(fake)[-1] == FIRST
            del fake.calls[:]
            try:
                yield crowd
            finally:
                crowd.permits.release(100)
        counts = crowd.graph.statistics()
        assert counts.queued == counts.running == 0
        ended = counts.completed + counts.failed + counts.cancelled + counts.rejected
        assert ended == len(crowd.scopes) + 1


def doubled(values):
    return {value: 2 * value for value in [0, *FIRST, *values]}


@on_each_loop
async def test_arrivals_like_the_last_batch_follow_it(rounds):
    async with in_a_brief_batch() as crowd:
        await crowd.send(SECOND)
    assert rounds == [8]
    assert seen(crowd.fake) == [SECOND]
    assert crowd.outcomes == doubled(SECOND)
    assert crowd.graph.statistics().engine_calls == 4


@on_each_loop
async def test_only_the_guilty_fail(rounds):
    async with in_a_brief_batch(POISON) as crowd:
        await crowd.send(SECOND)
    assert rounds == [8]
    assert crowd.outcomes == doubled(SECOND) | {POISON: asyncinfer.RunError}


@on_each_loop
async def test_one_who_is_cancelled_among_the_arrivals_never_runs():
    async with in_a_brief_batch() as crowd:
        await crowd.send([10, *SECOND])
        crowd.scopes[10].cancel()
        await until(lambda: crowd.scopes[10].cancelled_caught)
    assert seen(crowd.fake) == [SECOND]
    assert crowd.outcomes == doubled(SECOND)


@pytest.mark.parametrize("leaving", [3, 8])
@on_each_loop
async def test_callers_leave_a_round_at_once(rounds, leaving):
    async with in_a_brief_batch() as crowd:
        await crowd.send(SECOND)
        await crowd.next_call()
        for value in SECOND[:leaving]:
            crowd.scopes[value].cancel()
        await until(lambda: crowd.graph.statistics().cancelled == leaving)
    assert rounds == [8]
    assert crowd.outcomes == doubled(SECOND[leaving:])


@pytest.mark.parametrize("options", [{}, {"timeout": PATIENCE}])
async def test_an_urgent_request_goes_ahead_of_a_round(rounds, options):
    async with in_a_brief_batch() as crowd:
        await crowd.send([99], priority=1, **options)
        await crowd.send(SECOND)
    assert rounds == []
    assert seen(crowd.fake) == [[99], SECOND]


@pytest.mark.parametrize("leavers", [[], [0, 200]])
@on_each_loop
async def test_a_batch_that_is_woken_in_slices_keeps_its_order(monkeypatch, leavers):
    monkeypatch.setattr(Policy, "_limit", lambda *_: 1000)
    many = range(100, 500)
    async with in_a_brief_batch() as crowd:
        for value in many:
            crowd.tasks.start_soon(crowd._call, value, {})
        await until(lambda: crowd.graph.statistics().queued == len(many))
        await crowd.next_call()
        for index in leavers:
            crowd.scopes[many[index]].cancel()
        await until(lambda: crowd.graph.statistics().cancelled == len(leavers))
    assert len(seen(crowd.fake)) == 1
    assert crowd.outcomes == doubled(value for value in many if value - 100 not in leavers)


async def test_an_urgent_request_is_seen_while_its_graph_is_at_max_threads(rounds):
    async with in_a_brief_batch(threads=2, max_threads=1) as crowd:
        await crowd.send([99], priority=1, timeout=PATIENCE)
        scheduler = crowd.graph._endpoint.scheduler
        with scheduler.lock:
            assert scheduler.policy.next(monotonic()) is None  # as another worker would find
        await crowd.send(SECOND)
    assert seen(crowd.fake) == [[99], SECOND]


@on_each_loop
async def test_a_run_in_a_cancelled_scope_is_not_queued_beside_another(monkeypatch):
    queued = []
    async with fake_graph(threads=2) as (graph, fake, _), anyio.create_task_group() as tasks:
        await graph.run(row(0))
        with fake.hold():
            tasks.start_soon(graph.run, row(1))
            await fake.wait_for_calls(2)
            monkeypatch.setattr(Policy, "add", lambda *_: queued.append(1))
            with anyio.CancelScope() as scope:
                scope.cancel()
                await graph.run(row(2))
    assert scope.cancelled_caught
    assert not queued


async def test_a_round_keeps_to_max_size():
    pairs = asyncinfer.Batching(axes={"x": 0}, exact=False, max_size=8)
    async with in_a_brief_batch(batching=pairs) as crowd:
        await crowd.send([*SECOND, 19])
    assert seen(crowd.fake) == [SECOND, [19]]


async def test_a_round_keeps_to_max_queued():
    async with in_a_brief_batch(max_queued=8) as crowd:
        await crowd.send([*SECOND, 19])
    assert crowd.outcomes == doubled(SECOND) | {19: asyncinfer.OverloadedError}


async def test_arrivals_after_a_close_are_refused(rounds):
    async with in_a_brief_batch() as crowd:
        crowd.tasks.start_soon(crowd.graph.aclose)
        await until(lambda: crowd.graph._endpoint.program.closed_because)
        await crowd.send(SECOND)
        crowd.permits.release()
        await until(lambda: crowd.outcomes.keys() >= set(SECOND))
        for value in SECOND:  # they were never accepted, so they are not counted
            del crowd.scopes[value]
    assert rounds == []
    assert {crowd.outcomes[value] for value in SECOND} == {asyncinfer.ClosedError}


@on_each_loop
async def test_a_crowd_on_a_real_engine_gets_its_own_answers(monkeypatch):
    monkeypatch.setattr(Policy, "_limit", lambda *_: 64 * 64)
    model, pixels = models.digits_mlp(), models.digits()[0][:128]
    _, expected = models.bare(model).run(None, {"X": pixels})

    async def caller(graph, index):
        for _ in range(50):
            index = (index + 1) % len(pixels)
            answer = await graph.run({"X": pixels[index, None]})
            assert np.abs(answer["probabilities"] - expected[index]).max() < 1e-5

    async with asyncinfer.open_runtime() as runtime, anyio.create_task_group() as tasks:
        graph = await runtime.load(model)
        for index in range(len(pixels)):
            tasks.start_soon(caller, graph, index)
