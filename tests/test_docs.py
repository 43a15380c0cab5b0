"""The Python blocks of each page run, in order, as one script."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.models import digits_mlp

ROOT = Path(__file__).parent.parent


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```$", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if blocks(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_on_the_page_runs(page, tmp_path):
    (tmp_path / "model.onnx").write_bytes(digits_mlp())
    (tmp_path / "page.py").write_text("\n".join(blocks(page)), "utf-8")
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "page.py"], cwd=tmp_path, env=environment, check=True)
