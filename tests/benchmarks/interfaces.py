"""Each interface that users call, beside the same job done by hand. On trio, the slower loop."""

import functools
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import trio
from trio.to_thread import run_sync as to_thread

import asyncinfer
from examples import ocr_stages as stages
from examples.ocr import load_ocr
from tests import models
from tests.benchmarks import workloads
from tests.benchmarks.contestants import THREADS, with_state
from tests.examples.pages import LINES, draw_page

ROUNDS = 5
# An engine's threads go on spinning after a call, and would take a core from the next in turn.
SETTLE_SECONDS = 0.2
CASES = []


def case(function):
    CASES.append(function)
    return function


async def compare(title, ours, by_hand, count=1):
    """Print the median seconds for each of `count` things. `by_hand` maps a name to a way."""
    times = {name: [] for name in ("ours", *by_hand)}
    for _ in range(ROUNDS + 1):
        for name, job in {"ours": ours, **by_hand}.items():
            await trio.sleep(SETTLE_SECONDS)
            began = time.perf_counter()
            await job()
            times[name].append((time.perf_counter() - began) / count)
    medians = {name: statistics.median(samples[1:]) for name, samples in times.items()}
    own, best = medians["ours"], min(by_hand, key=medians.get)
    cells = (
        title,
        duration(own),
        f"{best}: {duration(medians[best])}",
        f"{medians[best] / own:.2f}x",
    )
    print("|", " | ".join(cells), "|", flush=True)


def duration(seconds):
    return f"{seconds * 1e6:.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:,.1f} ms"


def repeated(count, call, *args):
    async def job():
        for _ in range(count):
            await call(*args)

    return job


def plainly(function):
    async def job():
        function()

    return job


def sized():
    """A title, a model, inputs and a number of repeats, for small and large requests."""
    pixels, rng = models.digits()[0], np.random.default_rng(0)
    yield "MLP, 1 row", models.digits_mlp(), {"X": pixels[:1]}, 2000
    yield "MLP, 100,000 rows", models.digits_mlp(), {"X": np.resize(pixels, (100_000, 64))}, 3
    yield "MiniLM, 8 x 16 tokens", str(models.minilm()), models.tokens(rng, 16, 8), 20
    yield "MiniLM, 8 x 128 tokens", str(models.minilm()), models.tokens(rng, 128, 8), 3
    image = rng.uniform(-1, 1, (1, 3, 640, 640)).astype(np.float32)
    yield "PP-OCR detector, 640 x 640", str(models.ppocr("detect")), {"x": image}, 4


@case
async def lone_runs(runtime):
    for title, model, inputs, count in sized():
        graph, session = await runtime.load(model), models.bare(model, THREADS)
        out = await graph.run(inputs)
        await repeated(3, graph.run, inputs)()
        await trio.sleep(1.5)  # the all-threads session is made in the background
        hop = {"to_thread": repeated(count, to_thread, session.run, None, inputs)}
        await compare(f"`run`: {title}", repeated(count, graph.run, inputs), hop, count)
        await compare(f"`bind`: {title}", repeated(count, graph.bind(inputs, out).run), hop, count)
        ours, direct = (
            repeated(count, plainly(functools.partial(call, inputs)))
            for call in (graph.run_sync, functools.partial(session.run, None))
        )
        await compare(f"`run_sync`: {title}", ours, {"`session.run`": direct}, count)
        await graph.aclose()


@case
async def threads(runtime):
    workload = workloads.minilm()
    graph = await runtime.load(workload.model, batching=workload.batching)
    with ThreadPoolExecutor(32) as pool:

        def from_threads(call):
            return plainly(lambda: list(pool.map(call, workload.requests)))

        direct = from_threads(functools.partial(workload.session.run, None))
        title = "`run_sync`: MiniLM from 32 threads"
        await compare(title, from_threads(graph.run_sync), {"`session.run`": direct}, 256)


@case
async def chain(runtime):
    model = models.parse("m (float[n, 8] x) => (float[n, 8] y) <float a = {1}> { y = Add(x, a) }")
    graph, session, first = await runtime.load(model), models.bare(model), np.zeros((1, 8), "f4")

    async def ours():
        async with trio.open_nursery() as nursery:
            run = graph.submit(nursery, {"x": first})
            for _ in range(999):
                run = graph.submit(nursery, {"x": run["y"]})
        assert (await run.result())["y"][0, 0] == 1000

    async def by_hand():
        x = first
        for _ in range(1000):
            (x,) = await to_thread(session.run, None, {"x": x})

    await compare("`submit`: a chain of 1,000 small runs", ours, {"to_thread": by_hand}, 1000)


@case
async def step(runtime):
    workload = workloads.silero()
    graph, chunk = await runtime.load(workload.model), workload.requests[0]
    by_hand = with_state(functools.partial(to_thread, workload.session.run, None))
    declared = {"constants": {"sr": 16000}, "overlap": {"input": 64}}
    async with graph.open_stream(state={"state": "stateN"}, **declared) as stream:
        ours, hop = repeated(1000, stream.step, chunk), repeated(1000, by_hand, chunk)
        await compare("`step`: one Silero stream", ours, {"to_thread": hop}, 1000)


