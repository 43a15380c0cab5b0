"""Checks a layout against ONNX Runtime."""

import numpy as np
import onnx
import onnx.parser

from tests.models import bare

ROW_COUNTS = (1, 3, 2, 1)


def model_of(inputs, body, *, outputs="y", opset=21, functions=""):
    """A model from ONNX's text syntax. Its outputs declare nothing, as the proof needs nothing."""
    imports = f'"" : {opset}, "ai.onnx.ml" : 3, "com.microsoft" : 1, "local" : 1'
    model = onnx.parser.parse_model(
        f"<ir_version: 10, opset_import: [{imports}]> g ({inputs}) => () {{ {body} }} {functions}"
    )
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs.split())
    return model


def random_requests(model, layout, *, length=2, seed=0):
    """Requests with `ROW_COUNTS` rows. Other dynamic axes have `length`; integers are 0 or 1."""
    rng = np.random.default_rng(seed)

    def draw(entry, rows):
        kind = entry.type.tensor_type
        shape = [
            rows if axis == layout.inputs[entry.name] else max(dim.dim_value, 0) or length
            for axis, dim in enumerate(kind.shape.dim)
        ]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
        values = rng.normal(size=shape) if dtype.kind == "f" else rng.integers(0, 2, shape)
        return np.asarray(values, dtype)

    entries = [entry for entry in model.graph.input if entry.name in layout.inputs]
    shared = {entry.name: draw(entry, 0) for entry in entries if layout.inputs[entry.name] is None}
    return [{entry.name: draw(entry, rows) for entry in entries} | shared for rows in ROW_COUNTS]


def join(layout, requests):
    return {
        name: requests[0][name]
        if axis is None
        else np.concatenate([request[name] for request in requests], axis)
        for name, axis in layout.inputs.items()
    }


def assert_cuts_into(layout, batch, alone, row_counts=ROW_COUNTS):
    """Each request's part of the batch's outputs is what it got alone."""
    start = 0
    for rows, expected in zip(row_counts, alone, strict=True):
        for axis, whole, own in zip(layout.outputs.values(), batch, expected, strict=True):
            if isinstance(whole, list):
                whole, own = (np.array([list(row.values()) for row in x]) for x in (whole, own))
            if axis is not None:
                assert whole.shape[axis] == sum(row_counts)
                whole = whole.take(range(start, start + rows), axis)
            np.testing.assert_allclose(whole, own, rtol=1e-3, atol=1e-4, strict=True)
        start += rows


def assert_same_answers(model, layout, requests=None):
    session = bare(model)
    requests = requests or random_requests(model, layout)
    alone = [session.run(None, request) for request in requests]
    assert_cuts_into(layout, session.run(None, join(layout, requests)), alone)
