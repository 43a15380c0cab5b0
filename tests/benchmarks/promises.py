"""Promises besides throughput: latency, overload, memory and scale. Each in a new process."""

import contextlib
import functools
import gc
import itertools
import random
import statistics
import subprocess
import sys
import time
import tracemalloc

import anyio
import numpy as np
import psutil

import asyncinfer
from examples.real_models import minilm

PADDING = asyncinfer.Batching(pad={"sequence_length": 0})
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def report(what, measured, target=""):
    print(f"| {what} | {measured} | {target} |", flush=True)


def tokens(length, rows=1):
    # Not the tests' helper: importing that would import `onnx` before the ticker could see it.
    ids = np.random.default_rng(length).integers(1000, 20000, (rows, length))
    return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}


def sentences():
    lengths = np.random.default_rng(0).lognormal(2.6, 0.6, 256).round().astype(int)
    return itertools.cycle([tokens(length) for length in np.clip(lengths, 3, 256)])


def digits():
    from tests import models

    return models.digits_mlp(), {"X": models.digits()[0][:1]}


def megabytes():
    gc.collect()
    return psutil.Process().memory_info().rss / 2**20


@contextlib.asynccontextmanager
async def callers(count, call):
    """Keeps `count` callers busy, and gives a list that holds how many calls have returned."""
    done = [0]

    async def caller(index):
        while True:
            await call(index)
            done[0] += 1

    async with anyio.create_task_group() as tasks:
        for index in range(count):
            tasks.start_soon(caller, index)
        yield done
        tasks.cancel_scope.cancel()


async def rate(count, call, seconds=2.0):
    async with callers(count, call) as done:
        await anyio.sleep(1)
        before, began = done[0], time.perf_counter()
        await anyio.sleep(seconds)
        return (done[0] - before) / (time.perf_counter() - began)


@case
async def live_loop(runtime):
    path, requests, ticks = minilm(), sentences(), []

    async def tick(_):
        ticks.append(time.perf_counter())
        await anyio.sleep(0.001)

    async with callers(1, tick):
        await anyio.sleep(0.01)
        graph = await runtime.load(path, batching=PADDING)
        for count in (1, 64):
            await rate(count, lambda _: graph.run(next(requests)), 1)
    report(
        "Longest gap of a 1 ms ticker while MiniLM loads and serves",
        f"{max(np.diff(ticks)) * 1e3:.0f} ms",
        "under 50 ms",
    )
    await anyio.sleep(0.1)
    before = time.process_time()
    await anyio.sleep(2)
    report("CPU use when idle", f"{(time.process_time() - before) / 2:.2%}", "none")


@case
async def cancellation(runtime):
    inputs, lags = tokens(256, 32), []
    for trial in range(12):
        graph = await runtime.load(minilm())  # a first run, when nothing is known of its cost
        with anyio.move_on_after(0.2 + 0.037 * trial) as scope:
            await graph.run(inputs)
        if scope.cancelled_caught:
            lags.append((anyio.current_time() - scope.deadline) * 1e3)
        await graph.aclose()
    measured = f"median {statistics.median(lags):.0f} ms, worst {max(lags):.0f} ms of {len(lags)}"
    report("Stopping a MiniLM run of 32 x 256 tokens", measured, "under 100 ms")


@case
async def overload(runtime):
    from tests.models import bare

    graph, requests = await runtime.load(minilm(), batching=PADDING), sentences()
    capacity = await rate(64, lambda _: graph.run(next(requests)))

    async def share_in_time(call, seconds=4):
        answered, chance = [], random.Random(0)

        async def one(due):
            with anyio.CancelScope(deadline=due):
                await call(next(requests))
                if anyio.current_time() <= due:
                    answered.append(due)

        async with anyio.create_task_group() as tasks:
            arrival = began = anyio.current_time()
            while arrival < began + seconds + 1:
                arrival += chance.expovariate(2 * capacity)
                if arrival > anyio.current_time():
                    await anyio.sleep_until(arrival)
                tasks.start_soon(one, arrival + 0.15)
        return sum(due > began + 1.15 for due in answered) / seconds / capacity

    ours = await share_in_time(graph.run)
    plain = await share_in_time(
        functools.partial(anyio.to_thread.run_sync, bare(str(minilm()), 0).run, None)
    )
    what = "MiniLM at twice capacity with 150 ms deadlines: share of capacity answered in time"
    report(what, f"{ours:.0%} (`to_thread`: {plain:.0%})", "85%")


@case
async def mixed_work(runtime):
    model, row = digits()
    flood, small, requests = (
        await runtime.load(minilm(), batching=PADDING),
        await runtime.load(model),
        sentences(),
    )
    floods = {
        "64 callers": (64, lambda: next(requests)),
        "requests of 64 x 32 tokens": (4, lambda: tokens(32, 64)),
    }
    for title, (count, make) in floods.items():
        waits = []
        async with callers(count, lambda _, make=make: flood.run(make())):
            await anyio.sleep(1.5)
            for _ in range(100):
                began = time.perf_counter()
                await small.run(row, priority=1)
                waits.append((time.perf_counter() - began) * 1e3)
                await anyio.sleep(0.017)
        measured = f"median {statistics.median(waits):.1f} ms, worst {max(waits):.0f} ms"
        report(f"An urgent MLP call while MiniLM is flooded by {title}", measured, "one short call")