async def in_tasks(call, items, at_once):
    """One task for each item, with a bound on how many there are."""
    room, results = trio.Semaphore(at_once), {}

    async def one(index, item):
        results[index] = await call(item)
        room.release()

    async with trio.open_nursery() as nursery:
        for index, item in enumerate(items):
            await room.acquire()
            nursery.start_soon(one, index, item)
    return [results[index] for index in range(len(results))]


async def mapped(mappable, items, source=list):
    async with mappable.map(source(items)) as results:
        return [result async for result in results]


@case
async def bulk(runtime):
    for title, workload, count, size in (
        ("MLP", workloads.digits(), 20_000, 128),
        ("MiniLM", workloads.minilm(), 1000, 4),
    ):
        graph = await runtime.load(workload.model, batching=workload.batching)
        items = list(itertools.islice(itertools.cycle(workload.requests), count))
        run = functools.partial(workload.session.run, None)
        chunks = [items[at : at + size] for at in range(0, count, size)]
        batch = functools.partial(to_thread, workload.batch, run)
        ours = functools.partial(mapped, graph, items)
        tasks = {"a `run` task for each": functools.partial(in_tasks, graph.run, items, 256)}
        await compare(f"`map`: {title}, a list", ours, tasks, count)
        generated = functools.partial(mapped, graph, items, iter)
        await compare(f"`map`: {title}, an iterator", generated, tasks, count)
        batches = {"batches over to_thread": functools.partial(in_tasks, batch, chunks, THREADS)}
        await compare(f"`map`: {title}, a list", ours, batches, count)


def ocr_by_hand(threads):
    sessions = [
        models.bare(str(models.ppocr(s)), threads) for s in ("detect", "classify", "recognise")
    ]
    limiter = trio.CapacityLimiter(THREADS // threads)

    async def infer(session, item):
        outputs = await to_thread(session.run, None, {"x": item["x"]}, limiter=limiter)
        return {session.get_outputs()[0].name: outputs[0]}

    async def read_line(crop):
        item = await to_thread(stages.for_classifier, crop)
        item["direction"] = await infer(sessions[1], item)
        outputs = await infer(sessions[2], await to_thread(stages.for_recogniser, item))
        return await to_thread(stages.decode, outputs)

    async def read_page(picture):
        page = await to_thread(stages.for_detector, picture)
        page["detected"] = await infer(sessions[0], page)
        return await in_tasks(read_line, await to_thread(stages.crop_lines, page), 64)

    return read_page


@case
async def ocr(runtime):
    pages = [draw_page(LINES[n % 6 :] + LINES[: n % 6]) for n in range(12)]
    pipeline = await load_ocr(runtime)
    readers = {f"to_thread, {n}-thread sessions": ocr_by_hand(n) for n in sorted({1, THREADS})}
    for read in readers.values():
        assert await read(pages[0]) == await pipeline.run(pages[0]) == LINES
    for title, some in (("12 pages", pages), ("one page", pages[:1])):
        by_hand = {
            name: functools.partial(in_tasks, read, some, 4) for name, read in readers.items()
        }
        ours = functools.partial(mapped, pipeline, some)
        await compare(f"OCR pipeline: {title}", ours, by_hand, len(some))


@case
async def load(runtime):
    async def ours(model):
        await (await runtime.load(model)).aclose()

    for title, model in (("Silero", str(models.silero())), ("MiniLM", str(models.minilm()))):
        by_hand = {"`InferenceSession`": functools.partial(to_thread, models.bare, model, THREADS)}
        await compare(f"`load`: {title}", functools.partial(ours, model), by_hand)


@case
async def join(runtime):
    body = models.minilm()
    head = models.parse(
        "h (float[b, t, 384] h) => (float[b, 384] e) "
        "{ e = ReduceMean <axes = [1], keepdims = 0> (h) }",
        11,
    )
    head.ir_version = 6
    with tempfile.TemporaryDirectory() as folder:

        def ours():
            joined = asyncinfer.Model.load(body).join(
                asyncinfer.Model.load(head.SerializeToString()), links={"last_hidden_state": "h"}
            )
            joined.save(Path(folder, "ours.onnx"))

        def by_hand():
            joined = onnx.compose.merge_models(onnx.load(body), head, [("last_hidden_state", "h")])
            onnx.save(joined, Path(folder, "theirs.onnx"))

        await compare(
            "`join`: load MiniLM, add a head, save",
            plainly(ours),
            {"`onnx.compose`": plainly(by_hand)},
        )


@case
async def start_up(runtime):
    def python(*arguments):
        return plainly(
            lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
        )

    await compare(
        "`import asyncinfer`, in a new process",
        python("-c", "import asyncinfer"),
        {"`import onnxruntime`": python("-c", "import onnxruntime")},
    )
    model = str(models.minilm())
    script = (
        f"import onnx, onnxruntime; onnx.load({model!r}); onnxruntime.InferenceSession({model!r})"
    )
    await compare(
        "`asyncinfer inspect`: MiniLM",
        python("-m", "asyncinfer", "inspect", model),
        {"`onnx.load` and a session": python("-c", script)},
    )


async def main(names):
    print("| Interface | Each takes | By hand | Speed-up |\n|---|---:|---|---:|")
    for function in CASES:
        if not names or function.__name__ in names:
            async with asyncinfer.open_runtime() as runtime:
                await function(runtime)


if __name__ == "__main__":
    trio.run(main, sys.argv[1:])
