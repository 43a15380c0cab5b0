import json
from pathlib import Path

import onnx
import pytest

from tests.models import parse, silero

BRIEF = "--seconds", "0.02"


def test_it_measures_both_runners_at_each_concurrency(cli):
    report = json.loads(cli("bench", "mlp.onnx", *BRIEF, "-c", "8,1", "--json"))
    assert (report["inputs"], report["notes"]) == ({"X": [1, 64]}, [])
    assert [(r["concurrency"], r["runner"]) for r in report["results"]] == [
        (callers, runner) for callers in (1, 8) for runner in ("asyncinfer", "to_thread")
    ]
    for result in report["results"]:
        assert result["requests"] >= result["concurrency"]
        assert 0 < result["p50_ms"] <= result["p90_ms"] <= result["p99_ms"]


def test_the_table_and_the_plot(cli):
    pytest.importorskip("matplotlib")
    assert "requests/s" in cli("bench", "mlp.onnx", *BRIEF, "-c", "1,2", "--plot", "chart.png")
    assert Path("chart.png").read_bytes().startswith(b"\x89PNG")


def test_given_and_made_up_inputs_mix(cli):
    command = "bench", silero(), *BRIEF, "-c", "2", "sr=16000"
    report = json.loads(cli(*command, "--shape", "input=1,576", "--json"))
    assert report["inputs"] == {"sr": [], "input": [1, 576], "state": [2, 1, 128]}
    cli(*command, error="set --dim or --shape")


def test_named_sizes(cli):
    onnx.save(parse("g (int64[n, length] x) => (int64[n, length] y) { y = Neg(x) }"), "m.onnx")
    command = "bench", "m.onnx", *BRIEF, "-c", "1", "--dim"
    assert json.loads(cli(*command, "length=7", "--json"))["inputs"] == {"x": [1, 7]}
    cli(*command, "lenght=7", error="did you mean 'length'")
    cli(*command, "length=-7", error="whole numbers")
    cli(*command, "length=99999999999", error="over the limit")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(["-c", "0"], "from 1"), (["--plot", "a.txt"], "plot"), (["--shape", "X=3"], "must be")],
)
def test_bad_options(cli, arguments, words):
    cli("bench", "mlp.onnx", *arguments, error=words)
