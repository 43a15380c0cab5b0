"""Finds the speech in many calls at once, with one Silero VAD model and a stream for each call.

Steps of different calls share engine calls, and each call keeps its own state.
Run: python -m examples.voice_activity CALL.wav [CALL.wav ...]
"""

import argparse
import sys

import numpy as np
import soundfile
import soxr
import trio

import asyncinfer
from examples.real_models import silero

RATE, CHUNK, OVERLAP = 16_000, 512, 64
# Speech starts above one probability and goes on above a lower one, through short pauses.
STARTS, GOES_ON, PAUSE_SECONDS = 0.5, 0.35, 0.3
OPEN_FILES = 128


def chunks(path):
    """The file as 16 kHz mono, in chunks of shape (1, 512), read a second at a time."""
    with open(path, "rb") as file, soundfile.SoundFile(file) as sound:
        resampler = soxr.ResampleStream(sound.samplerate, RATE, 1)
        samples, ended = np.empty(0, np.float32), False
        while not ended:
            block = sound.read(sound.samplerate, "float32", always_2d=True).mean(axis=1)
            ended = len(block) == 0
            samples = np.append(samples, resampler.resample_chunk(block, last=ended))
            if ended:
                samples = np.pad(samples, (0, -len(samples) % CHUNK))
            whole, samples = np.split(samples, [len(samples) // CHUNK * CHUNK])
            yield from whole.reshape(-1, 1, CHUNK)


async def find_speech(vad, audio):
    """The [start, end] of each stretch of speech, in seconds. `audio` may be a live source."""
    segments, now = [], 0.0
    async with (
        vad.open_stream(
            state={"state": "stateN"}, constants={"sr": RATE}, overlap={"input": OVERLAP}
        ) as stream,
        stream.map(audio) as steps,
    ):
        async for outputs in steps:
            probability = outputs["output"].item()
            before, now = now, now + CHUNK / RATE
            if segments and before - segments[-1][1] < PAUSE_SECONDS and probability > GOES_ON:
                segments[-1][1] = now
            elif probability > STARTS:
                segments.append([before, now])
    return segments


async def main(model, paths):
    open_files = trio.CapacityLimiter(OPEN_FILES)
    unreadable = []

    async def listen(path):
        try:
            async with open_files:
                segments = await find_speech(vad, chunks(path))
        except (OSError, soundfile.LibsndfileError) as error:
            print(f"{path}: {getattr(error, 'error_string', error)}", file=sys.stderr)
            unreadable.append(path)
        else:
            times = ", ".join(f"{start:.2f}-{end:.2f}" for start, end in segments)
            print(f"{path}: {times or 'no speech'}")

    async with asyncinfer.open_runtime() as runtime:
        vad = await runtime.load(model)
        async with trio.open_nursery() as nursery:
            for path in paths:
                nursery.start_soon(listen, path)
        done = vad.statistics()
    print(f"{done.completed} steps in {done.engine_calls} engine calls", file=sys.stderr)
    return 1 if unreadable else 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calls", nargs="+")
    arguments = parser.parse_args()
    sys.exit(trio.run(main, silero(), arguments.calls))
