import anyio
import numpy as np
import pytest

import asyncinfer
from asyncinfer._scheduler import _buffers
from tests.loops import AT_ONCE, fake_graph, gather, on_each_loop, row, teach
from tests.models import parse


def address(array):
    return array.ctypes.data


@on_each_loop
async def test_out_is_filled_alone_and_in_batches():
    async with fake_graph(batching=AT_ONCE) as (graph, _, _):
        await teach(graph)
        table = np.zeros((30, 4), np.float32)
        outs = [table[n : n + 1, ::2] for n in range(30)]
        results = await gather(
            *[lambda n=n: graph.run(row(n), out={"y": outs[n]}) for n in range(30)]
        )
        assert all(result["y"] is out for result, out in zip(results, outs, strict=True))
        assert table.tolist() == [[2 * n, 0, 2 * n, 0] for n in range(30)]


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (np.zeros((2, 2), np.float32), r"float32\[1, 2\], got shape \[2, 2\]"),
        (np.zeros((1, 2)), "float64"),
        (np.broadcast_to(np.float32(0), (1, 2)), "read-only"),
        ([[0.0, 0.0]], "not an array"),
    ],
)
async def test_a_wrong_out_is_refused_before_the_run(out, message):
    async with fake_graph() as (graph, fake, _):
        with pytest.raises(asyncinfer.InvalidInputError, match=message):
            await graph.run(row(1), out={"y": out})
        with pytest.raises(asyncinfer.InvalidInputError, match=message):
            graph.bind(row(1), {"y": out})
        assert not fake.calls


async def test_an_out_whose_size_only_the_run_can_tell_is_left_alone_if_it_is_wrong():
    async with asyncinfer.open_runtime() as runtime:
        graph = await runtime.load(parse("m (float[n] x) => (int64[1, k] y) { y = NonZero(x) }"))
        out = np.full((1, 3), 7)
        with pytest.raises(asyncinfer.InvalidInputError, match=r"came out as int64\[1, 1\]"):
            await graph.run({"x": [0, 1, 0]}, out={"y": out})
        assert out.tolist() == [[7, 7, 7]]


@on_each_loop
async def test_a_binding_reads_and_fills_pooled_buffers_afresh():
    async with fake_graph() as (graph, _, runtime):
        with runtime.allocate((1, 2), np.float32) as x, runtime.allocate((1, 2), "float32") as y:
            binding = graph.bind({"x": x}, {"y": y})
            x[:] = 1
            await binding.run()
            assert y.tolist() == [[2, 2]]
            ready = asyncinfer.Event()
            async with anyio.create_task_group() as tasks:
                binding.submit(tasks, after=[ready])
                x[:] = 5
                ready.signal()
            assert y.tolist() == [[10, 10]]


@on_each_loop
async def test_a_buffer_is_reused_but_not_while_a_run_holds_it():
    async with fake_graph() as (graph, _, runtime):
        ready = asyncinfer.Event()
        async with anyio.create_task_group() as tasks:
            with runtime.allocate((2, 2), np.float32) as held:
                held[:] = 3
                run = graph.submit(tasks, {"x": held[1:]}, after=[ready])
            with runtime.allocate((2, 2), np.float32) as other:
                other[:] = 9
            ready.signal()
        assert (await run.result())["y"].tolist() == [[6, 6]]
        with runtime.allocate(4, np.float32) as a, runtime.allocate(4, np.float32) as b:
            assert {address(a), address(b)} == {address(held), address(other)}


def test_buffers_are_aligned_and_the_pool_is_bounded(monkeypatch):
    monkeypatch.setattr(_buffers, "MAX_IDLE_BYTES", 10_000)
    with asyncinfer.open_runtime() as runtime:
        kept = []
        for size in (1, 3000, 4000, 5000, 6000, 1, 6000):
            with runtime.allocate(size, np.uint8) as buffer:
                kept.append(buffer)
        assert all(address(buffer) % 64 == 0 for buffer in kept)
        assert address(kept[6]) == address(kept[4])
        with runtime.allocate(3000, np.uint8) as again:
            assert address(again) != address(kept[1])


def test_memory_that_a_backend_lacks_is_unsupported():
    with asyncinfer.open_runtime() as runtime:
        with pytest.raises(asyncinfer.UnsupportedError), runtime.allocate(1, "f4", pinned=True):
            pass
        with pytest.raises(asyncinfer.InvalidInputError):
            runtime.allocate(-1, "f4")


def reused(runtime, buffer):
    with runtime.allocate(buffer.shape, buffer.dtype) as other:
        return address(other) == address(buffer)


async def test_a_filled_buffer_is_held_by_the_run_that_reads_it_as_a_pending_output():
    async with fake_graph() as (graph, _, runtime), anyio.create_task_group() as tasks:
        ready = asyncinfer.Event()
        with runtime.allocate((1, 2), np.float32) as middle:
            first = graph.submit(tasks, row(1), out={"y": middle})
            graph.submit(tasks, {"x": first["y"]}, after=[ready])
        await first.wait()
        assert not reused(runtime, middle)
        ready.signal()


@pytest.mark.parametrize(
    "disguise",
    [
        lambda buffer: np.lib.stride_tricks.sliding_window_view(buffer, 2),
        lambda buffer: np.asarray(memoryview(buffer)),
        lambda buffer: {"sequence": [buffer]},
    ],
)
async def test_a_run_holds_a_buffer_however_it_was_given(disguise):
    async with asyncinfer.open_runtime() as runtime, anyio.create_task_group() as tasks:
        ready = asyncinfer.Event()
        with runtime.allocate(8, np.float32) as buffer:
            runtime.function(len).submit(tasks, disguise(buffer), after=[ready])
        assert not reused(runtime, buffer)
        ready.signal()
