import re

from examples.embedding import tokenise
from tests.examples.commands import run_example


def test_a_text_is_neither_padded_nor_cut():
    assert tokenise("hello world")["input_ids"].tolist() == [[101, 7592, 2088, 102]]
    assert tokenise("word " * 510)["input_ids"].shape == (1, 512)


def test_the_demo_answers_its_query_with_the_vectors_of_plain_onnxruntime():
    printed = run_example("demo").stdout
    hits = re.findall(r"^  0\.\d\d  (.*)", printed, re.MULTILINE)
    assert len(hits) == 3
    assert all("bicycle" in hit for hit in hits)
    requests, calls = re.search(r"(\d+) requests took (\d+) engine calls", printed).groups()
    assert int(calls) < int(requests)
    assert re.findall(r"(\S+) +\d+ a second", printed) == ["trio.to_thread", "asyncinfer"]
    assert float(re.search(r"differ by at most (\S+)", printed)[1]) < 1e-5
