"""What a lone call costs in process, through a child and through Ray.

Run it as `python -m tests.benchmarks.remote`. The model negates a tensor, so nearly all of the
time is the journey. Ray is measured only where `tests/loopback` can run.
"""

import argparse
import contextlib
import statistics
import subprocess
import sys
import time

import numpy as np

from asyncinfer._model._source import open_source
from asyncinfer.backends import Call, LoadOptions, RayBackend, get_backend
from tests.models import parse
from tests.remote import local_ray

SIZES = {"256 B": 64, "4 MiB": 1 << 20}
SECONDS = 1.0


def median_seconds(session, x):
    times = []
    deadline = time.perf_counter() + SECONDS
    while (began := time.perf_counter()) < deadline:
        [y] = session.run({"x": x}, ["y"], Call())
        times.append(time.perf_counter() - began)
    np.testing.assert_array_equal(y, -x)
    return statistics.median(times)


def print_row(label, backend):
    model = parse("negate (float[n] x) => (float[n] y) { y = Neg(x) }")
    with (
        contextlib.closing(backend),
        open_source(model) as source,
        contextlib.closing(backend.load(source, LoadOptions(), Call())) as session,
    ):
        costs = [median_seconds(session, np.arange(n, dtype=np.float32)) for n in SIZES.values()]
    print(f"| {label} |", " | ".join(f"{cost * 1e6:,.0f} µs" for cost in costs), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ray-row", action="store_true", help=argparse.SUPPRESS)
    if parser.parse_args().ray_row:
        with local_ray.started():
            print_row("Through Ray", RayBackend())
        return
    print("| Median of a lone call |", " | ".join(f"{size} each way" for size in SIZES), "|")
    print("|---|" + "---:|" * len(SIZES))
    print_row("In process", get_backend("onnxruntime"))
    print_row("Through a child", get_backend("onnxruntime:process"))
    if reason := local_ray.obstacle():
        print(f"\nRay was not measured: {reason}")
    else:
        command = [sys.executable, "-m", "tests.benchmarks.remote", "--ray-row"]
        subprocess.run([local_ray.LOOPBACK, *command], check=True)


if __name__ == "__main__":
    main()
