import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np
import pytest
import trio.testing

import asyncinfer
from asyncinfer._api._budget import default_threads
from tests.loops import RUNNERS, doubler, fake_graph, on_each_loop, row, run_all, seen, until
from tests.models import bare, digits, digits_mlp, parse

TWO_OUTPUTS = "m (float[n] x) => (float[n] a, float[n] b) { a = Neg(x) b = Abs(x) }"


@on_each_loop
async def test_concurrent_callers_each_get_their_own_answer():
    pixels = digits()[0][:300]
    labels, probabilities = bare(digits_mlp()).run(None, {"X": pixels})
    async with asyncinfer.open_runtime() as runtime:
        graph = await runtime.load(digits_mlp())
        results = await run_all(graph, [{"X": one[None]} for one in pixels])
        statistics = graph.statistics()
    assert [result["label"][0] for result in results] == labels.tolist()
    together = np.concatenate([result["probabilities"] for result in results])
    np.testing.assert_allclose(together, probabilities, atol=1e-5)
    assert (statistics.completed, statistics.queued, statistics.running) == (300, 0, 0)
    assert statistics.engine_calls < 250
    assert runtime.statistics() == statistics


def test_threads_and_loops_share_one_graph():
    pixels = digits()[0][:120]
    (labels,) = bare(digits_mlp()).run(["label"], {"X": pixels})
    with asyncinfer.open_runtime() as runtime, ThreadPoolExecutor(6) as pool:
        graph = runtime.load_sync(digits_mlp())
        requests = [{"X": one[None]} for one in pixels]
        on_loops = [
            pool.submit(run, functools.partial(run_all, graph, requests))
            for run in RUNNERS.values()
        ]
        on_threads = list(pool.map(graph.run_sync, requests))
        for results in (on_threads, *(future.result() for future in on_loops)):
            assert [result["label"][0] for result in results] == labels.tolist()


@on_each_loop
async def test_outputs_picks_by_name():
    async with asyncinfer.open_runtime() as runtime:
        graph = await runtime.load(parse(TWO_OUTPUTS))
        assert list(await graph.run({"x": [-1.0]})) == ["a", "b"]
        assert await graph.run({"x": [-1.0]}, outputs=["b"]) == {"b": 1}
        with pytest.raises(asyncinfer.InvalidInputError, match="no output 'c'"):
            await graph.run({"x": [1.0]}, outputs=["c"])


async def test_a_tiny_lone_run_skips_the_worker_but_is_still_a_checkpoint():
    async with asyncinfer.open_runtime() as runtime:
        graph = await runtime.load(parse(TWO_OUTPUTS))
        inputs = {"x": np.ones(1, np.float32)}
        skipped = 0
        for _ in range(200):
            queued = graph.statistics().queue_seconds
            with trio.testing.assert_checkpoints():
                assert (await graph.run(inputs))["a"] == -1
            skipped += graph.statistics().queue_seconds == queued
        assert skipped
        with trio.CancelScope() as scope:
            scope.cancel()
            await graph.run(inputs)
        assert scope.cancelled_caught
        assert graph.statistics().completed == 200


async def test_a_model_whose_cost_depends_on_values_never_runs_on_the_loop():
    model = parse(
        "m (int64 n) => (int64[k] y) <int64 z = {0}, int64 s = {1}> { y = Range(z, n, s) }"
    )
    async with asyncinfer.open_runtime() as runtime:
        graph = await runtime.load(model)
        for _ in range(50):
            queued = graph.statistics().queue_seconds
            await graph.run({"n": np.array(1)})
            assert graph.statistics().queue_seconds > queued


@on_each_loop
async def test_higher_priority_goes_first_and_equals_keep_their_order():
    async with fake_graph() as (graph, fake, _), anyio.create_task_group() as tasks:
        with fake.hold():
            for count, (value, priority) in enumerate([(0, 0), (1, 0), (2, -1), (3, 5), (4, 0)]):
                tasks.start_soon(functools.partial(graph.run, row(value), priority=priority))
                await fake.wait_for_calls(1)
                await until(lambda count=count: graph.statistics().queued == count)
    assert seen(fake) == [[0], [3], [1], [4], [2]]


@on_each_loop
async def test_a_full_queue_refuses_and_recovers():
    async with fake_graph(max_queued=2) as (graph, fake, _):
        async with anyio.create_task_group() as tasks:
            with fake.hold():
                tasks.start_soon(graph.run, row(0))
                await fake.wait_for_calls(1)
                tasks.start_soon(run_all, graph, [row(1), row(2)])
                await until(lambda: graph.statistics().queued == 2)
                with pytest.raises(asyncinfer.OverloadedError, match="max_queued"):
                    await graph.run(row(3))
        await graph.run(row(4))
        assert (graph.statistics().rejected, graph.statistics().completed) == (1, 4)


@on_each_loop
async def test_graphs_share_one_budget_and_max_threads_caps_one():
    fake = doubler()
    async with asyncinfer.open_runtime(backends=[fake], threads=3) as runtime:
        capped = await runtime.load(fake.model, max_threads=1)
        free = await runtime.load(fake.model)
        async with anyio.create_task_group() as tasks:
            with fake.hold():
                tasks.start_soon(run_all, capped, [row(1)] * 5)
                await until(lambda: capped.statistics().queued == 4)
                tasks.start_soon(run_all, free, [row(2)] * 5)
                await until(lambda: free.statistics().queued == 3)
                assert (capped.statistics().running, free.statistics().running) == (1, 2)


