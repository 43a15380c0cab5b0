"""Faults of our own, of the machine and of other callers, and Ctrl-C at the worst moment."""

import asyncio
import gc
import itertools
import os
import signal
import sys
import threading
import weakref

import anyio
import numpy as np
import pytest

import asyncinfer
from asyncinfer._loop import Departure, Waiter, block
from tests.loops import (
    AT_ONCE,
    PATIENCE,
    doubler,
    fake_graph,
    gather,
    on_asyncio,
    on_each_loop,
    row,
    run_all,
    teach,
    until,
)
from tests.models import parse

NEGATE = parse("m (float[n, 2] x) => (float[n, 2] y) { y = Neg(x) }")
IN_PAIRS = asyncinfer.Batching(max_size=2)
PACKAGE = os.path.dirname(asyncinfer.__file__)


async def test_a_lasting_fault_in_the_policy_neither_spins_nor_hangs(monkeypatch):
    faults = []

    def broken(*_):
        faults.append(None)
        raise ZeroDivisionError

    async with fake_graph() as (graph, _, _):
        with monkeypatch.context() as patch:
            patch.setattr("asyncinfer._policy._policy.Policy.next", broken)
            with pytest.raises(asyncinfer.RunError):
                await graph.run(row(1))
            await anyio.sleep(0.05)
        assert len(faults) <= 2
        assert (await graph.run(row(1)))["y"][0, 0] == 2


async def test_a_fault_in_queuing_reaches_every_caller(monkeypatch):
    async with fake_graph() as (graph, _, _):
        with monkeypatch.context() as patch:
            patch.setattr("asyncinfer._policy._policy.Policy.add", lambda *_: 1 / 0)
            async with graph.map([row(1)] * 9, errors="return") as results:
                assert [type(result) async for result in results] == [asyncinfer.RunError] * 9
            with pytest.raises(asyncinfer.RunError, match="ZeroDivisionError"):
                await graph.run(row(1))
        assert (await graph.run(row(1), timeout=PATIENCE))["y"][0, 0] == 2


async def test_a_fault_in_queuing_a_part_fails_the_whole(monkeypatch):
    async with asyncinfer.open_runtime(threads=1) as runtime:
        graph = await runtime.load(NEGATE, batching=IN_PAIRS)
        policy, turns = graph._endpoint.scheduler.policy, itertools.count()
        add = policy.add
        monkeypatch.setattr(policy, "add", lambda *a: 1 / 0 if next(turns) == 3 else add(*a))
        inputs = {"x": np.ones((20, 2), np.float32)}
        with pytest.raises(asyncinfer.RunError, match="ZeroDivisionError"):
            await graph.run(inputs, timeout=PATIENCE)
        assert (await graph.run(inputs, timeout=PATIENCE))["y"].sum() == -40


async def test_a_fault_in_making_a_batch_gives_its_thread_back(monkeypatch):
    async with fake_graph() as (graph, _, _):
        await graph.run(row(1))
        with monkeypatch.context() as patch:
            patch.setattr("asyncinfer._scheduler._request.Call", lambda *_: 1 / 0)
            with pytest.raises(asyncinfer.RunError):
                await graph.run(row(1))
        assert (await graph.run(row(1), timeout=PATIENCE))["y"][0, 0] == 2


async def test_a_graph_recovers_once_threads_can_be_started_again(monkeypatch):
    def no_threads(*_):
        raise RuntimeError("can't start new thread")

    async with fake_graph() as (graph, _, _):
        with monkeypatch.context() as patch:
            patch.setattr("asyncinfer._scheduler._workers._start", no_threads)
            with pytest.raises(asyncinfer.RunError, match="start new thread"):
                await graph.run(row(1))
        assert (await graph.run(row(1), timeout=PATIENCE))["y"][0, 0] == 2


async def test_a_backend_on_trial_cannot_fail_a_caller(monkeypatch):
    first, second = doubler(name="first"), doubler(name="second")
    load = second.load

    def forgetful(*arguments):
        session = load(*arguments)
        session.run = lambda *_: []
        return session

    monkeypatch.setattr(second, "load", forgetful)
    async with asyncinfer.open_runtime(backends=[first, second]) as runtime:
        graph = await runtime.load(first.model)
        assert (await graph.run(row(1)))["y"][0, 0] == 2
        assert not graph.backends[1].serving


