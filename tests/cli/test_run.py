import io
import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.model.helpers import close
from tests.models import bare, digits, digits_mlp, forest, parse

SUM = "g (float[n] a, int64 b) => (float[n] file) { c = Cast<to = 1>(b) file = Add(a, c) }"


@pytest.mark.parametrize(
    "argument",
    ["rows.npy", "X=rows.npy", "named.npz", "bare.npz", "X=named.npz", "X=bare.npz", "named.json",
     "bare.json", "X=bare.json", "X=named.json", "utf16.json", "marked.json", "-"],
)  # fmt: skip
def test_every_form_of_input(cli, argument, monkeypatch):
    rows = digits()[0][:2]
    text = json.dumps({"X": rows.tolist()})
    np.save("rows.npy", np.asfortranarray(rows.astype(">f8")))
    np.savez_compressed("named.npz", X=rows)
    np.savez("bare.npz", rows)
    Path("named.json").write_text(text)
    Path("bare.json").write_text(json.dumps(rows.tolist()))
    Path("utf16.json").write_text(text, "utf-16")
    Path("marked.json").write_text(text, "utf-8-sig")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    outputs = json.loads(cli("run", "mlp.onnx", argument, "--json"))
    label, probabilities = bare(digits_mlp()).run(None, {"X": rows})
    assert outputs["label"] == label.tolist()
    close(np.float32(outputs["probabilities"]), probabilities)


def test_literals_file_stems_and_every_form_of_output(cli):
    onnx.save(parse(SUM), "m.onnx")
    np.save("a.npy", [1, np.inf])
    command = "run", "m.onnx", "a.npy", "b=2"
    assert "float32[2]" in cli(*command, "-o", "out.npz")
    cli(*command, "-o", "out.npy")
    cli(*command, "-o", "out.json", "-b", "reference")
    with np.load("out.npz") as archive:
        assert archive["file"].tolist() == np.load("out.npy").tolist() == [3, np.inf]
    assert json.loads(Path("out.json").read_text()) == {"file": [3, "Infinity"]}


def test_outputs_that_are_not_tensors(cli):
    Path("forest.onnx").write_bytes(forest())
    np.save("rows.npy", digits()[0][:1])
    command = "run", "forest.onnx", "rows.npy"
    (chances,) = json.loads(cli(*command, "--json"))["output_probability"]
    assert max(chances, key=chances.get) == "0"
    assert "output_probability" in cli(*command)
    Path("out.npz").write_text("precious")
    cli(*command, "-o", "out.npz", error="'output_probability' is not a tensor")
    assert Path("out.npz").read_text() == "precious"
    cli(*command, "-o", "out.npy", error="--select")
    cli(*command, "-o", "out.npy", "--select", "output_label")
    assert np.load("out.npy").tolist() == [0]


def test_text_maps_and_bfloat16(cli):
    model = """<ir_version: 10, opset_import: ["" : 21, "ai.onnx.ml" : 1]>
        g (string[n] s, map(int64, float) m) => (string[n] t, bfloat16[1, 2] v) {
            t = Identity(s)
            f = ai.onnx.ml.DictVectorizer<int64_vocabulary = [7, 8]>(m)
            v = Cast<to = 16>(f)
        }"""
    onnx.save(onnx.parser.parse_model(model), "m.onnx")
    out = cli("run", "m.onnx", 's=["é=1"]', 'm={"8": 1.5}', "-o", "out.npz", "--json")
    with np.load("out.npz") as archive:
        saved = {name: array.tolist() for name, array in archive.items()}
    assert json.loads(out) == saved == {"t": ["é=1"], "v": [[0, 1.5]]}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["b=1"], "'a'"),
        (["a=[1]", "b=1.5"], "a fraction"),
        (["a=[1]", "b=1", "b=2"], "given twice"),
        (["a=[1]", "b=1", "z=1"], "'z'"),
        (["a=[1,", "b=1"], "is not JSON"),
        (["a=absent.npy"], "absent.npy: No such file"),
        (["whose.npy"], "Write NAME=whose.npy"),
        (["a=objects.npy"], "never unpickled"),
        (["objects.npz"], "never unpickled"),
        (["a=short.npy"], "damaged"),
        (["short.npz"], "damaged"),
        (["a=empty.npy"], "not a NumPy file"),
        (["twice.json"], "the key 'b' twice"),
        (["deep.json"], "nested too deep"),
        (["a=[1]", "b=1", "-o", "out.csv"], "--output must be"),
    ],
)
def test_bad_inputs_are_one_line(cli, arguments, words):
    onnx.save(parse(SUM), "m.onnx")
    np.save("whose.npy", np.ones(9))
    np.save("objects.npy", np.array([{}]))
    np.savez("objects.npz", a=np.array([{}]))
    Path("short.npy").write_bytes(Path("whose.npy").read_bytes()[:-8])
    Path("short.npz").write_bytes(Path("objects.npz").read_bytes()[:-30])
    Path("empty.npy").touch()
    Path("twice.json").write_text('{"a": [1], "b": 1, "b": 2}')
    Path("deep.json").write_text("[" * 100_000)
    cli("run", "m.onnx", *arguments, error=words)