def bare_megabytes():
    import onnxruntime

    before, session = megabytes(), onnxruntime.InferenceSession(minilm())
    for inputs in itertools.islice(sentences(), 256):
        session.run(None, inputs)
    print(megabytes() - before)


@case
async def memory(runtime):
    import onnxruntime  # noqa: F401

    script = "from tests.benchmarks.promises import bare_megabytes; bare_megabytes()"
    bare = float(subprocess.check_output([sys.executable, "-c", script]))
    path, requests = minilm(), sentences()
    before, graph = megabytes(), await runtime.load(path, batching=PADDING)
    for count in (1, 64, 1):
        await rate(count, lambda _: graph.run(next(requests)), 1)
    settled = megabytes()
    measured = f"{(settled - before) / bare:.2f}x ({settled - before:.0f} MiB against {bare:.0f})"
    report("MiniLM's memory, alone and under load, over one bare session's", measured, "1.25x")

    graph = await runtime.load(path, batching=False)
    await graph.run(tokens(8))
    settled, peaks = megabytes(), []

    async def watch(_):
        peaks.append(psutil.Process().memory_info().rss / 2**20)
        await anyio.sleep(0.02)

    async with callers(1, watch):
        await graph.run(tokens(512, 32))
    await anyio.sleep(2)
    measured = f"{max(peaks) - settled:.0f} MiB at the peak, {megabytes() - settled:.0f} MiB after"
    report("Extra memory for a request of 32 x 512 tokens", measured, "given back")


@case
async def waiting(runtime):
    from asyncinfer.testing import FakeBackend

    fake = FakeBackend(lambda inputs: {"y": inputs["x"]})
    graph, inputs = await runtime.load(fake.model, backends=[fake]), {"x": np.ones(1)}
    go = anyio.Event()

    async def call(_):
        await go.wait()
        await graph.run(inputs)

    with fake.hold():
        async with callers(10_000, call):
            await anyio.wait_all_tasks_blocked()
            tracemalloc.start()
            go.set()
            await anyio.wait_all_tasks_blocked()
            size = tracemalloc.get_traced_memory()[0] / 10_000
    report("A waiting request, beyond its task and its arrays", f"{size:.0f} bytes", "2 KiB")


@case
async def scale(runtime):
    model, row = digits()
    graphs = [await runtime.load(model) for _ in range(200)]
    costs = [1e6 / await rate(n, lambda _: graphs[0].run(row)) for n in (100, 1000, 10_000, 50_000)]
    idle = [
        1e6 / await rate(n, lambda _: anyio.lowlevel.checkpoint())
        for n in (100, 1000, 10_000, 50_000)
    ]
    measured = f"{listed(costs)} µs (a bare task switch: {listed(idle)})"
    report("A request with 100, 1,000, 10,000 and 50,000 callers", measured, "flat")
    costs = [1e6 / await rate(256, lambda _: graphs[0].run(row))]
    report(
        "A request to one graph of 200 that are loaded, 256 callers", f"{listed(costs)} µs", "flat"
    )
    costs = [1e6 / await rate(10_000, lambda i, n=n: graphs[i % n].run(row)) for n in (1, 20, 200)]
    report("A request with 10,000 callers over 1, 20 and 200 graphs", f"{listed(costs)} µs", "flat")
    costs = [1e6 / await rate(n, lambda i: graphs[i].run(row)) for n in (1, 20, 200)]
    report("A request with one caller each for 1, 20 and 200 graphs", f"{listed(costs)} µs", "flat")


def listed(numbers):
    return ", ".join(f"{number:.1f}" for number in numbers)


@case
async def bulk(runtime):
    model, row = digits()
    graph, count, sizes = await runtime.load(model), 0, []
    began = time.perf_counter()
    async with graph.map(itertools.repeat(row, 5_000_000)) as results:
        async for _ in results:
            count += 1
            if count in (100_000, 5_000_000):
                sizes.append(megabytes())
    measured = (
        f"{count / (time.perf_counter() - began):,.0f}/s; memory grew {sizes[1] - sizes[0]:.1f} MiB"
    )
    report("`map` over five million items", measured, "flat memory")


async def run_case(name):
    async with asyncinfer.open_runtime() as runtime:
        await CASES[name](runtime)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        # Scale is about the loop's limit, so it uses the quicker loop.
        loop = (
            {"backend_options": {"use_uvloop": True}}
            if sys.argv[1] == "scale"
            else {"backend": "trio"}
        )
        anyio.run(run_case, sys.argv[1], **loop)
    else:
        print("| What | Measured | Target |\n|---|---|---|")
        for name in CASES:
            subprocess.run([sys.executable, "-m", __spec__.name, name], check=True)
