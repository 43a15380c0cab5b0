"""Whatever the proof accepts gives the same answers batched and alone."""

import collections
import random

from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncinfer._batching._proof import cost_follows_shapes, prove
from tests.models import bare

from .checks import assert_cuts_into, join, model_of, random_requests
from .graphs import mutate, random_model
from .test_operators import ACCEPTED, PRELUDE, REFUSED


def check(model, length):
    """Returns what became of the model."""
    layout = prove(model).layout
    if layout is None:
        return "refused"
    try:
        session = bare(model)
    except Exception:
        return "invalid"

    def run(inputs):
        try:
            return session.run(None, inputs)
        except Exception:
            return None

    requests = random_requests(model, layout, length=length)
    alone, batch = [run(request) for request in requests], run(join(layout, requests))
    # Neither may a batch rescue a request that fails alone, nor fail one that does not.
    assert (batch is None) == (None in alone)
    if batch is None:
        return "invalid"
    if batch[0].size == 0:  # Reshape cannot tell the sizes of an empty tensor apart.
        return "empty"
    assert_cuts_into(layout, batch, alone)
    return "accepted"


def test_accepted_graphs_give_the_same_answers():
    outcomes = collections.Counter()

    @settings(max_examples=400)
    @given(st.integers(0, 2**32))
    def each(seed):
        outcomes[check(*random_model(random.Random(seed)))] += 1

    each()
    assert outcomes["accepted"] > outcomes.total() / 4
    assert outcomes["refused"] > outcomes.total() / 4


def test_mutated_graphs_get_a_verdict():
    outcomes = collections.Counter()
    for seed in range(400):
        rng = random.Random(seed)
        written = rng.choice([*ACCEPTED.values(), *REFUSED.values()])
        model = random_model(rng)[0] if seed % 2 else model_of(written[-2], PRELUDE + written[-1])
        for _ in range(3):
            mutate(model, rng)
            proof = prove(model)
            assert proof.reason.endswith(".")
            outcomes[proof.layout is None, cost_follows_shapes(model)] += 1
    assert len(outcomes) > 2


def test_rewired_graphs_that_are_accepted_give_the_same_answers():
    outcomes = collections.Counter()
    for seed in range(200):
        rng = random.Random(seed)
        model, length = random_model(rng)
        mutate(model, rng, kinds=(1, 4))
        outcomes[check(model, length)] += 1
    assert outcomes["accepted"] > 20


def test_damaged_files_get_a_verdict():
    verdicts = set()
    for seed in range(300):
        rng = random.Random(seed)
        model, _ = random_model(rng)
        data = bytearray(model.SerializeToString())
        data[rng.randrange(len(data))] = rng.randrange(256)
        try:
            model.ParseFromString(bytes(data))
        except DecodeError:
            continue
        verdicts.add((prove(model).layout is None, cost_follows_shapes(model)))
    assert len(verdicts) > 2
