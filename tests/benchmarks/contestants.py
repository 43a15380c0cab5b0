"""asyncinfer and its peers, each as a context manager that gives a way to open a caller.

A caller is an async function from one request to its outputs.
"""

import asyncio
import contextlib
import functools
import itertools
from concurrent.futures import ThreadPoolExecutor

import attrs
import numpy as np
import trio
from async_batcher.batcher import AsyncBatcher
from batched.aio import AsyncBatchProcessor

import asyncinfer
from asyncinfer._api._budget import default_threads
from tests.models import bare

THREADS = default_threads()


@attrs.frozen
class Contestant:
    name: str
    open: object  # workload -> async context manager of () -> async context manager of a caller
    loop: str = "uvloop"


def ours(loop, backends=None):
    @contextlib.asynccontextmanager
    async def open_(workload):
        async with asyncinfer.open_runtime(backends=backends) as runtime:
            graph = await runtime.load(workload.model, batching=workload.batching)

            @contextlib.asynccontextmanager
            async def stream():
                declared = {"constants": {"sr": 16000}, "overlap": {"input": 64}}
                async with graph.open_stream(state={"state": "stateN"}, **declared) as opened:
                    yield opened.step

            yield stream if workload.is_stream else lambda: contextlib.nullcontext(graph.run)

    return Contestant(f"asyncinfer on {loop}", open_, loop)


def with_state(call):
    """Silero's state and overlap, kept by hand."""
    state, rate = np.zeros((2, 1, 128), np.float32), np.array(16000)
    tail = np.zeros((1, 64), np.float32)

    async def step(request):
        nonlocal state, tail
        audio = np.concatenate((tail, request["input"]), 1)
        speech, state = await call({"input": audio, "state": state, "sr": rate})
        tail = audio[:, -64:]
        return (speech,)

    return step


def peer(name, make, *settings, loop="uvloop"):
    @contextlib.asynccontextmanager
    async def open_(workload):
        async with contextlib.asynccontextmanager(make)(workload, *settings) as call:
            yield lambda: contextlib.nullcontext(with_state(call) if workload.is_stream else call)

    return Contestant(name, open_, loop)


@functools.lru_cache(2)
def onnxruntime(workload, threads):
    return functools.partial(bare(workload.model, threads).run, None)


@functools.lru_cache(1)
def compiled(workload, streams):
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "f32", "NUM_STREAMS": streams}
    core = openvino.Core()
    return core.compile_model(core.read_model(workload.model), "CPU", settings)


def openvino(workload, threads):
    model = compiled(workload, THREADS // threads)
    idle = [model.create_infer_request() for _ in range(THREADS)]

    def run(inputs):
        request = idle.pop()
        request.start_async(inputs, share_inputs=True)
        request.wait()
        outputs = [tensor.data.copy() for tensor in request.output_tensors]
        idle.append(request)
        return outputs

    return run


async def trio_to_thread(workload, threads):
    yield functools.partial(trio.to_thread.run_sync, onnxruntime(workload, threads))


async def asyncio_to_thread(workload, threads):
    yield functools.partial(asyncio.to_thread, onnxruntime(workload, threads))


async def executor(workload):
    with ThreadPoolExecutor(THREADS) as pool:
        yield functools.partial(
            asyncio.get_running_loop().run_in_executor, pool, onnxruntime(workload, 1)
        )


async def run_async(workload):
    # Its calls run on the pool's threads alone, of which there is one fewer than is asked for.
    session, loop = bare(workload.model, THREADS + 1), asyncio.get_running_loop()

    def done(outputs, future, error):
        loop.call_soon_threadsafe(future.set_result, outputs)

    async def call(inputs):
        session.run_async(workload.outputs, inputs, done, future := loop.create_future())
        return await future

    yield call


async def batched(workload, engine, size):
    function = functools.partial(workload.batch, engine(workload, THREADS))
    processor = AsyncBatchProcessor(
        function, batch_size=size, timeout_ms=0.1, small_batch_threshold=1
    )
    yield processor
    processor._task.cancel()


async def async_batcher(workload, engine, size, queue_time):
    run = engine(workload, 1)

    class Batcher(AsyncBatcher):
        def process_batch(self, batch):
            return workload.batch(run, batch)

    with ThreadPoolExecutor(THREADS) as pool:
        batcher = Batcher(
            max_batch_size=size, max_queue_time=queue_time, concurrency=THREADS, executor=pool
        )
        yield batcher.process
        batcher._current_task.cancel()


async def infer_queue(workload):
    import openvino

    queue = openvino.AsyncInferQueue(compiled(workload, THREADS), 2 * THREADS)
    loop, room = asyncio.get_running_loop(), asyncio.Semaphore(2 * THREADS)

    def done(request, future):
        outputs = [tensor.data.copy() for tensor in request.output_tensors]
        loop.call_soon_threadsafe(future.set_result, outputs)

    async def call(inputs):
        async with room:
            queue.start_async(inputs, future := loop.create_future(), share_inputs=True)
            return await future

    queue.set_callback(done)
    yield call
    queue.wait_all()


def peers(workload, callers, two_engines):
    """Every peer, at every setting that the sweep tries."""
    for threads in sorted({1, THREADS}):
        session = f"{threads}-thread session"
        yield peer(f"trio.to_thread, {session}", trio_to_thread, threads, loop="trio")
        yield peer(f"asyncio.to_thread, {session}", asyncio_to_thread, threads)
    yield peer("executor, 1-thread session", executor)
    yield peer("run_async", run_async)
    engines = {"": onnxruntime} | ({" on OpenVINO": openvino} if two_engines else {})
    sizes = [size for size in workload.batch_sizes if size <= callers]
    for (label, engine), size in itertools.product(engines.items(), sizes):
        yield peer(f"batched{label}, size {size}", batched, engine, size)
        for wait in (1, 0.1):
            name = f"async-batcher{label}, size {size}, {wait} ms"
            yield peer(name, async_batcher, engine, size, wait / 1000)
    if two_engines:
        yield peer("AsyncInferQueue", infer_queue)
