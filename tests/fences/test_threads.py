"""Fences from plain threads."""

import threading

import anyio
import pytest

import asyncinfer
from asyncinfer._scheduler._fences import _Join
from tests.loops import PATIENCE, doubler, fake_graph, gather, row, until


@pytest.mark.parametrize(
    ("join", "decide", "overtake", "expected"),
    [
        ("all", lambda event: event.fail(ValueError()), lambda event: event.signal(), "failed"),
        ("any", lambda event: event.signal(), lambda event: event.fail(ValueError()), "signalled"),
    ],
)
def test_the_member_that_decides_a_join_is_not_overtaken(
    monkeypatch, join, decide, overtake, expected
):
    first, last = asyncinfer.Event(), asyncinfer.Event()
    joined = getattr(asyncinfer.Fence, join)(first, last)

    def preempted(self, *outcome):
        monkeypatch.undo()
        thread = threading.Thread(target=overtake, args=[last])
        thread.start()
        thread.join()
        return self._settle(*outcome)

    monkeypatch.setattr(_Join, "_settle", preempted)
    decide(first)
    assert joined.state == expected


async def test_closing_fails_a_thread_that_waits_on_a_fence():
    async with fake_graph() as (graph, _, runtime):

        async def close():
            await until(lambda: graph.statistics().waiting)
            await runtime.aclose()

        def wait():
            graph.run_sync(row(1), after=[asyncinfer.Event()], timeout=PATIENCE)

        error, _ = await gather(lambda: anyio.to_thread.run_sync(wait), close)
        assert isinstance(error, asyncinfer.ClosedError)


def test_a_thread_waits_on_fences_as_a_task_does():
    fake, fence = doubler(), asyncinfer.Event()
    with asyncinfer.open_runtime(backends=[fake]) as runtime:
        graph = runtime.load_sync(fake.model)
        with pytest.raises(TimeoutError, match="fake"):
            graph.run_sync(row(1), after=[fence], timeout=0.01)
        assert (graph.statistics().cancelled, fake.calls, fence._subscribers) == (1, [], {})
        fence.signal()
        assert graph.run_sync(row(1), after=[fence])["y"][0, 0] == 2
        failed = asyncinfer.Event()
        failed.fail(ValueError())
        with pytest.raises(asyncinfer.BrokenFenceError):
            graph.run_sync(row(1), after=[fence, failed])


async def test_a_thread_can_take_a_pending_output():
    async with fake_graph() as (graph, _, _), anyio.create_task_group() as tasks:
        pending = graph.submit(tasks, row(1))["y"]
        assert (await anyio.to_thread.run_sync(graph.run_sync, {"x": pending}))["y"][0, 0] == 4
