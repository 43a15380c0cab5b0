import json
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

from asyncinfer._model._model import Model
from tests.model.helpers import WEIGHT, X, close, dense, names, run, save_external
from tests.models import parse


def test_help_imports_no_engine():
    command = [sys.executable, "-X", "importtime", "-m", "asyncinfer", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "inspect" in done.stdout
    assert "typer" in imported
    assert not imported & {"onnx", "onnxruntime", "matplotlib"}


def test_backends(cli):
    first, *_ = json.loads(cli("backends", "--json"))
    assert (first["name"], first["available"]) == ("onnxruntime", True)
    assert "reference" in cli("backends")


def test_inspect(cli):
    report = json.loads(cli("inspect", "mlp.onnx", "--json"))
    assert [(f["name"], f["dtype"], f["shape"]) for f in report["inputs"]] == [
        ("X", "float32", [None, 64])
    ]
    assert report["batching"]["enabled"]
    assert report["backends"][0] == {"name": "onnxruntime", "support": "native", "reason": ""}
    assert "float32[?, 10]" in cli("inspect", "mlp.onnx", "-b", "onnxruntime")


def test_inspect_says_why_not(cli):
    onnx.save(parse("g (float[n] x) => (float[n] y) { [mixer] y = Softmax(x) }", 29), "m.onnx")
    report = json.loads(cli("inspect", "m.onnx", "--json"))
    assert not report["batching"]["enabled"]
    assert "mixer" in report["batching"]["reason"]
    assert report["backends"][0]["support"] == "no"


def test_inspect_needs_no_weights(cli, tmp_path):
    path = save_external(tmp_path)
    (tmp_path / "weights.bin").unlink()
    report = json.loads(cli("inspect", path, "--json"))
    assert report["name"] == "dense"
    assert "weights.bin is missing" in report["backends"][0]["reason"]


def test_a_models_text_stays_text(cli):
    words = "[red]a[/blue] :smile: \x1b[2J\x9b\u202e"
    proto = parse("g (float[n] x) => (float[n] y) { y = Neg(x) }")
    proto.doc_string = proto.graph.input[0].name = proto.graph.node[0].input[0] = words
    proto.metadata_props.add(key=words, value=words)
    onnx.save(proto, "m.onnx")
    out = cli("inspect", "m.onnx", "-b", "onnxruntime")
    assert out.count(r"[red]a[/blue] :smile: \x1b[2J\x9b\u202e") == 4
    assert json.loads(cli("inspect", "m.onnx", "--json"))["description"] == words
    cli("run", "m.onnx", error=r"\x1b[2J")


@pytest.mark.parametrize("command", ["inspect", "run", "bench"])
def test_a_bad_model_is_one_line(cli, command):
    Path("empty.onnx").touch()
    cli(command, "empty.onnx", error="empty.onnx is empty")
    cli(command, "absent.onnx", error="absent.onnx: No such file")
    cli(command, "mlp.onnx", "-b", "onxruntime", error="did you mean 'onnxruntime'")


def test_join(cli):
    onnx.save(dense(), "dense.onnx")
    out = cli("join", "dense.onnx", "dense.onnx", "-o", "twice.onnx", "-l", "y=x", "--prefix", "2/")
    assert "2/y" in out
    close(run("twice.onnx", x=X)["2/y"], X @ WEIGHT @ WEIGHT)
    cli("join", "mlp.onnx", "dense.onnx", "-o", "both.onnx", "--link", "X=x", "--keep-outputs")
    assert names(Model.load("both.onnx").outputs) == ["label", "probabilities", "y"]


def test_a_bad_join_writes_nothing(cli):
    command = "join", "mlp.onnx", "mlp.onnx", "-o"
    cli(*command, "out.onnx", "--link", "probabilities=X", error="must be float32[?, 64]")
    cli(*command, "out.onnx", "--link", "label", error="OUTPUT=INPUT")
    cli(*command, "absent/out.onnx", "--link", "X=X", error="no folder absent")
    assert [path.name for path in Path().iterdir()] == ["mlp.onnx"]
