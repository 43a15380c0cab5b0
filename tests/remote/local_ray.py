"""The one way in which this project starts Ray: under `tests/loopback`, cut off from outside."""

import contextlib
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

LOOPBACK = Path(__file__).parents[1] / "loopback"


def obstacle():
    """Why `tests/loopback` cannot run Ray here, if it cannot."""
    if importlib.util.find_spec("ray") is None:
        return "Ray is not installed"
    if sys.platform != "linux" or os.geteuid() != 0:
        return "Ray is started only in a loopback network namespace, which needs root on Linux"
    if not (shutil.which("unshare") and shutil.which("ip")):
        return "Ray's loopback network namespace needs the unshare and ip programs"
    trial = subprocess.run([LOOPBACK, "true"], capture_output=True, text=True)
    return f"no network namespace: {trial.stderr.strip()}" if trial.returncode else None


def is_confined():
    """Whether this process is under `tests/loopback`, judged by what that does."""
    return (
        os.environ.get("RAY_USAGE_STATS_ENABLED") == "0"
        and os.environ.get("RAY_ENABLE_AUTO_CONNECT") == "0"
        and (Path.home() / "ray_bootstrap_config.yaml").exists()
        and _interfaces_up() == ["lo"]
    )


def _interfaces_up():
    import psutil

    return [name for name, state in psutil.net_if_stats().items() if state.isup]


@contextlib.contextmanager
def started():
    if not is_confined():
        raise RuntimeError("Ray may be started only under tests/loopback")
    import ray

    ray.init(address="local", include_dashboard=False, num_gpus=0, resources={"TPU": 0})
    try:
        yield ray
    finally:
        ray.shutdown()
