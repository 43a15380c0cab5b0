"""What is asked of each contestant, and the batch function that a user would write for it."""

import functools
from collections.abc import Callable

import attrs
import numpy as np

from asyncinfer import Batching
from tests import models


@attrs.frozen(eq=False)
class Workload:
    model: object
    requests: list
    batch: Callable  # (run, requests) -> the outputs of each
    batch_sizes: tuple
    batching: object = True
    is_stream: bool = False

    @functools.cached_property
    def session(self):
        return models.bare(self.model)

    @functools.cached_property
    def outputs(self):
        return [output.name for output in self.session.get_outputs()]


def stack_rows(run, requests):
    outputs = run({name: np.concatenate([r[name] for r in requests]) for name in requests[0]})
    return list(zip(*(output[:, None] for output in outputs), strict=True))


def pad_tokens(run, requests):
    lengths = [request["input_ids"].shape[1] for request in requests]
    feeds = {name: np.zeros((len(requests), max(lengths)), np.int64) for name in requests[0]}
    for name, padded in feeds.items():
        for index, request in enumerate(requests):
            padded[index, : lengths[index]] = request[name][0]
    (hidden,) = run(feeds)
    return [(hidden[index : index + 1, :length],) for index, length in enumerate(lengths)]


def stack_speech(run, requests):
    speech, state = run(
        {
            "input": np.concatenate([request["input"] for request in requests]),
            "state": np.concatenate([request["state"] for request in requests], 1),
            "sr": requests[0]["sr"],
        }
    )
    return list(zip(speech[:, None], state.transpose(1, 0, 2)[:, :, None], strict=True))


@functools.cache
def digits():
    requests = [{"X": pixels[None].copy()} for pixels in models.digits()[0][:512]]
    return Workload(models.digits_mlp(), requests, stack_rows, (8, 16, 64, 128, 256))


@functools.cache
def forest():
    def with_maps(run, requests):
        labels, maps = run({"X": np.concatenate([request["X"] for request in requests])})
        return [(label, [row]) for label, row in zip(labels[:, None], maps, strict=True)]

    # Where two classes tie, rounding picks the label, and a check of answers could not tell.
    session = models.bare(models.forest())
    scores = [sorted(session.run(None, request)[1][0].values()) for request in digits().requests]
    clear = [r for r, s in zip(digits().requests, scores, strict=True) if s[-1] - s[-2] > 1e-3]
    return Workload(models.forest(), clear, with_maps, (16, 64, 256))


@functools.cache
def minilm(file="onnx/model.onnx"):
    rng = np.random.default_rng(0)
    lengths = np.clip(rng.lognormal(2.6, 0.6, 256).round().astype(int), 3, 256)
    requests = [models.tokens(rng, length) for length in lengths]
    sizes = (2, 4, 8, 16) if file == "onnx/model.onnx" else ()  # batches change the quantised one
    padding = Batching(pad={"sequence_length": 0})
    return Workload(str(models.minilm(file)), requests, pad_tokens, sizes, padding)


@functools.cache
def silero():
    chunks = np.random.default_rng(0).normal(0, 0.1, (64, 1, 512)).astype(np.float32)
    requests = [{"input": chunk} for chunk in chunks]
    return Workload(
        str(models.silero()), requests, stack_speech, (2, 4, 32, 64, 128), is_stream=True
    )


@functools.cache
def ppocr(stage="recognise", shape=(1, 3, 48, 320)):
    images = np.random.default_rng(0).uniform(-1, 1, (16, *shape)).astype(np.float32)
    return Workload(str(models.ppocr(stage)), [{"x": x} for x in images], stack_rows, (2, 4, 8))
