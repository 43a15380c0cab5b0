import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.soak.ledger import Ledger


@pytest.mark.skipif(sys.platform == "win32", reason="uses process workers and counts descriptors")
def test_a_short_soak_is_clean():
    # In a process of its own, since it sets the switch interval and counts threads and memory.
    command = [sys.executable, "-m", "tests.soak", "--seconds", "12", "--seed", "1"]
    ended = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    for happened in ("answered", "refused", "cancelled", "killed workers"):
        assert happened in ended.stdout


def test_the_ledger_notices_faults():
    ledger, answer = Ledger(), {"y": np.zeros(2)}
    for wrong in ({"y": np.ones(2)}, {"y": np.full(2, np.nan)}, {"y": np.zeros(1)}, {}, None):
        ledger.check(answer, wrong)
    ledger.check(KeyError, answer)
    ledger.check(KeyError, OSError())
    ledger.check(answer, OSError())
    assert ledger.counts == {"wrong": 6, "lost": 2}
