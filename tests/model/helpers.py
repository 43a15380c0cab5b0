import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper

from asyncinfer._model._model import Model
from asyncinfer._model._source import open_source
from tests.models import bare, parse

WEIGHT = np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32) / 8
X = np.random.default_rng(1).normal(size=(3, 64)).astype(np.float32)


def model(graph, opset=21):
    return Model.load(parse(graph, opset))


def full(text):
    """A Model from ONNX's text syntax, header and functions included."""
    return Model.load(onnx.parser.parse_model(text))


def dense(weight=WEIGHT):
    """A ModelProto of y = x @ w, where w is large enough to be left out of a skeleton."""
    proto = parse("dense (float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }")
    proto.graph.initializer.append(numpy_helper.from_array(weight, "w"))
    return proto


def save_external(folder, weight=WEIGHT, **entries):
    """The path of `dense` with its weight in weights.bin, and any of its entries changed."""
    folder.mkdir(parents=True, exist_ok=True)
    proto, path = dense(weight), folder / "dense.onnx"
    onnx.save(proto, path, save_as_external_data=True, location="weights.bin")
    for entry in proto.graph.initializer[0].external_data:
        entry.value = entries.get(entry.key, entry.value)
    path.write_bytes(proto.SerializeToString())
    return path


def run(any_model, weights=None, /, **inputs):
    """What bare ONNX Runtime makes of a model's source, by output name."""
    with open_source(any_model, weights=weights) as source:
        names = [feature.name for feature in source.outputs]
        return dict(zip(names, bare(source.location).run(names, inputs), strict=True))


def names(features):
    return [feature.name for feature in features]


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, strict=True)
