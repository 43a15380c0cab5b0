"""Values, files, widening and stopping on ONNX Runtime."""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time

import ml_dtypes
import numpy as np
import onnx
import psutil
import pytest

from asyncinfer._errors import InvalidModelError, RunError, UnsupportedError
from asyncinfer._model._source import open_source
from asyncinfer._values import close_enough
from asyncinfer.backends import Call, LoadOptions
from tests.backends.helpers import ROOT, f32, load, run
from tests.models import bare, digits, forest, minilm, parse, ppocr, tokens

HIDDEN = "last_hidden_state"


@pytest.mark.parametrize(
    ("declared", "values"),
    [
        ("bfloat16", [1.5, -2, 0, 3e38, np.inf]),
        ("float8e4m3fn", [1.5, -2, 0, 448, np.nan]),
        ("float8e5m2", [1.5, -2, 0, 57344, 0.25]),
        ("int4", [-8, 7, 0, -1, 3]),
        ("uint4", [15, 0, 1, 8, 3]),
        ("int2", [-2, 1, 0, -1, 1]),
    ],
)
def test_small_types_go_in_and_out_beside_strings_and_sequences(onnxruntime, declared, values):
    element_type = getattr(onnx.TensorProto, declared.upper())
    dtype = onnx.helper.tensor_dtype_to_np_dtype(element_type)
    model = parse(
        f"""g ({declared}[n] x, string[m] s, seq(float[k]) q)
            => (float[n] wide, {declared}[n] y, string[m] t, seq(float[k]) r) {{
            wide = Cast <to = 1> (x)
            y = Cast <to = {element_type}> (wide)
            t = Identity(s)
            r = Identity(q)
        }}""",
        opset=25,
    )
    x = np.array(values, np.float32).astype(dtype)[::-1]
    inputs = {"x": x, "s": np.array(["é"], object), "q": [f32(1)]}
    wide, y, t, r = load(onnxruntime, model).run(inputs, ["wide", "y", "t", "r"], Call())
    np.testing.assert_array_equal(wide, x.astype(np.float32))
    assert (y.dtype, y.tobytes()) == (dtype, x.tobytes())
    assert close_enough([inputs["s"], inputs["q"]], [t, r])


@pytest.mark.parametrize("shape", [(), (0, 2)])
def test_bfloat16_scalars_and_empty_tensors(onnxruntime, shape):
    declared = f"bfloat16{list(shape) if shape else ''}"
    session = load(onnxruntime, parse(f"g ({declared} x) => ({declared} y) {{ y = Identity(x) }}"))
    x = np.full(shape, 1.5, ml_dtypes.bfloat16)
    assert close_enough(x, run(session, x=x))


def test_a_large_model_with_a_bfloat16_output_widens(onnxruntime, tmp_path):
    model = parse(
        "g (float[n, 1024] x) => (bfloat16[n, 2048] y) { p = MatMul(x, w) y = Cast<to=16>(p) }"
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((1024, 2048), "f4"), "w"))
    onnx.save(model, tmp_path / "m.onnx")
    session = load(onnxruntime, tmp_path / "m.onnx", threads=2)
    assert session.widen()
    (y,) = session.run({"x": np.ones((1, 1024), "f4")}, ["y"], Call(2))
    assert close_enough(np.full((1, 2048), 1024, ml_dtypes.bfloat16), y)


def test_maps_go_in_and_come_out(onnxruntime):
    model = parse(
        """g (map(string, float) x) => (float[1, 2] y) {
            y = ai.onnx.ml.DictVectorizer <string_vocabulary = ["a", "b"]> (x)
        }"""
    )
    model.opset_import.add(domain="ai.onnx.ml", version=3)
    session = load(onnxruntime, model)
    assert run(session, x={"b": 2.0}).tolist() == [[0, 2]]
    x = digits()[0][:3]
    expected = bare(forest()).run(["output_probability"], {"X": x})[0]
    assert run(load(onnxruntime, forest()), "output_probability", X=x) == expected


def test_a_sequence_of_bfloat16_is_refused_at_load(onnxruntime):
    model = parse("g (seq(bfloat16[n]) x) => (seq(bfloat16[n]) y) { y = Identity(x) }")
    with pytest.raises(UnsupportedError, match="sequence<bfloat16"):
        load(onnxruntime, model)