async def test_a_backend_that_gives_too_many_outputs_fails_the_run(monkeypatch):
    fake = doubler()
    load = fake.load

    def generous(*arguments):
        session = load(*arguments)
        session.run = lambda inputs, *_: [inputs["x"], inputs["x"] * 2]
        return session

    monkeypatch.setattr(fake, "load", generous)
    async with fake_graph(fake) as (graph, _, _):
        with pytest.raises(asyncinfer.RunError):
            await graph.run(row(1))


async def test_a_kept_error_keeps_none_of_the_other_callers_arrays():
    def picky(inputs):
        if inputs["x"].min() < 0:
            raise ValueError("negative")
        return {"y": inputs["x"] * 2}

    async with fake_graph(doubler(picky), batching=AT_ONCE) as (graph, fake, _):
        await teach(graph)
        errors, arrays = [], []

        async def call(value):
            inputs = row(value)
            try:
                arrays.extend(map(weakref.ref, [(await graph.run(inputs))["y"], inputs["x"]]))
            except asyncinfer.RunError as error:
                errors.append(error)

        async with anyio.create_task_group() as tasks:
            with fake.hold():
                for value in [1, 2, 3, -1, 4, 5, 6, 7]:
                    tasks.start_soon(call, value)
                    await anyio.wait_all_tasks_blocked()
    gc.collect()
    assert len(errors) == 1
    assert [array() for array in arrays] == [None] * 14


async def test_the_parts_of_a_divided_request_do_not_fill_the_queue():
    big = np.arange(4000, dtype=np.float32).reshape(-1, 2)
    async with asyncinfer.open_runtime(threads=1) as runtime:
        graph = await runtime.load(NEGATE, batching=IN_PAIRS, max_queued=5)
        program = graph._endpoint.program
        compute, go = program.compute, threading.Event()
        program.compute = lambda batch: go.wait() and compute(batch)
        async with anyio.create_task_group() as tasks:
            try:
                whole = graph.submit(tasks, {"x": big})
                await until(lambda: program.part_tally.running)
                submitted = graph.submit(tasks, row(1))
                tasks.start_soon(graph.run, row(2))
                await anyio.wait_all_tasks_blocked()
            finally:
                go.set()
        assert np.array_equal((await whole.result())["y"], -big)
        assert (await submitted.result())["y"][0, 0] == -1
        assert graph.statistics().completed == 3


async def test_a_request_is_cut_a_few_parts_at_a_time(monkeypatch):
    monkeypatch.setattr("asyncinfer._policy._dividing.MOST_PARTS", 8)
    big = np.arange(2000, dtype=np.float32).reshape(-1, 2)
    async with asyncinfer.open_runtime(threads=1) as runtime:
        graph = await runtime.load(NEGATE, batching=IN_PAIRS)
        program, calls = graph._endpoint.program, []
        run = program.engines.run
        program.engines.run = lambda inputs, *rest: (
            calls.append((len(inputs["x"]), program.account.queued)) or run(inputs, *rest)
        )
        assert np.array_equal((await graph.run({"x": big}))["y"], -big)
    rows, queued = np.max(calls, axis=0)
    assert rows == 2
    assert queued < 50


@on_each_loop
async def test_divided_requests_under_cancels_swaps_and_a_close(monkeypatch):
    monkeypatch.setattr("asyncinfer._policy._dividing.MOST_PARTS", 4)
    rng = np.random.default_rng(0)
    async with asyncinfer.open_runtime(threads=2) as runtime:
        graph = await runtime.load(NEGATE, batching=IN_PAIRS)

        async def caller():
            while True:
                x = rng.random((rng.integers(1, 60), 2), np.float32)
                out = {"y": np.zeros_like(x)} if rng.random() < 0.5 else None
                with anyio.move_on_after(rng.exponential(0.005)):
                    assert np.array_equal((await graph.run({"x": x}, out=out))["y"], -x)

        async def meddler():
            for swaps in range(1, 5):
                await until(lambda n=swaps: graph.statistics().completed > 10 * n)
                await graph.swap(NEGATE)
            await graph.aclose()

        done, *errors = await gather(meddler, *[caller] * 8)
        assert (done, {type(error) for error in errors}) == (None, {asyncinfer.ClosedError})
        counts = runtime.statistics()
        assert (counts.queued, counts.running, counts.waiting) == (0, 0, 0)


