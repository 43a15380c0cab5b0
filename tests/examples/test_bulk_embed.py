import json
import re

import numpy as np
import pytest

from examples.bulk_embed import MAX_CHARACTERS
from examples.demo import SENTENCES
from tests.examples.commands import run_example
from tests.examples.vectors import expected_vector


def assert_vectors(printed, texts):
    rows = [json.loads(line) for line in printed.splitlines()]
    assert [row["line"] for row in rows] == list(texts)
    for row in rows:
        np.testing.assert_allclose(row["embedding"], expected_vector(texts[row["line"]]), atol=1e-5)


def test_bad_lines_are_reported_and_the_rest_keep_their_numbers(tmp_path):
    bad = {3: b"caf\xe9", 40: b"word " * 600, 41: b"x" * (3 * MAX_CHARACTERS), 90: b"a\0b"}
    blank = {7: b"", 8: b" \t"}
    good = {n: SENTENCES[n] for n in range(1, 151) if n not in bad | blank}
    lines = {n: text.encode() for n, text in good.items()} | bad | blank
    (tmp_path / "lines.txt").write_bytes(b"\n".join(lines[n] for n in sorted(lines)))

    done = run_example("bulk_embed", tmp_path / "lines.txt", status=1)
    assert_vectors(done.stdout, good)
    reasons = dict(re.findall(r"line (\d+) is left out: (.*)", done.stderr))
    assert list(map(int, reasons)) == list(bad)
    assert "--encoding" in reasons["3"]
    assert "602 tokens" in reasons["40"]
    assert "148/148" in done.stderr


@pytest.mark.parametrize(
    ("encoding", "options"), [("utf-8-sig", []), ("utf-16", ["--encoding", "utf-16"])]
)
def test_a_file_saved_on_windows(tmp_path, encoding, options):
    texts = {1: "Crème brûlée for two", 2: "The night train"}
    path = tmp_path / "lines.txt"
    path.write_text("\n".join(texts.values()) + "\n", encoding, newline="\r\n")
    assert_vectors(run_example("bulk_embed", path, *options).stdout, texts)


def test_a_missing_file_is_named(tmp_path):
    assert "absent.txt" in run_example("bulk_embed", tmp_path / "absent.txt", status=1).stderr
