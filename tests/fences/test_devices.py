"""Device memory, through the runtime, on the WebGPU provider."""

import anyio
import numpy as np
import pytest

import asyncinfer
from asyncinfer.backends import DeviceTensor
from tests.backends import conftest
from tests.loops import AT_ONCE, doubler, fake_graph, on_each_loop, row, teach
from tests.models import parse

webgpu = conftest.webgpu

NEGATE = parse("m (float[n, 2] x) => (float[n, 2] y) { y = Neg(x) }")
GPU, CPU = "onnxruntime:webgpu", "onnxruntime"


@pytest.fixture
def downloads(webgpu, monkeypatch):
    """The tensors that have been copied to the host."""
    from asyncinfer.backends._onnxruntime._memory import EngineTensor

    copied, numpy = [], EngineTensor.numpy
    monkeypatch.setattr(EngineTensor, "numpy", lambda self: copied.append(self) or numpy(self))
    return copied


@pytest.mark.parametrize("backend", [GPU, CPU])
async def test_device_buffers_are_inputs_and_out_on_any_backend(downloads, backend):
    async with asyncinfer.open_runtime(backends=[backend]) as runtime:
        graph = await runtime.load(NEGATE)
        with (
            runtime.allocate((1, 2), np.float32, device="webgpu") as x,
            runtime.allocate((1, 2), np.float32, device=GPU) as y,
        ):
            assert isinstance(x, DeviceTensor)
            binding = graph.bind({"x": x}, {"y": y})
            for value in range(20):
                x.write(row(value)["x"])
                downloads.clear()
                assert (await binding.run())["y"] is y
                assert downloads == ([] if backend == GPU else [x])
                assert y.numpy().tolist() == [[-value] * 2]
            assert (await graph.run({"x": y}))["y"].tolist() == [[19, 19]]
            assert graph.statistics().engine_calls == 21
            with pytest.raises(asyncinfer.InvalidInputError):
                await graph.run({"x": np.zeros((3, 2), np.float32)}, out={"y": y})


async def test_a_device_buffer_is_reused_but_not_while_a_run_holds_it(webgpu):
    async with asyncinfer.open_runtime(backends=[GPU]) as runtime:
        graph, ready = await runtime.load(NEGATE), asyncinfer.Event()
        async with anyio.create_task_group() as tasks:
            with runtime.allocate((1, 2), np.float32, device="webgpu") as held:
                held.write(row(3)["x"])
                run = graph.submit(tasks, {"x": held}, after=[ready])
            with runtime.allocate((1, 2), np.float32, device="webgpu") as other:
                other.write(row(9)["x"])
            ready.signal()
        assert (await run.result())["y"].tolist() == [[-3, -3]]
        with runtime.allocate((1, 2), np.float32, device="webgpu") as again:
            assert again in (held, other)


@on_each_loop
async def test_a_pending_output_stays_on_its_device(downloads):
    async with asyncinfer.open_runtime(backends=[GPU]) as runtime:
        first, second = await runtime.load(NEGATE), await runtime.load(NEGATE)
        async with anyio.create_task_group() as tasks:
            a = first.submit(tasks, row(1))
            b = second.submit(tasks, {"x": a["y"]})
        assert isinstance(a._answer["y"], DeviceTensor)
        assert (await b.result())["y"].tolist() == [[1, 1]]
        assert not downloads
        assert (await a.result())["y"].tolist() == [[-1, -1]]


async def test_functions_and_other_backends_get_a_pending_output_on_the_host(webgpu):
    async with asyncinfer.open_runtime() as runtime, anyio.create_task_group() as tasks:
        on_gpu, on_cpu = await runtime.load(NEGATE, backends=[GPU]), await runtime.load(NEGATE)
        a = on_gpu.submit(tasks, row(1))
        runs = [
            on_cpu.submit(tasks, {"x": a["y"]}),
            runtime.function(lambda y: {"y": -y}).submit(tasks, a["y"]),
            runtime.function(lambda outputs: {"y": -outputs["y"]}).submit(tasks, a),
        ]
        assert [(await run.result())["y"].tolist() for run in runs] == [[[1, 1]]] * 3


async def test_a_result_holds_the_device_buffer_that_was_given(webgpu):
    async with asyncinfer.open_runtime(backends=[GPU]) as runtime:
        graph = await runtime.load(NEGATE)
        with runtime.allocate((1, 2), np.float32, device="webgpu") as y:
            async with anyio.create_task_group() as tasks:
                run = graph.submit(tasks, row(1), out={"y": y})
            assert (await graph.run({"x": run["y"]}))["y"].tolist() == [[1, 1]]
            assert (await run.result())["y"] is y


async def test_linked_runs_are_batched_on_a_remote_backend(monkeypatch):
    monkeypatch.setattr("asyncinfer.testing._fake._FakeSession.slots", 1)
    async with fake_graph(doubler(), batching=AT_ONCE) as (graph, fake, _):
        await teach(graph)
        fake.calls.clear()
        async with anyio.create_task_group() as tasks:
            for value in range(16):
                graph.submit(tasks, {"x": graph.submit(tasks, row(value))["y"]})
        assert len(fake.calls) < 16
