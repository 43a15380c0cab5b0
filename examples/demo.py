"""Embeds a few hundred sentences from concurrent tasks, searches them, and times it.

Run: python -m examples.demo ["a question"]
"""

import argparse
import itertools
import os
import time
from functools import partial

import numpy as np
import trio

import asyncinfer
from examples.embedding import fetch, load_minilm, pool, tokenise

QUERY = "Who fixed the bike?"
WHO = ["A nurse", "The baker", "My neighbour", "Our teacher", "An old sailor", "The new mayor"]
WHAT = [
    "overslept",
    "planted tomatoes",
    "missed the last train",
    "repaired a flat bicycle tyre",
    "adopted a three-legged dog",
    "played the cello at a wedding",
    "cooked lentil soup for forty hungry guests",
    "lost a game of chess to a child who had only just learned the rules",
]
WHEN = [
    "today",
    "last night",
    "on Sunday",
    "in early spring",
    "during the storm",
    "just before the holidays",
    "while the rest of the town was at the fair",
    "on the coldest morning that anyone in the valley could remember",
]
SENTENCES = [" ".join(parts) + "." for parts in itertools.product(WHO, WHAT, WHEN)]


async def embed_all(run):
    """One task for each sentence. `run` is any async function from inputs to outputs."""
    vectors = np.empty((len(SENTENCES), 384), np.float32)

    async def embed(index, sentence):
        vectors[index] = pool(await run(tokenise(sentence)))

    async with trio.open_nursery() as nursery:
        for index, sentence in enumerate(SENTENCES):
            nursery.start_soon(embed, index, sentence)
    return vectors


async def timed(run):
    """The vectors, and sentences a second over two passes that follow one to warm up."""
    await embed_all(run)
    start = time.perf_counter()
    for _ in range(2):
        vectors = await embed_all(run)
    return vectors, 2 * len(SENTENCES) / (time.perf_counter() - start)


def on_plain_threads(path):
    """What one writes without asyncinfer: an ONNX Runtime session behind `trio.to_thread`."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    session = onnxruntime.InferenceSession(path)

    def run(inputs):
        return {"last_hidden_state": session.run(None, inputs)[0]}

    return partial(trio.to_thread.run_sync, run)


async def main(query):
    async with asyncinfer.open_runtime() as runtime:
        graph = await load_minilm(runtime)
        print(graph)
        vectors, rate = await timed(graph.run)
        statistics = graph.statistics()
        print(f"{statistics.completed} requests took {statistics.engine_calls} engine calls\n")
        scores = vectors @ pool(await graph.run(tokenise(query)))

    print(query)
    for index in np.argsort(-scores)[:3]:
        print(f"  {scores[index]:.2f}  {SENTENCES[index]}")

    plain_vectors, plain_rate = await timed(on_plain_threads(fetch()))
    print(f"\n{len(SENTENCES)} sentences, each from a task of its own:")
    print(f"  trio.to_thread {plain_rate:6.0f} a second")
    print(f"  asyncinfer     {rate:6.0f} a second ({rate / plain_rate:.1f}x)")
    print(f"The vectors differ by at most {np.abs(vectors - plain_vectors).max():.0e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("query", nargs="?", default=QUERY)
    trio.run(main, parser.parse_args().query)
