"""Closed-loop throughput with checked answers, and the bare engine's limit."""

import contextlib
import gc
import itertools
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np

from asyncinfer._values import close_enough
from tests.benchmarks import contestants
from tests.loops import RUNNERS

CALLERS_CHECKED = 4
ANSWERS_CHECKED = 12


def throughput(contestant, workload, callers, warm_up, seconds):
    """Requests a second, from `warm_up` seconds after the first use of a fresh contestant."""
    # A stream's answers depend on all before them, so those are all kept.
    kept = None if workload.is_stream else ANSWERS_CHECKED
    histories = [deque(maxlen=kept) for _ in range(min(callers, CALLERS_CHECKED))]
    counts = [0] * callers
    running = True

    async def caller(index, open_caller):
        first = index * 7 % len(workload.requests)
        requests = itertools.cycle(workload.requests[first:] + workload.requests[:first])
        history = histories[index] if index < len(histories) else None
        async with open_caller() as call:
            while running:
                answer = await call(request := next(requests))
                counts[index] += 1
                if history is not None:
                    history.append((request, answer))

    async def main():
        nonlocal running
        async with contestant.open(workload) as open_caller, anyio.create_task_group() as tasks:
            for index in range(callers):
                tasks.start_soon(caller, index, open_caller)
            await anyio.sleep(warm_up)
            before, began = sum(counts), time.perf_counter()
            await anyio.sleep(seconds)
            running = False
            return (sum(counts) - before) / (time.perf_counter() - began)

    gc.collect()
    rate = RUNNERS[contestant.loop](main)
    for history in histories:
        check(contestant, workload, history)
    return rate


def check(contestant, workload, history):
    async def alone(inputs):
        return workload.session.run(None, inputs)

    async def main():
        call = contestants.with_state(alone) if workload.is_stream else alone
        for request, answer in history:
            values = list(answer.values() if isinstance(answer, dict) else answer)
            expected = list(await call(request))
            if workload.is_stream:
                assert np.allclose(expected, values, atol=1e-4), f"{contestant.name} is wrong"
            else:
                assert close_enough(expected, values), f"{contestant.name} is wrong"

    RUNNERS["asyncio"](main)


def engine_limit(workload, engines, seconds, lone):
    """Rows a second of the bare engine at its best batch size on all cores, with no padding."""
    requests = workload.requests
    if workload.is_stream:
        state = {"state": np.zeros((2, 1, 128), np.float32), "sr": np.array(16000)}
        requests = [{"input": np.resize(r["input"], (1, 576)), **state} for r in requests]
    # Each request is batched with copies of itself, so the mix of lengths stays the same.
    rates = []
    for engine, size in itertools.product(engines, [1] if lone else (1, *workload.batch_sizes)):
        batches = []

        def record(feeds, batches=batches):
            batches.append(feeds)
            raise LookupError

        for request in requests:
            with contextlib.suppress(LookupError):
                workload.batch(record, [request] * size)
        total = sum(feeds_size(feeds) for feeds in batches)
        layouts = [(1, 1), (1, contestants.THREADS)] if lone else [(contestants.THREADS, 1)]
        for workers, threads in layouts:
            run = engine(workload, threads)
            run(batches[0])
            with ThreadPoolExecutor(workers) as pool:
                speeds = [
                    pool.submit(_elements_a_second, run, batches, seconds) for _ in range(workers)
                ]
            rates.append(sum(speed.result() for speed in speeds) / total * len(batches) * size)
    return max(rates)


def feeds_size(feeds):
    return sum(value.size for value in feeds.values())


def _elements_a_second(run, batches, seconds):
    sized = [(feeds, feeds_size(feeds)) for feeds in batches]
    done, began = 0, time.perf_counter()
    for feeds, size in itertools.cycle(sized):
        run(feeds)
        done += size
        if (elapsed := time.perf_counter() - began) > seconds:
            return done / elapsed
