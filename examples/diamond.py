"""Finds the edges in a picture with four models, submitted at once as a diamond over two lanes.

    first lane:   blur --> across --> strength
                      \\             /
    second lane:       +--> down --+

A lane keeps its runs in order. A pending output, `run["y"]`, carries data from one run to another,
in the same lane or not. Run: python -m examples.diamond PICTURE EDGES.png
"""

import argparse

import numpy as np
import trio
from PIL import Image

import asyncinfer
from examples.pictures import read_picture

SHAPE = [1, 1, "height", "width"]
SMOOTH, SLOPE = np.array([1, 2, 1]) / 4, np.array([-1, 0, 1])


def convolution(vertical, horizontal):
    builder = asyncinfer.ModelBuilder()
    x = builder.input("x", np.float32, SHAPE)
    padded = builder.op("Pad", x, builder.constant([0, 0, 1, 1] * 2), mode="edge")
    kernel = np.outer(vertical, horizontal).astype(np.float32)[None, None]
    builder.output("y", builder.op("Conv", padded, builder.constant(kernel)))
    return builder.build()


def hypotenuse():
    builder = asyncinfer.ModelBuilder()
    a, b = (builder.input(name, np.float32, SHAPE) for name in "ab")
    squares = builder.op("Add", builder.op("Mul", a, a), builder.op("Mul", b, b))
    builder.output("y", builder.op("Sqrt", squares))
    return builder.build()


async def find_edges(grey):
    async with asyncinfer.open_runtime() as runtime:
        blur = await runtime.load(convolution(SMOOTH, SMOOTH), name="blur")
        across = await runtime.load(convolution(SMOOTH, SLOPE), name="across")
        down = await runtime.load(convolution(SLOPE, SMOOTH), name="down")
        strength = await runtime.load(hypotenuse(), name="strength")

        first, second = runtime.lane(), runtime.lane()
        async with trio.open_nursery() as nursery:
            top = blur.submit(nursery, {"x": grey[None, None]}, lane=first)
            left = across.submit(nursery, {"x": top["y"]}, lane=first)
            right = down.submit(nursery, {"x": top["y"]}, lane=second)
            bottom = strength.submit(nursery, {"a": left["y"], "b": right["y"]}, lane=first)
            return (await bottom.result())["y"][0, 0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Find the edges in a picture.")
    parser.add_argument("picture")
    parser.add_argument("edges", help="the picture to write")
    arguments = parser.parse_args()
    edges = trio.run(find_edges, read_picture(arguments.picture).mean(axis=2))
    Image.fromarray(edges.clip(0, 255).round().astype(np.uint8)).save(arguments.edges)