@on_each_loop
async def test_an_engine_error_names_the_model_and_keeps_its_cause():
    model = parse("m (int64[n] i) => (float[n] y) <float[2] t = {1, 2}> { y = Gather(t, i) }")
    async with asyncinfer.open_runtime() as runtime:
        graph = await runtime.load(model, name="lookup")
        with pytest.raises(asyncinfer.RunError, match="lookup") as caught:
            await graph.run({"i": [7]})
        assert caught.value.__cause__ is not None
        assert await graph.run({"i": [1]}) == {"y": 2}


@on_each_loop
async def test_weights_are_supplied_apart_and_defaults_overridden():
    model = parse("m (float[n] x, float[1] w) => (float[n] y) <float[1] w = {2}> { y = Mul(x, w) }")
    async with asyncinfer.open_runtime() as runtime:
        graph = await runtime.load(model)
        assert [feature.name for feature in graph.overridable_inputs] == ["w"]
        results = await run_all(graph, [{"x": [1]}, {"x": [1], "w": [5]}] * 20)
        assert [result["y"][0] for result in results] == [2, 5] * 20
        other = await runtime.load(model, weights={"w": [7]})
        assert await other.run({"x": [1]}) == {"y": 7}


@on_each_loop
async def test_an_option_that_a_backend_cannot_honour_is_an_error():
    async with asyncinfer.open_runtime(backends=["reference"]) as runtime:
        with pytest.raises(asyncinfer.UnsupportedError, match="spinning"):
            await runtime.load(parse(TWO_OUTPUTS), options=asyncinfer.LoadOptions(spinning=True))
        graph = await runtime.load(parse(TWO_OUTPUTS))
        with pytest.raises(asyncinfer.UnsupportedError, match="log_tag"):
            await graph.run({"x": [1]}, options=asyncinfer.RunOptions(log_tag="t"))


@on_each_loop
async def test_an_unknown_backend_fails_at_the_open():
    with pytest.raises(asyncinfer.BackendUnavailableError, match="onnxruntime"):
        async with asyncinfer.open_runtime(backends=["onxruntime"]):
            pass


@pytest.mark.parametrize("broken", ["Decision", "rows_of_short_parts"])
async def test_a_fault_in_the_policy_reaches_the_callers(monkeypatch, broken):
    async with asyncinfer.open_runtime() as runtime:
        graph = await runtime.load(parse(TWO_OUTPUTS))
        with monkeypatch.context() as patch:
            patch.setattr(f"asyncinfer._policy._policy.{broken}", lambda *_: 1 / 0)
            errors = await run_all(graph, [{"x": [1, 2]}] * 10)
        assert all(isinstance(error.__cause__, ZeroDivisionError) for error in errors)
        assert await graph.run({"x": [1]}) == {"a": -1, "b": 1}
        assert (graph.statistics().failed, graph.statistics().queued) == (10, 0)


async def test_a_fault_while_learning_loses_no_answer(monkeypatch):
    monkeypatch.setattr("asyncinfer._policy._costs.CostCurve.record", lambda *_: 1 / 0)
    async with fake_graph() as (graph, _, _):
        assert [r["y"][0, 0] for r in await run_all(graph, [row(1)] * 5)] == [2] * 5


async def test_a_backend_that_raises_anything_fails_only_that_run():
    async with fake_graph() as (graph, fake, _):
        fake.fail_next(SystemExit(3))
        with pytest.raises(asyncinfer.RunError, match="SystemExit"):
            await graph.run(row(1))
        assert (await graph.run(row(1)))["y"][0, 0] == 2


def test_workers_start_only_when_there_is_work():
    before = threading.active_count()
    with asyncinfer.open_runtime(threads=64) as runtime:
        runtime.load_sync(parse(TWO_OUTPUTS)).run_sync({"x": [1]})
        assert threading.active_count() <= before + 2


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "250000 100000"}, 3),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000"}, 8),
        (
            {
                "proc/self/cgroup": "4:memory:/x\n3:cpu,cpuacct:/docker/1",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            },
            1,
        ),
        ({}, 8),
    ],
)
def test_the_budget_follows_affinity_and_quota(tmp_path, monkeypatch, files, expected):
    monkeypatch.delenv("ASYNCINFER_THREADS", raising=False)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8), raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert default_threads(tmp_path) == expected
    monkeypatch.setenv("ASYNCINFER_THREADS", "5")
    assert default_threads(tmp_path) == 5
    monkeypatch.setenv("ASYNCINFER_THREADS", "many")
    with pytest.raises(ValueError, match="ASYNCINFER_THREADS"):
        default_threads(tmp_path)


async def test_a_cheap_value_of_a_shared_input_does_not_put_a_dear_one_on_the_loop():
    model = parse(
        """m (float[n] x, int64[1] size) => (float[n] y) {
        zeros = ConstantOfShape(size) sum = ReduceSum(zeros) y = Add(x, sum) }"""
    )
    async with asyncinfer.open_runtime() as runtime:
        graph = await runtime.load(model)

        async def was_queued(size):
            before = graph.statistics().queue_seconds
            await graph.run({"x": np.ones(1, np.float32), "size": np.array([size])})
            return graph.statistics().queue_seconds > before

        assert not all([await was_queued(1) for _ in range(100)])
        assert all([await was_queued(5_000_000) for _ in range(3)])
