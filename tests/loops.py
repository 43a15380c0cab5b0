"""Runs one test on every loop, and other helpers for tests of behaviour."""

import asyncio
import contextlib
import functools
import inspect
import sys

import anyio
import numpy as np
import pytest
import trio

import asyncinfer
from asyncinfer.testing import FakeBackend

PATIENCE = 30
RUNNERS = {"trio": trio.run, "asyncio": lambda main: asyncio.run(main())}
if sys.platform != "win32":
    import uvloop

    RUNNERS["uvloop"] = lambda main: uvloop.run(main())


def on_loops(*names):
    def decorate(test):
        def run(loop, **arguments):
            RUNNERS[loop](functools.partial(test, **arguments))

        own = inspect.signature(test).parameters.values()
        loop = inspect.Parameter("loop", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        run.__signature__ = inspect.Signature([loop, *own])
        run.__dict__.update(test.__dict__)
        return pytest.mark.parametrize("loop", [name for name in names if name in RUNNERS])(run)

    return decorate


on_each_loop = on_loops("trio", "asyncio", "uvloop")
on_asyncio = on_loops("asyncio", "uvloop")


async def until(condition):
    """Wait for something that a worker thread brings about."""
    with anyio.fail_after(PATIENCE):
        while not condition():
            await anyio.sleep(0.001)


async def gather(*calls):
    """Each call's result or exception, with all running at once."""
    results = [None] * len(calls)

    async def one(index):
        try:
            results[index] = await calls[index]()
        except Exception as error:
            results[index] = error

    async with anyio.create_task_group() as tasks:
        for index in range(len(calls)):
            tasks.start_soon(one, index)
    return results


async def run_all(graph, requests, **options):
    return await gather(*(functools.partial(graph.run, inputs, **options) for inputs in requests))


def row(value):
    return {"x": np.full((1, 2), value, np.float32)}


def doubler(fn=lambda inputs: {"y": inputs["x"] * 2}, name="fake"):
    rows = (np.float32, ["rows", 2])
    return FakeBackend(fn, name=name, inputs={"x": rows}, outputs={"y": rows})


def seen(fake):
    """The first value of each row of each call."""
    return [call["x"][:, 0].tolist() for call in fake.calls]


@contextlib.asynccontextmanager
async def fake_graph(fake=None, *, threads=1, **load):
    """A graph that doubles its rows, on one worker, with its fake backend and its runtime."""
    fake = fake or doubler()
    async with asyncinfer.open_runtime(backends=[fake], threads=threads) as runtime:
        yield await runtime.load(fake.model, **load), fake, runtime


# Batched at once, with no probe.
AT_ONCE = asyncinfer.Batching(axes={"x": 0}, exact=False)


async def teach(graph, rounds=6, callers=32):
    """Let the policy learn that large batches pay."""
    for _ in range(rounds):
        await run_all(graph, [row(0)] * callers)
