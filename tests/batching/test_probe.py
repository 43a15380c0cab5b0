"""The probe, driven directly, so that each test chooses exactly which requests meet."""

import numpy as np
import pytest

from asyncinfer import Batching, BatchingError, Model, RunError
from asyncinfer._batching import Merger, Uncut, plan_batching
from asyncinfer._signature import Signature
from tests.models import parse

NEGATE = "m (float[n, t] x) => (float[n, ?] y) { y = Neg(x) }"
CENTRE = """m (float[n, t] x) => (float[n, t] y) <int64[1] a = {0}> {
    mean = ReduceMean(x, a) y = Sub(x, mean) }"""


def merger_for(text, batching=True):
    proto = parse(text)
    model = Model.load(proto.SerializeToString())
    signature = Signature("m", model.inputs, model.outputs, ())
    return Merger(plan_batching(proto, signature, batching).plan)


def groups_of(merger, requests):
    return [(merger.plan.form(inputs), [tuple(inputs.values())]) for inputs in requests]


def answers(merger, requests, engine):
    results = merger.run(groups_of(merger, requests), ["y"], engine)
    return [result["y"] for result in (results.cut() if isinstance(results, Uncut) else results)]


def filled(value, length=2):
    return {"x": np.full((1, length), value, np.float32)}


@pytest.mark.parametrize(("text", "batching"), [(NEGATE, True), (CENTRE, Batching(axes={"x": 0}))])
@pytest.mark.parametrize("stopped", [True, False])
def test_a_merged_call_that_fails_refutes_unless_it_was_stopped(text, batching, stopped):
    merger = merger_for(text, batching)

    def probe():
        failed = False

        def engine(feeds):
            nonlocal failed
            # Once all its callers have left, a batch can make no more calls.
            if failed := (len(feeds["x"]) > 1 or (failed and stopped)):
                raise RunError("no")
            return [feeds["x"]]

        answers(merger, [filled(1), filled(2)], engine)

    for _ in range(3):
        try:
            probe()
        except BatchingError:
            break
    assert (merger.refutation is None) == stopped


def test_equal_rows_of_nan_do_not_confirm_a_declaration():
    merger = merger_for(CENTRE, Batching(axes={"x": 0}))

    def centre(feeds):
        return [feeds["x"] - feeds["x"].mean(0)]

    for _ in range(5):
        answers(merger, [filled(np.nan)] * 2, centre)
    with pytest.raises(BatchingError):
        answers(merger, [filled(1), filled(2)], centre)


def test_a_caller_who_left_and_changed_a_shared_input_refutes_nothing():
    merger = merger_for("m (float[n, 2] x, float k) => (float[n, 2] y) { y = Mul(x, k) }")
    requests = [{**filled(n), "k": np.array(3, np.float32)} for n in (1, 2)]
    groups = groups_of(merger, requests)
    requests[0]["k"][...] = 4
    merger.run(groups, ["y"], lambda feeds: [feeds["x"] * feeds["k"]])
    assert merger.refutation is None


@pytest.mark.parametrize(
    ("size", "lengths"), [(lambda n: n + n % 2, (9, 12)), (lambda n: max(n, 8), (6, 12))]
)
def test_a_trim_is_not_trusted_for_lengths_that_the_probe_says_nothing_of(size, lengths):
    merger = merger_for(NEGATE, Batching(pad={"t": 0}))

    def engine(feeds):
        rows, length = feeds["x"].shape
        return [np.zeros((rows, size(length)), np.float32)]

    answers(merger, [filled(0, 10), filled(0, 12)], engine)
    with pytest.raises(BatchingError, match="cannot be trimmed"):
        answers(merger, [filled(0, length) for length in lengths], engine)
