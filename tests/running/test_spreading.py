"""A lone request of many rows, spread over the idle workers."""

from math import inf

import numpy as np
import pytest

import asyncinfer
from asyncinfer._policy import _dividing, _placement, _policy
from tests.models import parse

NEGATE = parse("m (float[n, 2] x) => (float[n, 2] y) { y = Neg(x) }")
ROWS = np.arange(14, dtype=np.float32).reshape(7, 2)


@pytest.fixture
async def graph(monkeypatch):
    monkeypatch.setattr(_dividing, "SPREAD_OVERHEAD", -inf)
    monkeypatch.setattr(_policy, "WORTH_SHARING", -inf)
    monkeypatch.setattr(_placement, "WORTH_WIDENING", inf)
    async with asyncinfer.open_runtime(threads=2) as runtime:
        graph = await runtime.load(NEGATE)
        graph._endpoint.program.forms_run_inline = False
        yield graph


def watch(graph, change=lambda y: y):
    """The rows of each engine call, whose answer is `change`d."""
    engines, calls = graph._endpoint.program.engines, []
    run = engines.run

    def watched(inputs, *rest):
        calls.append(len(inputs["x"]))
        return [change(y) for y in run(inputs, *rest)]

    engines.run = watched
    return calls


async def test_it_runs_whole_until_a_probe_has_compared_its_parts(graph):
    calls = watch(graph)
    assert np.array_equal((await graph.run({"x": ROWS}))["y"], -ROWS)
    assert calls == [7, 4, 3]
    calls.clear()
    out = {"y": np.empty_like(ROWS)}
    for arguments in ({}, {}, {"out": out}):
        assert np.array_equal((await graph.run({"x": ROWS}, **arguments))["y"], -ROWS)
    assert sorted(calls) == [3, 3, 3, 4, 4, 4]
    assert np.array_equal(out["y"], -ROWS)
    assert graph.statistics().completed == 4


async def test_parts_that_differ_from_the_whole_are_never_given_out(graph):
    calls = watch(graph, lambda y: y - y.mean())
    for _ in range(3):
        assert np.allclose((await graph.run({"x": ROWS}))["y"], ROWS.mean() - ROWS)
    assert calls == [7, 4, 3, 7, 7]
    assert "'y' changes with the rest of its batch" in graph.batching.reason


async def test_parts_that_fail_are_tried_once(graph):
    def only_whole(y):
        if len(y) < len(ROWS):
            raise asyncinfer.RunError("too few rows")
        return y

    calls = watch(graph, only_whole)
    for _ in range(3):
        assert np.array_equal((await graph.run({"x": ROWS}))["y"], -ROWS)
    assert calls == [7, 4, 7, 7]
