"""Models that misbehave on demand, and ways to watch workers."""

import contextlib
import time

import numpy as np
import psutil

from asyncinfer._model._source import open_source
from asyncinfer.backends import Call, LoadOptions
from tests.models import parse

NEGATE = parse("negate (float[n] x) => (float[n] y) { y = Neg(x) }")

# Dividing the least int64 by -1 kills ONNX Runtime's process on x86.
DIVIDE = parse("divide (int64[n] a, int64[n] b) => (int64[n] y) { y = Div(a, b) }")
FATAL = {"a": np.array([np.iinfo(np.int64).min]), "b": np.array([-1])}

# Counts to n, and can be stopped at any step.
COUNT = parse("""
    count (int64 n) => (int64 y) <bool go = {1}, int64 zero = {0}, int64 one = {1}> {
        y = Loop(n, go, zero) <body = step (int64 i, bool c, int64 a) => (bool d, int64 b) {
            d = Identity(c)
            b = Add(a, one)
        }>
    }""")
FOREVER = {"n": np.array(1 << 60)}

# On a large image this one node takes many minutes, and cannot be stopped.
STUBBORN = parse("""
    stubborn (float[1, 1, h, w] x) => (float[1, 1, p, q] y) {
        y = MaxPool<kernel_shape = [1000, 1000]>(x)
    }""")


def image(side):
    return {"x": np.ones((1, 1, side, side), np.float32)}


@contextlib.contextmanager
def loaded(backend, model, threads=1, **options):
    with open_source(model) as source:
        session = backend.load(source, LoadOptions(**options), Call(threads))
    with contextlib.closing(session):
        yield session


def run(session, inputs, call=None):
    [y] = session.run(inputs, ["y"], call or Call())
    return y


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result


def descendants(marker):
    """The live processes started by this one whose command holds `marker`."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if marker in " ".join(process.cmdline()):
                found.append(process)
    return found


def children():
    return descendants("_remote._child")


def actors():
    return descendants("ray::AsyncInferWorker")


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_until_computing(workers):
    """The first of these processes to use some more CPU."""
    before = {worker: worker.cpu_times().user for worker in workers}
    return wait_until(lambda: [w for w in workers if w.cpu_times().user > before[w] + 0.05])[0]
