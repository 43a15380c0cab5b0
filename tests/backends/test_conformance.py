import numpy as np
import pytest

from asyncinfer._values import close_enough
from asyncinfer.backends import Backend, BackendInfo, Call, Session
from asyncinfer.testing import check_backend, check_names
from tests.backends.helpers import f32, load
from tests.models import parse


@pytest.mark.parametrize("check", check_names())
@pytest.mark.parametrize("name", ["onnxruntime", "reference", "openvino", "webgpu"])
def test_each_backend_conforms(request, name, check):
    check_backend(request.getfixturevalue(name), only=[check])


class Flawed(Backend):
    """A real backend with `flaw(session, results)` applied to what it returns."""

    def __init__(self, inner, flaw):
        self.inner, self.flaw = inner, flaw

    @property
    def info(self):
        return BackendInfo(name="flawed", capabilities=frozenset({"cancel_run"}), backend=self)

    def load(self, source, options, call):
        return FlawedSession(self.inner.load(source, options, call), self.flaw)


class FlawedSession(Session):
    def __init__(self, inner, flaw):
        self.inner, self.flaw, self.buffers = inner, flaw, {}

    def run(self, inputs, outputs, call):
        return self.flaw(self, self.inner.run(inputs, outputs, call))


def reuse_buffers(session, results):
    for index, result in enumerate(results):
        session.buffers.setdefault(index, result)[...] = result
    return list(session.buffers.values())


@pytest.mark.parametrize(
    ("flaw", "check"),
    [
        (reuse_buffers, "outputs_belong_to_the_caller"),
        (lambda _, results: results[::-1], "returns_outputs_in_the_order_asked"),
        (lambda _, results: [results[0].astype("f2").astype("f4")], "computes_in_float32"),
        (lambda _, results: [np.minimum(results[0], 2**31 - 1)], "is_right_or_refuses"),
    ],
)
def test_a_flaw_is_caught_and_named(onnxruntime, flaw, check):
    with pytest.raises(AssertionError, match=f"flawed breaks the contract:\n  {check}: Assertion"):
        check_backend(Flawed(onnxruntime, flaw), only=["describes_itself", check])


@pytest.mark.parametrize("name", ["onnxruntime", "reference"])
def test_an_optional_made_in_the_graph_is_its_value(request, name):
    model = parse(
        """g (float[n] x) => (optional(float[n]) y, float[n] z) {
            y = Optional(x)
            z = OptionalGetElement(y)
        }"""
    )
    results = load(request.getfixturevalue(name), model).run({"x": f32(1)}, ["y", "z"], Call())
    assert close_enough([f32(1), f32(1)], results)
