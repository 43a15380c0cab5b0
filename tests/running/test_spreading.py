"""A lone request of many rows, spread over the idle workers."""

import threading
from math import inf

import numpy as np
import pytest

import asyncinfer
from asyncinfer._policy import _dividing, _placement, _policy
from tests.loops import PATIENCE, until
from tests.models import parse

NEGATE = parse("m (float[n, 2] x) => (float[n, 2] y) { y = Neg(x) }")
ROWS = np.arange(14, dtype=np.float32).reshape(7, 2)


@pytest.fixture
async def graph(monkeypatch):
    monkeypatch.setattr(_dividing, "SPREAD_OVERHEAD", -inf)
    monkeypatch.setattr(_policy, "WORTH_SHARING", -inf)
    monkeypatch.setattr(_policy, "CALL_OVERHEAD", -inf)
    monkeypatch.setattr(_placement, "WORTH_WIDENING", inf)
    async with asyncinfer.open_runtime(threads=2) as runtime:
        graph = await runtime.load(NEGATE)
        graph._endpoint.program.forms_run_inline = False
        yield graph


def watch(graph, change=lambda y: y):
    """The rows of each engine call, whose answer is `change`d."""
    session, calls = graph._endpoint.program.engines.first, []
    run = session.run

    def watched(inputs, *rest):
        calls.append(len(inputs["x"]))
        return [change(y) for y in run(inputs, *rest)]

    session.run = watched
    return calls


async def answer(graph, **arguments):
    """It also waits for any probe."""
    outputs = await graph.run({"x": ROWS}, **arguments)
    await until(lambda: not graph._endpoint.program.busy)
    return outputs["y"]


async def test_it_runs_whole_until_a_probe_has_compared_its_parts(graph):
    calls = watch(graph)
    for _ in range(2):
        assert np.array_equal(await answer(graph), -ROWS)
    assert calls == [7, 4, 3, 7]
    calls.clear()
    out = {"y": np.empty_like(ROWS)}
    for arguments in ({}, {}, {"out": out}):
        assert np.array_equal(await answer(graph, **arguments), -ROWS)
    assert sorted(calls) == [3, 3, 3, 4, 4, 4]
    assert np.array_equal(out["y"], -ROWS)
    assert graph.statistics().completed == 5


async def test_the_caller_neither_waits_for_the_probe_nor_can_spoil_it(graph):
    answered = threading.Event()
    watch(graph, lambda y: y if len(y) == len(ROWS) or answered.wait(PATIENCE) else None)
    x = ROWS.copy()
    y = (await graph.run({"x": x}))["y"]
    assert graph._endpoint.program.busy
    x[:], y[:] = 1, 2
    answered.set()
    await until(lambda: not graph._endpoint.program.busy)
    assert graph.batching.enabled


async def test_parts_that_differ_from_the_whole_are_never_given_out(graph):
    calls = watch(graph, lambda y: y - y.mean())
    for _ in range(3):
        assert np.allclose(await answer(graph), ROWS.mean() - ROWS)
    assert calls == [7, 4, 3, 7, 7]
    assert "'y' changes with the rest of its batch" in graph.batching.reason


@pytest.mark.parametrize("error", [asyncinfer.RunError, asyncinfer.InvalidInputError])
async def test_parts_that_fail_are_tried_once(graph, error):
    def only_whole(y):
        if len(y) < len(ROWS):
            raise error("too few rows")
        return y

    calls = watch(graph, only_whole)
    for _ in range(3):
        assert np.array_equal(await answer(graph), -ROWS)
    assert calls == [7, 4, 7, 7]
