"""Models for the tests: real ones by path, and small ones from ONNX's text syntax."""

import functools
import warnings

import numpy as np
import onnx
import onnx.parser

from examples.real_models import minilm, ppocr, silero

__all__ = ["bare", "digits", "digits_mlp", "forest", "minilm", "parse", "ppocr", "silero", "tokens"]


def parse(graph, opset=21):
    """A ModelProto from a graph in ONNX's text syntax."""
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}]> {graph}')


def bare(model, threads=1):
    """A plain ONNX Runtime session, for the answers to compare with."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    if isinstance(model, onnx.ModelProto):
        model = model.SerializeToString()
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


@functools.cache
def digits():
    """scikit-learn's handwritten digits: float32 rows of 64 pixels, and their labels."""
    from sklearn.datasets import load_digits

    pixels, labels = load_digits(return_X_y=True)
    return (pixels / 16).astype(np.float32), labels


def _export(classifier, **options):
    from skl2onnx import to_onnx

    pixels, labels = digits()
    with warnings.catch_warnings(action="ignore"):
        classifier.fit(pixels, labels)
        return to_onnx(classifier, pixels[:1], options=options or None).SerializeToString()


@functools.cache
def digits_mlp():
    """A 64-256-128-10 classifier, as bytes: `X` to `label` and `probabilities`."""
    from sklearn.neural_network import MLPClassifier

    return _export(MLPClassifier((256, 128), max_iter=10, random_state=0), zipmap=False)


@functools.cache
def forest():
    """A random forest, as bytes: `X` to `output_label` and the ZipMap `output_probability`."""
    from sklearn.ensemble import RandomForestClassifier

    return _export(RandomForestClassifier(20, max_depth=6, random_state=0))


def tokens(rng, length, rows=1):
    """Random inputs for MiniLM."""
    ids = rng.integers(1000, 20000, (rows, length))
    return {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "token_type_ids": np.zeros_like(ids),
    }
