"""The small models that the conformance checks load."""

from __future__ import annotations

import numpy as np
import onnx
import onnx.parser

from .._tensors import Array

WIDTH = 512


def parse(graph: str, **weights: Array) -> onnx.ModelProto:
    header = '<ir_version: 10, opset_import: ["" : 21, "ai.onnx.ml" : 3, "unknown" : 1]>'
    model = onnx.parser.parse_model(f"{header} {graph}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in weights.items())
    used = {"", *(node.domain for node in model.graph.node)}
    kept = [opset for opset in model.opset_import if opset.domain in used]
    del model.opset_import[:]
    model.opset_import.extend(kept)
    return model


def floats(*shape: int, seed: int = 0) -> Array:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def layer(weights: Array) -> onnx.ModelProto:
    """`product = x @ weights`, and `y = relu(product)`."""
    rows, columns = weights.shape
    return parse(
        f"""layer (float[n, {rows}] x) => (float[n, {columns}] y, float[n, {columns}] product) {{
            product = MatMul(x, w)
            y = Relu(product)
        }}""",
        w=weights,
    )


def fragile() -> onnx.ModelProto:
    """`y = relu(x) + z`, which fails in mid-graph if the sizes differ."""
    return parse(
        """fragile (float[n, 1] x, float[m, 1] z) => (float[n, 1] y) {
            wide = MatMul(x, one)
            positive = Relu(wide)
            narrow = ReduceMax(positive, last)
            y = Add(narrow, z)
        }""",
        one=np.ones((1, 4), np.float32),
        last=np.array([1]),
    )


def slow(depth: int) -> onnx.ModelProto:
    """Many equal steps, each of which rotates the columns of `x` and keeps what is positive."""
    steps = "\n".join(f"m{i} = MatMul(v{i}, w) v{i + 1} = Relu(m{i})" for i in range(depth))
    return parse(
        f"""slow (float[n, {WIDTH}] x) => (float[n, {WIDTH}] y) {{
            v0 = Identity(x)
            {steps}
            y = Identity(v{depth})
        }}""",
        w=np.roll(np.eye(WIDTH, dtype=np.float32), 1, axis=1),
    )
