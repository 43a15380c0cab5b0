"""Mutated models give one of our errors, or what protobuf's own parser makes of them."""

import random

import onnx
import pytest
from google.protobuf.message import DecodeError

from asyncinfer._errors import AsyncInferError, InvalidModelError
from asyncinfer._model import _walk
from asyncinfer._model._model import Model
from asyncinfer._model._source import open_source
from tests.model.helpers import dense, save_external
from tests.model.test_model import rich_proto
from tests.models import parse

ROUNDS = 400


def long_lists():
    """Runs of tiny fields, as a tree ensemble has, that span several of the reader's windows."""
    proto, items = dense(), range(9000)
    lists = {"i": [*items], "f": [n / 2 for n in items], "s": ["x" * (n % 3) for n in items]}
    proto.graph.node.append(onnx.helper.make_node("Trees", ["x"], ["z"], **lists))
    return proto.SerializeToString()


SEEDS = {
    "dense": lambda: dense().SerializeToString(),
    "rich": lambda: rich_proto().SerializeToString(),
    "lists": long_lists,
    "types": lambda: parse("""g (seq(map(int64, float16[n, 2])) s, optional(float) o)
        => (float16 y) <float[2] w = {1, 2}> { y = Cast<to = 10>(w) }""").SerializeToString(),
}


def mutate(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        # Structure is densest at the two ends; weights fill the middle.
        near = min(len(data) - 1, rng.randrange(400))
        at = rng.choice([near, len(data) - 1 - near, rng.randrange(len(data))])
        size = rng.randint(1, 12)
        match rng.randrange(8):
            case 0:
                del data[at : at + size]
            case 1:
                data[at:at] = data[rng.randrange(len(data)) :][:size]
            case 2:
                data[at : at + size] = rng.choice([b"\xff", b"\0", b"\x80"]) * size
            case 3 | 4:
                data[at] = rng.randrange(256)
            case _:
                data[at] ^= 1 << rng.randrange(8)
    return bytes(data)


@pytest.mark.parametrize("seed", SEEDS)
def test_mutated_models(seed, tmp_path):
    original, rng, accepted = SEEDS[seed](), random.Random(seed), 0
    for _ in range(ROUNDS):
        data = mutate(original, rng)
        try:
            expected = onnx.load_from_string(data)
        except DecodeError:
            expected = None
        try:
            model = Model.load(data)
            proto = model.to_proto()
        except InvalidModelError:
            continue
        accepted += 1
        assert proto.SerializeToString() == expected.SerializeToString()
        assert all(isinstance(text, str) for text in (repr(model), model.name, *model.metadata))
        assert len(model.float16_uses()) == len(_walk.float16_uses(expected))
        with open_source(model.replace()) as source:
            assert onnx.load_from_string(source.location).graph.node == proto.graph.node
    assert ROUNDS / 20 < accepted < ROUNDS


def test_mutated_references_to_external_weights(tmp_path):
    path, rng, refused = save_external(tmp_path), random.Random(0), 0
    original = path.read_bytes()
    for _ in range(ROUNDS * 2):
        path.write_bytes(mutate(original, rng))
        try:
            with open_source(path) as source:
                assert set(source.external_files) <= {"weights.bin"}
            loaded = Model.load(path)
            loaded.to_proto()
            loaded.join(Model.load(dense()))
        except AsyncInferError:
            refused += 1
    assert 0 < refused < ROUNDS * 2
