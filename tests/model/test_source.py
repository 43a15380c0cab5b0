import contextlib
import gzip
import os
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from asyncinfer._errors import InvalidInputError, InvalidModelError
from asyncinfer._model import _walk
from asyncinfer._model._model import Model
from asyncinfer._model._read import MAX_NESTING
from asyncinfer._model._source import open_source
from tests.model.helpers import WEIGHT, X, close, dense, names, run, save_external
from tests.models import minilm, parse, ppocr, silero

FORMS = {
    "path": lambda path: path,
    "str": str,
    "bytes": Path.read_bytes,
    "bytearray": lambda path: bytearray(path.read_bytes()),
    "memoryview": lambda path: memoryview(path.read_bytes()),
    "proto": onnx.load,
    "Model": Model.load,
    "edited Model": lambda path: Model.load(path).replace(author="me"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_model_gives_the_same_source(form, tmp_path):
    onnx.save(dense(), tmp_path / "dense.onnx")
    model = FORMS[form](tmp_path / "dense.onnx")
    with open_source(model) as source:
        (weight,) = source.skeleton.graph.initializer
        assert (source.name, names(source.inputs), names(source.outputs)) == ("dense", ["x"], ["y"])
        assert (weight.name, weight.dims, weight.raw_data) == ("w", [64, 64], b"")
        assert weight.data_location == TensorProto.EXTERNAL
    close(run(model, x=X)["y"], X @ WEIGHT)


@pytest.mark.parametrize("path", [minilm, silero, lambda: ppocr("classify")])
def test_a_skeleton_has_every_node_and_no_large_tensor(path):
    whole = onnx.load(path())
    with open_source(path()) as source:
        assert source.location == str(path())
        assert [n.output for n in _walk.nodes(source.skeleton)] == [
            n.output for n in _walk.nodes(whole)
        ]
        for kept, original in zip(*map(_walk.tensors, (source.skeleton, whole)), strict=True):
            assert kept.ByteSize() < 4500
            assert kept == original or original.ByteSize() > 4096


def test_a_large_model_from_memory_goes_to_a_folder_that_is_removed():
    with open_source(ppocr("recognise").read_bytes(), name="reader") as source:
        assert source.name == "reader"
        assert Path(source.location).read_bytes() == ppocr("recognise").read_bytes()
    assert not Path(source.location).parent.exists()


def test_describing_a_model_does_not_import_onnx():
    script = f"""
import sys
from asyncinfer._model._source import Model, open_source
model = Model.load({str(silero())!r})
model.float16_uses()
with open_source(model.replace(name="a"), weights={{"sr": 16000}}):
    assert not {{"onnx", "ml_dtypes"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is empty"),
        (dense().SerializeToString()[:5000], "is truncated"),
        (b"\n\n<!DOCTYPE html>\n<html>", "an HTML page"),
        (b"\xef\xbb\xbf<HTML><BODY>404", "an HTML page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS pointer"),
        (b"PK\x03\x04 and so on", "zip archive"),
        (gzip.compress(b"model", mtime=0), "gzip"),
        (b"Entry not found", "not an ONNX model"),
        (bytes(100_000), "not an ONNX model"),
        (numpy_helper.from_array(WEIGHT).SerializeToString(), "not an ONNX model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_says_what_it_is(content, words, tmp_path):
    path = tmp_path / "bad.onnx"
    path.write_bytes(content)
    for reader in (run, Model.load):
        with pytest.raises(InvalidModelError, match=f"bad.onnx .*{words}"):
            reader(path)
        with pytest.raises(InvalidModelError, match=words):
            reader(content)


def test_a_file_cut_anywhere_is_truncated():
    data = parse("g (float[n] x) => (float[n] y) { y = Relu(x) }").SerializeToString()
    for size in range(1, len(data)):
        with pytest.raises(InvalidModelError, match="truncated"):
            Model.load(data[:size])


def test_things_that_are_not_model_files(tmp_path):
    save_external(tmp_path)
    with pytest.raises(InvalidModelError, match=r"is a folder.*dense.onnx"):
        run(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"absent.onnx"):
        run(tmp_path / "absent.onnx")
    for reader in (run, Model.load):
        with pytest.raises(TypeError, match="not int"):
            reader(3)


def test_external_weights_are_listed_and_run(tmp_path):
    path = save_external(tmp_path)
    for model in (path, Model.load(path)):
        with open_source(model) as source:
            assert (source.location, source.external_files) == (str(path), ("weights.bin",))
    close(run(Model.load(path).replace(name="edited"), x=X)["y"], X @ WEIGHT)


def test_a_hugging_face_cache_works(tmp_path):
    save_external(tmp_path / "blobs")
    snapshot = tmp_path / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    for name, blob in ("dense.onnx", "1a"), ("weights.bin", "2b"):
        (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / blob)
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    close(run(snapshot / "dense.onnx", x=X)["y"], X @ WEIGHT)
    assert Model.load(snapshot / "dense.onnx").to_proto() == dense()


@pytest.mark.parametrize("location", ["../weights.bin", "a/../../weights.bin", "absolute", "link"])
def test_weights_outside_the_folder_are_refused(location, tmp_path):
    save_external(tmp_path)
    location = str(tmp_path / "weights.bin") if location == "absolute" else location
    path = save_external(tmp_path / "inner", location=location)
    (tmp_path / "inner" / "link").symlink_to(tmp_path / "weights.bin")
    for reader in (run, Model.load):
        with pytest.raises(InvalidModelError, match="outside the model's folder"):
            reader(path)


@pytest.mark.parametrize(
    ("content", "words"),
    [(None, "missing"), (bytes(100), "truncated"), (b"version https://git-lfs.", "a Git LFS")],
)
def test_a_bad_weights_file_is_named(content, words, tmp_path):
    path = save_external(tmp_path)
    (tmp_path / "weights.bin").unlink()
    if content:
        (tmp_path / "weights.bin").write_bytes(content)
    with pytest.raises(InvalidModelError, match=f"weights.bin is {words}"):
        run(path)


@pytest.mark.parametrize("entry", [{"offset": "-1"}, {"length": "12"}, {"location": ""}])
def test_nonsense_about_external_weights_is_refused(entry, tmp_path):
    with pytest.raises(InvalidModelError, match=f"'w' has .*{next(iter(entry))}"):
        run(save_external(tmp_path, **entry))


def test_bytes_have_no_folder_for_weights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InvalidModelError, match=r"'weights.bin'.*load it by path"):
        run(save_external(tmp_path).read_bytes())


@pytest.mark.parametrize("form", ["path", "bytes", "Model"])
def test_weights_replace_an_initializer_whose_file_is_absent(form, tmp_path):
    path = save_external(tmp_path)
    (tmp_path / "weights.bin").unlink()
    weights = {"w": np.asfortranarray(WEIGHT * 2).astype(">f8")}
    close(run(FORMS[form](path), weights, x=X)["y"], X @ WEIGHT * 2)


@pytest.mark.parametrize("ir_version", [3, 10])
def test_weights_turn_an_input_into_a_constant(ir_version):
    proto = parse("g (float[n, 64] x, float[k, m] w) => (float[n, m] y) { y = MatMul(x, w) }", 8)
    proto.ir_version = ir_version
    with open_source(proto, weights={"w": WEIGHT}) as source:
        assert (names(source.inputs), source.overridable_inputs) == (["x"], ())
    close(run(proto, {"w": WEIGHT}, x=X)["y"], X @ WEIGHT)
    assert not proto.graph.initializer


@pytest.mark.parametrize(
    "dtype", ["int4", "uint2", "float4_e2m1fn", "float6_e2m3fn", "bfloat16", "bool", "complex64"]
)
def test_weights_are_packed_as_onnx_packs_them(dtype):
    array = np.array([1, 0, 3, 2, 1]).astype(getattr(ml_dtypes, dtype, dtype))
    proto = parse("g () => (float[] y) { y = Identity(w) }")
    proto.graph.initializer.append(numpy_helper.from_array(np.zeros_like(array), "w"))
    with open_source(proto, weights={"w": array}) as source:
        assert source.skeleton.graph.initializer[0] == numpy_helper.from_array(array, "w")


def test_weights_are_checked():
    with pytest.raises(InvalidInputError, match=r"'W'.*did you mean 'w'"):
        run(dense(), {"W": WEIGHT})
    with pytest.raises(InvalidInputError, match=r"'w' must be float32\[64, 64\]"):
        run(dense(), {"w": X})


def nested_bytes(levels, padding=0):
    """Ifs within Ifs. Encoded by hand, because protobuf's own API stops at its depth limit."""

    def field(number, body):
        size, prefix = len(body), b""
        while size > 127:
            size, prefix = size >> 7, prefix + bytes([size & 127 | 128])
        return bytes([number << 3 | 2]) + prefix + bytes([size]) + body

    def leaf(name):
        output = helper.make_tensor_value_info(name, TensorProto.BOOL, [])
        return helper.make_graph([helper.make_node("Not", ["c"], [name])], "g", [], [output])

    innermost = leaf("y0")
    innermost.doc_string = " " * padding
    graph = innermost.SerializeToString()
    for level in range(1, levels + 1):
        node = helper.make_node("If", ["c"], [f"y{level}"], else_branch=leaf(f"e{level}"))
        branch = onnx.AttributeProto(name="then_branch", type="GRAPH").SerializeToString()
        rest = leaf(f"y{level}")
        del rest.node[:]
        graph = field(1, node.SerializeToString() + field(5, branch + field(6, graph)))
        graph += rest.SerializeToString()
    return parse("g (bool c) => () {}").SerializeToString() + field(7, graph)


def test_nesting_up_to_the_limit_runs():
    assert not run(nested_bytes(MAX_NESTING), c=np.array(True))[f"y{MAX_NESTING}"]


@pytest.mark.parametrize("padding", [0, 10_000])
@pytest.mark.parametrize("levels", [MAX_NESTING + 1, MAX_NESTING * 2, MAX_NESTING * 10])
def test_deeper_nesting_is_refused(levels, padding):
    with pytest.raises(InvalidModelError, match=f"too deep: the limit is {MAX_NESTING}"):
        Model.load(nested_bytes(levels, padding))


def test_a_deep_proto_is_refused():
    proto = dense()
    graph = proto.graph
    for _ in range(MAX_NESTING * 10):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch").g
    with pytest.raises(InvalidModelError, match="too deep"):
        run(proto)


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts descriptors through /proc")
def test_no_file_is_left_open(tmp_path):
    path = save_external(tmp_path)
    before = set(os.listdir("/proc/self/fd"))
    for weights in (None, {"w": WEIGHT}, {"nope": 1}):
        with contextlib.suppress(InvalidInputError), open_source(path, weights=weights):
            pass
    assert set(os.listdir("/proc/self/fd")) <= before