@pytest.mark.parametrize(
    ("graph", "opset", "error"),
    [
        ("g (float x, int64 z) => (float y) { y = Add(x, z) }", 21, InvalidModelError),
        ("g (float x) => (float y) { y = Relu(x) }", 99, UnsupportedError),
        ("g (complex64 x) => (complex64 y) { y = Transpose(x) }", 21, UnsupportedError),
    ],
)
def test_load_errors_say_whose_problem_it_is(onnxruntime, graph, opset, error):
    with pytest.raises(error) as caught:
        load(onnxruntime, parse(graph, opset))
    assert caught.value.__cause__ is not None


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    folder = tmp_path / "scratch"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def test_widening_outlives_the_file_and_leaves_nothing(onnxruntime, tmp_path, scratch):
    path = shutil.copy(minilm(), tmp_path / "model.onnx")
    children, descriptors = psutil.Process().children(), psutil.Process().num_fds()
    session = load(onnxruntime, path, threads=2)
    path.write_bytes(b"changed")
    inputs = tokens(np.random.default_rng(0), 12)
    expected = bare(str(minilm())).run(None, inputs)
    assert not any(scratch.iterdir())
    assert session.widen()
    assert not any(scratch.iterdir())
    for threads in (1, 2):
        call = Call(threads)
        assert close_enough(expected, session.run(inputs, [HIDDEN], call))
        assert (call.seconds is None) == (threads == 2)
    session.close()
    assert psutil.Process().children() == children
    assert psutil.Process().num_fds() <= descriptors


def test_a_convolutional_model_is_the_same_once_widened(onnxruntime):
    session = load(onnxruntime, ppocr("recognise"), threads=2)
    inputs = {"x": np.random.default_rng(0).random((1, 3, 48, 96), np.float32)}
    before = session.run(inputs, ["softmax_11.tmp_0"], Call())
    assert session.widen()
    assert close_enough(before, session.run(inputs, ["softmax_11.tmp_0"], Call(2)))


def test_with_no_temporary_folder_a_model_still_runs(onnxruntime, scratch):
    scratch.rmdir()
    session = load(onnxruntime, minilm(), threads=2)
    assert not session.widen()
    assert run(session, HIDDEN, **tokens(np.random.default_rng(0), 4)).shape == (1, 4, 384)


IN_A_SCRATCH_FOLDER = """
from asyncinfer._model._scratch import scratch_folder
with scratch_folder() as folder:
    (folder / "weights").write_bytes(b"1")
    print(flush=True)
    input()
"""
IN_A_LOAD = """
import numpy as np
import asyncinfer
from asyncinfer.testing import FakeBackend
builder = asyncinfer.ModelBuilder()
x = builder.input("x", np.float32, [1])
builder.output("y", builder.op("Add", x, builder.constant(np.ones(2 << 20, np.float32))))
stuck = FakeBackend(dict)
stuck.load = lambda *_: (print(flush=True), input())
asyncinfer.open_runtime(backends=[stuck]).load_sync(builder.build())
"""


@pytest.mark.parametrize("code", [IN_A_SCRATCH_FOLDER, IN_A_LOAD], ids=["folder", "load"])
def test_a_killed_process_leaves_no_scratch_folder(scratch, code):
    environment = os.environ | {"TMPDIR": str(scratch)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, "-c", code], env=environment, cwd=ROOT, **pipes
    ) as child:
        child.stdout.readline()
        assert any(scratch.iterdir())
        child.kill()
    while any(scratch.iterdir()):
        time.sleep(0.01)


@pytest.mark.parametrize("name", ["onnxruntime", "reference", "openvino"])
def test_external_weights_behind_symlinks(request, name, tmp_path):
    model = parse("g (float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(64, dtype="f4") * 2, "w"))
    for folder in ("blobs", "snapshot"):
        (tmp_path / folder).mkdir()
    onnx.save(model, tmp_path / "blobs/model.onnx", save_as_external_data=True, location="data")
    for file, blob in (("model.onnx", "1f"), ("data", "2e")):
        (tmp_path / "snapshot" / file).symlink_to(
            (tmp_path / "blobs" / file).rename(tmp_path / "blobs" / blob)
        )
    session = load(request.getfixturevalue(name), tmp_path / "snapshot/model.onnx")
    assert (run(session, x=np.ones((1, 64), "f4")) == 2).all()


def test_trim_gives_back_the_peak_of_a_huge_call(onnxruntime):
    model = parse(
        "g (int64[1] x) => (float y) { big = ConstantOfShape(x) y = ReduceSum<keepdims=0>(big) }"
    )
    session = load(onnxruntime, model)
    assert run(session, x=np.array([50_000_000])) == 0
    peak = psutil.Process().memory_info().rss
    session.trim()
    assert peak - psutil.Process().memory_info().rss > 150_000_000


@pytest.mark.parametrize("name", ["onnxruntime", "reference"])
def test_an_endless_loop_is_stopped(request, name, capfd):
    model = parse(
        """g (float x, bool go) => (float y) {
            y = Loop("", go, x) <body = b (int64 i, bool c, float v) => (bool d, float w) {
                d = Identity(c)
                w = Neg(v)
            }>
        }"""
    )
    session, call = load(request.getfixturevalue(name), model), Call()
    threading.Timer(0.02, call.stop).start()
    with pytest.raises(RunError, match="stopped"):
        session.run({"x": np.array(1, "f4"), "go": np.array(True)}, ["y"], call)
    assert capfd.readouterr().err == ""


def test_a_load_is_stopped(onnxruntime):
    call = Call(2)
    with open_source(minilm()) as source, pytest.raises(RunError, match="stopped"):
        threading.Timer(0.01, call.stop).start()
        onnxruntime.load(source, LoadOptions(), call)
