"""ONNX's own node tests, with values as the library passes them."""

import functools
import warnings

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests


@functools.cache
def node_cases():
    with warnings.catch_warnings(action="ignore"):
        return load_model_tests(kind="node")


def _clean(value):
    if isinstance(value, onnx.TensorProto):
        value = onnx.numpy_helper.to_array(value)
    if isinstance(value, list):
        return [_clean(item) for item in value]
    if value is None or isinstance(value, dict):
        return value
    array = np.asarray(value)
    return array.astype(object) if array.dtype.kind == "U" else array


def data(case):
    """A case's inputs and expected outputs, each by name."""
    graph = case.model.graph
    return [
        {feature.name: _clean(value) for feature, value in zip(features, values, strict=False)}
        for features, values in zip((graph.input, graph.output), case.data_sets[0], strict=True)
    ]


def matches(case, expected, actual):
    if isinstance(expected, list):
        return (
            isinstance(actual, list)
            and len(expected) == len(actual)
            and all(matches(case, *pair) for pair in zip(expected, actual, strict=True))
        )
    if not isinstance(expected, np.ndarray) or not isinstance(actual, np.ndarray):
        return type(expected) is type(actual) and expected == actual
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return False
    if "float" not in expected.dtype.name:
        return np.array_equal(expected, actual)
    rtol, atol = (case.rtol, max(case.atol, 1e-6)) if expected.itemsize > 2 else (1e-2, 1e-3)
    return np.allclose(actual.astype(float), expected.astype(float), rtol, atol, equal_nan=True)
