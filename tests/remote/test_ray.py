import subprocess
import sys
import types
from pathlib import Path

import pytest

from asyncinfer._errors import BackendUnavailableError
from asyncinfer.backends import RayBackend
from tests.remote import local_ray
from tests.remote.helpers import NEGATE, loaded


@pytest.mark.timeout(400)
def test_on_a_real_ray():
    if reason := local_ray.obstacle():
        pytest.skip(reason)
    cases = Path(__file__).with_name("on_ray.py")
    command = [local_ray.LOOPBACK, sys.executable, "-m", "pytest", "-p", "no:cacheprovider", cases]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize(
    ("ray", "advice"),
    [
        (None, r'pip install "\.\[ray\]"'),
        # Any other use of this stand-in would raise, as any of the real one could start a Ray.
        (types.SimpleNamespace(is_initialized=lambda: False), r"call ray\.init\(\) first"),
    ],
)
def test_without_a_running_ray_it_says_what_to_do(monkeypatch, ray, advice):
    monkeypatch.setitem(sys.modules, "ray", ray)
    backend = RayBackend(actors=2)
    assert not backend.info.available
    with pytest.raises(BackendUnavailableError, match=advice), loaded(backend, NEGATE):
        pass
    backend.close()


@pytest.mark.parametrize("name", ["actors", "num_cpus", "num_gpus", "start_timeout"])
def test_negative_amounts_are_refused(name):
    with pytest.raises(ValueError, match=name):
        RayBackend(**{name: -1})


def test_the_tests_start_no_ray_outside_loopback(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.delenv("RAY_USAGE_STATS_ENABLED", raising=False)
    with pytest.raises(RuntimeError, match="loopback"), local_ray.started():
        pass
