"""The things that users do. Each is short, takes its luck from `chance`, and checks its answers."""

import asyncio
import contextlib
import threading
from functools import partial

import anyio
import numpy as np
import sniffio

import asyncinfer
from asyncinfer import branch, each, keep
from tests.loops import gather
from tests.models import parse


def patience(chance):
    """Mostly enough; otherwise it ends before, in or just after the queue."""
    return chance.choice([0, 0.0002, 0.002, 0.02, 0.1]) if chance.random() < 0.2 else 1000


def pick(subject, chance):
    return chance.choice(subject.bad if chance.random() < 0.03 else subject.good)


async def attempt(world, chance, call, expected):
    """Make a call that may be cut short in one of three ways. False if it was."""
    seconds, way = patience(chance), chance.choice(["scope", "timeout", "native"])
    try:
        if way == "timeout":
            outcome = await call(timeout=seconds)
        elif way == "native" and sniffio.current_async_library() == "asyncio":
            async with asyncio.timeout(seconds):
                outcome = await call()
        else:
            with anyio.fail_after(seconds):
                outcome = await call()
    except TimeoutError:
        world.ledger.count("cancelled")
        return False
    except asyncinfer.AsyncInferError as error:
        outcome = error
    world.ledger.check(expected, outcome)
    return True


async def callers(world, chance):
    subject, graph, crowd = chance.choice(world.served)

    async def caller():
        for _ in range(3):
            inputs, expected = pick(subject, chance)
            run = partial(graph.run, inputs, priority=chance.choice([0, 0, 1]))
            await attempt(world, chance, run, expected)

    async with anyio.create_task_group() as tasks:
        for _ in range(chance.randint(1, crowd)):
            tasks.start_soon(caller)


async def consume(world, chance, target, cases):
    """Map the cases from any kind of source. It may be left early, but must close its source."""
    started, closed = threading.Event(), threading.Event()
    expected = {id(item): answer for item, answer in cases}

    def blocking():
        started.set()
        try:
            yield from (item for item, _ in cases)
        finally:
            closed.set()

    async def asynchronous():
        with contextlib.closing(blocking()) as items:
            for item in items:
                yield item

    source = chance.choice([blocking(), asynchronous(), [item for item, _ in cases]])
    ordered, window = chance.random() < 0.5, chance.choice([None, None, 16, 200])
    wanted = chance.randint(1, len(cases)) if chance.random() < 0.2 else None
    taken = []
    with anyio.move_on_after(patience(chance)):
        async with target.map(
            source, ordered=ordered, window=window, errors="return", with_inputs=True
        ) as results:
            async for item, result in results:
                world.ledger.check(expected[id(item)], result)
                taken.append(id(item))
                if len(taken) == wanted:
                    break
            else:
                given = [id(item) for item, _ in cases]
                assert taken == given if ordered else sorted(taken) == sorted(given)
    assert closed.is_set() or not started.is_set(), "the source was left open"


async def maps(world, chance):
    subject, graph, crowd = chance.choice(world.served)
    await consume(world, chance, graph, [pick(subject, chance) for _ in range(crowd**2)])


def classify_all(runtime, graphs):
    """A pipeline with a stage of every kind, from a list of requests to two answers for each."""

    async def answers(item):
        return item["both"]

    both = branch(mlp=graphs["mlp"], forest=graphs["forest"])
    return runtime.pipeline(list, each(runtime.pipeline(keep(both=both), answers)))


async def pipelines(world, chance):
    mlp, forest = world.subjects["mlp"].good, world.subjects["forest"].good

    def case():
        rows = chance.sample(range(len(mlp)), chance.randint(0, 3))
        answers = [{"mlp": mlp[at][1], "forest": forest[at][1]} for at in rows]
        if chance.random() < 0.05:
            return [*(mlp[at][0] for at in rows), {"X": "text"}], asyncinfer.InvalidInputError
        return [mlp[at][0] for at in rows], answers

    item, expected = case()
    await attempt(world, chance, partial(world.pipeline.run, item), expected)
    await consume(world, chance, world.pipeline, [case() for _ in range(12)])


