"""Shorthand for driving a backend directly."""

import subprocess
import sys
from pathlib import Path

import numpy as np

from asyncinfer._model._source import open_source
from asyncinfer.backends import Call, LoadOptions

ROOT = Path(__file__).parents[2]


def load(backend, model, threads=1, **options):
    with open_source(model) as source:
        return backend.load(source, LoadOptions(**options), Call(threads))


def differs(backend, model):
    with open_source(model) as source:
        return backend.differs(source)


def run(session, output="y", /, **inputs):
    return session.run(inputs, [output], Call())[0]


def f32(*values):
    return np.array(values, np.float32)


def python(code, *args, **settings):
    """Run `code` in a fresh interpreter, which must succeed."""
    command = [sys.executable, "-c", code, *map(str, args)]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, **settings)
    assert result.returncode == 0, result.stderr
    return result
