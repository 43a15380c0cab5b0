"""Tests on a real Ray. `test_ray.py` runs them under `tests/loopback`."""

import contextlib

import numpy as np
import pytest

from asyncinfer._errors import BackendUnavailableError
from asyncinfer.backends import RayBackend
from tests.remote import local_ray
from tests.remote.helpers import NEGATE, actors, loaded, run, wait_until
from tests.remote.runtime_cases import RuntimeCases
from tests.remote.transport_cases import TransportCases


@pytest.fixture(scope="module")
def ray():
    with local_ray.started() as ray:
        yield ray


class TestTransport(TransportCases):
    workers = staticmethod(actors)

    @pytest.fixture(scope="class")
    @classmethod
    def backend(cls, ray):
        with contextlib.closing(RayBackend()) as backend:
            yield backend
        wait_until(lambda: not actors())


class TestRuntime(RuntimeCases):
    workers = staticmethod(actors)

    @pytest.fixture
    def backend(self, ray):
        return RayBackend(actors=2, num_cpus=0.5)


def test_actors_are_placed_by_resources(ray):
    with (
        contextlib.closing(RayBackend(resources={"TPU": 1}, start_timeout=0.3)) as backend,
        pytest.raises(BackendUnavailableError, match=r"room for .*TPU"),
        loaded(backend, NEGATE),
    ):
        pass


def test_shutting_ray_down_fails_calls_and_starts_no_other(ray):
    # Last, as it ends the Ray that the others share.
    with (
        contextlib.closing(RayBackend(num_cpus=0.25)) as backend,
        loaded(backend, NEGATE) as session,
    ):
        total = ray.cluster_resources()["CPU"]
        wait_until(lambda: ray.available_resources().get("CPU") == total - 0.25)
        ray.shutdown()
        with pytest.raises(BackendUnavailableError, match="not initialised"):
            run(session, {"x": np.ones(1, np.float32)})
    assert not ray.is_initialized()