async def streams(world, chance):
    async def call(speech):
        async with world.graphs["silero"].open_stream(**speech.declared) as stream:
            if chance.random() < 0.3:
                return await consume(world, chance, world.runtime.pipeline(stream), speech.steps)
            for inputs, expected in speech.steps:
                if chance.random() < 0.05:
                    bad = partial(stream.step, {"input": "text"})
                    await attempt(world, chance, bad, asyncinfer.InvalidInputError)
                # A step that is cut short changes nothing, so it can be made again.
                while not await attempt(world, chance, partial(stream.step, inputs), expected):
                    pass

    async with anyio.create_task_group() as tasks:
        for speech in chance.sample(world.speeches, chance.randint(1, 6)):
            tasks.start_soon(call, speech)


async def fences(world, chance):
    """A thread fills a buffer behind a fence, which may break; two runs follow, through a lane."""
    inputs, expected = chance.choice(world.subjects["mlp"].good)
    buffer, ready, lane = (
        np.full_like(inputs["X"], np.nan),
        asyncinfer.Event(),
        world.runtime.lane(),
    )
    breaks = chance.random() < 0.2

    def produce():
        buffer[:] = inputs["X"]
        return ready.fail(OSError("no frame")) if breaks else ready.signal()

    with anyio.move_on_after(patience(chance)):
        async with anyio.create_task_group() as tasks:
            submit = partial(world.graphs["mlp"].submit, tasks, {"X": buffer}, lane=lane)
            first, dropped = submit(after=[ready]), submit(after=[ready])
            second = world.graphs["add"].submit(tasks, {"x": first["probabilities"]}, lane=lane)
            dropped.cancel()
            await anyio.to_thread.run_sync(produce)
            answers = expected, {"y": expected["probabilities"] + 1}
            for answer, outcome in zip(
                answers, await gather(first.result, second.result), strict=True
            ):
                world.ledger.check(asyncinfer.BrokenFenceError if breaks else answer, outcome)


def adder(amount):
    return parse(
        f"add (float[n, 10] x) => (float[n, 10] y) <float k = {{{amount}}}> {{ y = Add(x, k) }}"
    )


async def swaps(world, chance):
    """Swap a busy model for itself, and a private one for one whose answers differ."""
    name = chance.choice(["mlp", "forest", "silero"])
    with anyio.move_on_after(patience(chance)):
        await world.graphs[name].swap(world.models[name])
    x = np.full((1, 10), chance.randrange(100), np.float32)
    graph = await world.runtime.load(adder(1))
    async with contextlib.aclosing(graph), graph.open_stream() as stream:
        await graph.swap(adder(2))
        world.ledger.check({"y": x + 1}, await stream.step({"x": x}))
        world.ledger.check({"y": x + 2}, await graph.run({"x": x}))
    world.ledger.count("swaps")


async def closes(world, chance):
    """Close a graph, or a whole runtime, under its callers."""
    subject = world.subjects[chance.choice(["mlp", "forest"])]

    async def caller(graph):
        with contextlib.suppress(asyncinfer.ClosedError):
            while True:
                inputs, expected = chance.choice(subject.good)
                world.ledger.check(expected, await graph.run(inputs))

    async def mapper(graph):
        with contextlib.suppress(asyncinfer.ClosedError):
            async with graph.map([inputs for inputs, _ in subject.good]) as results:
                answers = iter(subject.good)
                async for result in results:
                    world.ledger.check(next(answers)[1], result)

    async with asyncinfer.open_runtime() as own, anyio.create_task_group() as tasks:
        runtime = chance.choice([own, world.runtime])
        graph = await runtime.load(subject.model)
        for user in [mapper, *[caller] * 8]:
            tasks.start_soon(user, graph)
        await anyio.sleep(chance.random() * 0.05)
        with anyio.move_on_after(patience(chance)):
            await (own if runtime is own else graph).aclose()
    world.ledger.count("closes")


def blocking_caller(world, chance):
    subject, graph, _ = chance.choice(world.served)
    inputs, expected = pick(subject, chance)
    try:
        world.ledger.check(expected, graph.run_sync(inputs, timeout=patience(chance)))
    except TimeoutError:
        world.ledger.count("cancelled")
    except asyncinfer.AsyncInferError as error:
        world.ledger.check(expected, error)


WEIGHTS = {callers: 8, maps: 12, pipelines: 2, streams: 2, fences: 6, swaps: 0.5, closes: 0.5}