@on_asyncio
async def test_a_task_cancel_is_not_lost_behind_a_timeout():
    started, go = threading.Event(), threading.Event()
    async with asyncinfer.open_runtime() as runtime:
        function = runtime.function(lambda _: (started.set(), go.wait()))
        scope = anyio.CancelScope()

        async def call():
            with scope:
                await function.run(None)

        task = asyncio.create_task(call())
        await until(started.is_set)
        scope.cancel()
        await asyncio.sleep(0.01)
        task.cancel()
        await asyncio.sleep(0.01)
        go.set()
        await asyncio.wait([task])
        assert task.cancelled()


@pytest.mark.parametrize("inline", [False, True])
def test_ctrl_c_at_any_point_of_a_blocking_run_leaves_the_graph_usable(inline):
    """Python handles a signal where a function begins, or a built-in one has returned."""

    def interrupt_at(point):
        points = itertools.count()

        def profile(frame, event, _):
            ours = frame.f_code.co_filename.startswith(PACKAGE)
            if ours and event in ("call", "c_return") and next(points) == point:
                sys.setprofile(None)
                signal.raise_signal(signal.SIGINT)

        sys.setprofile(profile)

    fake = doubler()
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    runtime = asyncinfer.open_runtime(backends=None if inline else [fake], threads=1)
    graph = runtime.load_sync(NEGATE if inline else fake.model)
    try:
        for point in itertools.count():
            for _ in range(3):
                graph.run_sync(row(1), timeout=PATIENCE)
            try:
                interrupt_at(point)
                graph.run_sync(row(1))
                break
            except KeyboardInterrupt:
                assert (graph.statistics().queued, graph.statistics().running) == (0, 0)
            finally:
                sys.setprofile(None)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert point > 10
    runtime.close()


async def test_a_binding_refuses_a_priority_that_cannot_be_ordered():
    async with fake_graph() as (graph, _, _):
        with pytest.raises(ValueError, match="finite"):
            await graph.bind(row(1), {}).run(priority=float("nan"))
        assert [r["y"][0, 0] for r in await run_all(graph, [row(1)])] == [2]


async def test_statistics_do_not_wait_for_a_backend_to_close():
    fake, closing, go, waits = doubler(), threading.Event(), threading.Event(), []
    fake.close = lambda: (closing.set(), waits.append(go.wait(PATIENCE)))
    async with fake_graph(fake) as (_, _, runtime), anyio.create_task_group() as tasks:
        tasks.start_soon(runtime.aclose)
        await until(closing.is_set)
        runtime.statistics()
        go.set()
    assert waits == [True]


async def test_a_swap_with_no_thread_to_free_the_old_model_strands_nobody(monkeypatch):
    def no_threads(*_):
        raise RuntimeError("can't start new thread")

    async with fake_graph() as (graph, fake, _), anyio.create_task_group() as tasks:
        with fake.hold():
            run = graph.submit(tasks, row(1), timeout=PATIENCE)
            await fake.wait_for_calls()
            await graph.swap(fake.model)
            monkeypatch.setattr("asyncinfer._scheduler._workers._start", no_threads)
        assert (await run.result())["y"][0, 0] == 2


async def test_a_fault_in_waking_one_kind_of_caller_strands_no_other():
    class BrokenPort:
        def wake(self, _):
            raise ZeroDivisionError

    async with fake_graph(batching=AT_ONCE) as (graph, fake, _):
        await teach(graph)
        program = graph._endpoint.program
        async with anyio.create_task_group() as tasks:
            with fake.hold():
                graph.submit(tasks, row(0))
                await fake.wait_for_calls(len(fake.calls) + 1)
                request = program.request(row(1))
                request.port = BrokenPort()
                program.scheduler.admit(request)
                run = graph.submit(tasks, row(2))
                await until(lambda: graph.statistics().queued == 2)
        assert (await run.result())["y"][0, 0] == 4


def test_a_thread_whose_time_runs_out_as_its_work_ends_waits_for_the_answer():
    class Finishing(Waiter):
        answer = None

        def abandon(self):
            threading.Timer(0.01, self.hand_out).start()
            return Departure.TOO_LATE

        def hand_out(self):
            self.answer = "ready"
            self.port.wake([self])

    waiter = Finishing()
    assert block(waiter, lambda: None, timeout=0)
    assert waiter.answer == "ready"
