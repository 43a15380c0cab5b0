"""Requests for the real models, each with the answer that a bare engine gives to it alone."""

import attrs
import numpy as np

import asyncinfer
from tests.models import bare, digits, digits_mlp, forest, minilm, ppocr, silero, tokens


@attrs.frozen
class Subject:
    """A model, its (inputs, answer) pairs, and (inputs, error) pairs that it must refuse."""

    model: object
    good: list
    bad: list
    batching: object = True


@attrs.frozen
class Speech:
    """One call for Silero: how its stream is opened, and its (inputs, answer) steps."""

    declared: dict
    steps: list


def subject(model, requests, *, engine_refuses=(), batching=True):
    session = bare(model)
    names = [output.name for output in session.get_outputs()]
    good = [(each, dict(zip(names, session.run(None, each), strict=True))) for each in requests]
    name, value = next(iter(requests[0].items()))
    misfits = [{}, {"misnamed": value}]
    misfits += [{**requests[0], name: wrong} for wrong in (value[None], "text", None)]
    bad = [(inputs, asyncinfer.InvalidInputError) for inputs in misfits]
    bad += [(inputs, asyncinfer.RunError) for inputs in engine_refuses]
    return Subject(model, good, bad, batching)


def subjects(rng):
    rows = [{"X": digits()[0][at : at + 1 + (at % 7 == 0)]} for at in range(500)]
    sentences = [tokens(rng, length) for length in rng.integers(3, 17, 60)]
    unknown_word = {**sentences[0], "input_ids": sentences[0]["input_ids"] + 10**6}
    lines = [
        {"x": rng.normal(size=(1, 3, 48, width)).astype(np.float32)} for width in [96, 192] * 8
    ]
    padding = asyncinfer.Batching(pad={"sequence_length": 0})
    return {
        "mlp": subject(digits_mlp(), rows),
        "forest": subject(forest(), rows),
        "minilm": subject(minilm(), sentences, engine_refuses=[unknown_word], batching=padding),
        "ocr": subject(ppocr("classify"), lines),
    }


def speeches(rng):
    session = bare(silero())

    def speech(rate, size, overlap):
        state, audio = np.zeros((2, 1, 128), np.float32), np.zeros((1, overlap), np.float32)
        steps = []
        for chunk in rng.normal(0, 0.2, (12, 1, size)).astype(np.float32):
            audio = np.concatenate([audio[:, -overlap:], chunk], 1)
            output, state = session.run(
                None, {"input": audio, "state": state, "sr": np.array(rate)}
            )
            steps.append(({"input": chunk}, {"output": output}))
        wiring = {"state": {"state": "stateN"}, "overlap": {"input": overlap}}
        return Speech({**wiring, "constants": {"sr": rate}}, steps)

    return [speech(*kind) for kind in [(16000, 512, 64), (8000, 256, 32)] * 10]


def same(expected, actual):
    """Written apart from the library's own comparison, which is part of what is tested."""
    if type(expected) is not type(actual):
        return False
    if isinstance(expected, dict):
        return expected.keys() == actual.keys() and all(
            same(value, actual[key]) for key, value in expected.items()
        )
    if isinstance(expected, list):
        return len(expected) == len(actual) and all(map(same, expected, actual))
    if isinstance(expected, np.ndarray):
        alike = (expected.shape, expected.dtype) == (actual.shape, actual.dtype)
        return alike and abs(expected - actual).max() <= 1e-4
    return abs(expected - actual) <= 1e-4
