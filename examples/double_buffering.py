"""Tracks text across video frames: a thread fills one buffer while the detector reads the other.

Each run is submitted before its frame exists. The thread's `signal()` starts it, with no trip
through the loop. Run: python -m examples.double_buffering
"""

import queue

import cv2
import numpy as np
import trio

import asyncinfer
from examples.real_models import ppocr

FRAMES = 12
HEIGHT, WIDTH = 96, 480
SHAPE = (1, 3, HEIGHT, WIDTH)
PIXELS_A_FRAME = 20


def capture(number, buffer):
    """Stands in for a camera: a word that drifts to the right."""
    frame = np.full((HEIGHT, WIDTH), 255, np.uint8)
    cv2.putText(frame, "moving", (20 + number * PIXELS_A_FRAME, 60), cv2.FONT_HERSHEY_SIMPLEX, 1, 0)
    buffer[:] = frame / 127.5 - 1


def produce(orders):
    for number, buffer, filled in iter(orders.get, None):
        capture(number, buffer)
        filled.signal()


async def report(number, run):
    (heat,) = (await run.result()).values()
    columns = np.nonzero(heat > 0.3)[-1]
    print(f"frame {number:2}: text at x = {columns.mean():.0f}")


async def main(model):
    orders = queue.SimpleQueue()
    async with asyncinfer.open_runtime() as runtime:
        detector = await runtime.load(model)
        with (
            runtime.allocate(SHAPE, np.float32) as front,
            runtime.allocate(SHAPE, np.float32) as back,
        ):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(trio.to_thread.run_sync, produce, orders)
                try:
                    previous = None
                    for number in range(FRAMES):
                        filled = asyncinfer.Event()
                        run = detector.submit(nursery, {"x": back}, after=[filled])
                        orders.put((number, back, filled))
                        if previous:
                            await report(*previous)  # after this, `front` is free to be filled
                        previous = number, run
                        front, back = back, front
                    await report(*previous)
                finally:
                    orders.put(None)


if __name__ == "__main__":
    trio.run(main, ppocr("detect"))
