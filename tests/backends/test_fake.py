from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import trio

import asyncinfer
from asyncinfer._errors import BackendUnavailableError, RunError
from asyncinfer._model._source import open_source
from asyncinfer.backends import Call
from asyncinfer.testing import FakeBackend
from tests.backends.helpers import f32, load, run
from tests.models import digits_mlp


@pytest.fixture
def fake():
    return FakeBackend(lambda inputs: {"y": inputs["x"] * 2})


def test_calls_are_recorded_as_they_were_given(fake):
    session, x = load(fake, fake.model), f32(1)
    assert run(session, x=x) == 2
    x[:] = 5
    assert fake.calls == [{"x": 1}]
    assert not session.runs_inline


def test_it_stands_in_for_a_real_model():
    fake = FakeBackend(lambda inputs: {"label": np.int64(7), "probabilities": inputs["X"]})
    x = f32([1, 2])
    session = load(fake, digits_mlp())
    label, probabilities = session.run({"X": x}, ["label", "probabilities"], Call())
    assert (type(label), label) == (np.ndarray, 7)
    assert not np.shares_memory(x, probabilities)


def test_the_signature_is_the_models():
    fake = FakeBackend(
        dict,
        name="tagger",
        inputs={"text": (str, ["batch"]), "limit": (np.int64, ())},
        outputs={"scores": ("float32", ["batch", None, 3])},
    )
    with open_source(fake.model) as source:
        types = [each.type_text for each in (*source.inputs, *source.outputs)]
    assert types == ["string[batch]", "int64[]", "float32[batch, ?, 3]"]
    assert source.name == fake.info.name == "tagger"


def test_a_held_call_waits_until_released_or_stopped(fake):
    session, stopped = load(fake, fake.model), Call()
    with ThreadPoolExecutor(2) as pool, fake.hold() as hold:
        leaving = pool.submit(session.run, {"x": f32(1)}, ["y"], stopped)
        staying = pool.submit(run, session, x=f32(2))
        fake.wait_for_calls_sync(2)
        stopped.stop()
        assert isinstance(leaving.exception(), RunError)
        assert not staying.done()
        hold.release()
        assert staying.result() == 4
    with pytest.raises(TimeoutError, match="2 of 3"):
        fake.wait_for_calls_sync(3, timeout=0)


async def test_calls_can_be_awaited(fake):
    session = load(fake, fake.model)
    async with trio.open_nursery() as nursery:
        with fake.hold():
            nursery.start_soon(trio.to_thread.run_sync, lambda: run(session, x=f32(1)))
            await fake.wait_for_calls(1)
            assert len(fake.calls) == 1


def test_failures_come_in_order_and_once_each(fake):
    session, foreign = load(fake, fake.model), OSError("disk")
    for error in (None, BackendUnavailableError("gone"), foreign):
        fake.fail_next(error)
    for expected in (RunError, BackendUnavailableError, RunError):
        with pytest.raises(expected) as caught:
            run(session, x=f32(1))
    assert caught.value.__cause__ is foreign
    assert run(session, x=f32(1)) == 2


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda inputs: 1 / 0, "ZeroDivisionError"),
        (lambda inputs: inputs["x"], "must return a dict"),
        (lambda inputs: {"z": 1}, r"\['z'\], not 'y'"),
    ],
)
def test_a_faulty_function_is_a_run_error(fn, message):
    fake = FakeBackend(fn)
    with pytest.raises(RunError, match=message):
        run(load(fake, fake.model), x=f32(1))


async def test_an_app_is_tested_with_no_model_file(fake):
    async with asyncinfer.open_runtime(backends=[fake]) as runtime:
        graph = await runtime.load(fake.model)
        assert not graph.batching.enabled
        for x in (f32([1, 2]), np.array(3)):
            assert np.array_equal((await graph.run({"x": x}))["y"], x * 2)


async def test_it_batches_once_axes_are_declared(fake):
    batching = asyncinfer.Batching(axes={"x": 0, "y": 0})
    async with asyncinfer.open_runtime(backends=[fake]) as runtime:
        graph = await runtime.load(fake.model, batching=batching)
        async with trio.open_nursery() as nursery:
            runs = [graph.submit(nursery, {"x": f32([row])}) for row in range(200)]
        assert [(await each.result())["y"].item() for each in runs] == list(range(0, 400, 2))
    assert max(len(call["x"]) for call in fake.calls) > 1
