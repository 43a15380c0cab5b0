"""Each option, seen to take effect in ONNX Runtime."""

import os
import time

import numpy as np
import onnx
import onnxruntime_extensions
import psutil
import pytest

from asyncinfer._errors import RunError, UnsupportedError
from asyncinfer.backends import Call, RunOptions
from tests.backends.helpers import f32, load, run
from tests.models import parse

DOUBLE = parse("g (float[n] x) => (float[n] y) { same = Identity(x) y = Add(same, same) }")


def thread_ids():
    return {thread.id for thread in psutil.Process().threads()}


def test_by_default_a_session_has_no_threads_of_its_own(onnxruntime):
    before = thread_ids()
    session = load(onnxruntime, DOUBLE, threads=4)
    assert thread_ids() <= before
    assert (session.runs_inline, session.fixed_threads, session.slots) == (True, None, None)
    assert session.widen()
    assert len(thread_ids() - before) == 3


@pytest.mark.parametrize("option", ["intra_op_threads", "inter_op_threads"])
def test_fixed_threads(onnxruntime, option):
    before = thread_ids()
    session = load(onnxruntime, DOUBLE, threads=2, **{option: 3})
    assert len(thread_ids() - before) == 2
    assert (session.runs_inline, session.fixed_threads, session.widen()) == (False, 3, False)
    assert run(session, x=f32(1)) == 2


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs Linux's thread affinity")
def test_affinity_counts_from_zero(onnxruntime):
    cpu, before = min(os.sched_getaffinity(0)), thread_ids()
    session = load(onnxruntime, DOUBLE, affinity=[[cpu]])
    (thread,) = thread_ids() - before
    while os.sched_getaffinity(thread) != {cpu}:
        time.sleep(0.01)
    assert session.fixed_threads == 2
    with pytest.raises(UnsupportedError, match="one entry fewer"):
        load(onnxruntime, DOUBLE, affinity=[[cpu]], intra_op_threads=4)


@pytest.mark.parametrize("spinning", [False, True])
def test_spinning_reaches_the_thread_pool(onnxruntime, spinning):
    session = load(onnxruntime, DOUBLE, intra_op_threads=2, spinning=spinning)
    settings = session._narrow.session_options
    assert settings.get_session_config_entry("session.intra_op.allow_spinning") == f"{spinning:d}"


def test_denormals_are_zero_in_that_session_alone(onnxruntime):
    tiny = np.array([1], np.int32).view(np.float32)
    flushing = load(onnxruntime, DOUBLE, denormals_as_zero=True)
    assert run(flushing, x=tiny).view(np.int32) == 0
    assert run(load(onnxruntime, DOUBLE), x=tiny).view(np.int32) == 2
    assert (tiny + tiny).view(np.int32) == 2


@pytest.mark.parametrize(("level", "operators"), [("none", 2), ("basic", 1), (None, 1)])
def test_the_optimised_model_is_saved_once(onnxruntime, tmp_path, level, operators):
    path = tmp_path / "optimised.onnx"
    session = load(onnxruntime, DOUBLE, threads=2, optimization=level, optimized_model_path=path)
    assert len(onnx.load(path).graph.node) == operators
    path.unlink()
    assert session.widen()
    assert not path.exists()


def test_log_names_and_severities(onnxruntime, capfd):
    load(onnxruntime, DOUBLE, log_id="my-session", log_severity="info")
    assert "my-session" in capfd.readouterr().err
    session = load(
        onnxruntime, parse("g (float[n] x, float[m] z) => (float[n] y) { y = Add(x, z) }")
    )
    for options in (None, RunOptions(log_tag="my-run", log_severity="error")):
        with pytest.raises(RunError):
            session.run({"x": f32(1, 2), "z": f32(1, 2, 3)}, ["y"], Call(options=options))
        log = capfd.readouterr().err
        assert "my-run" in log if options else log == ""


def test_configuration_entries(onnxruntime, tmp_path):
    path = tmp_path / "model.bin"
    config = {"session.save_model_format": "ORT"}
    session = load(onnxruntime, DOUBLE, optimized_model_path=path, config=config)
    assert path.read_bytes()[4:8] == b"ORTM"
    options = RunOptions(config={"memory.enable_memory_arena_shrinkage": "toaster:0"})
    with pytest.raises(RunError, match="toaster"):
        session.run({"x": f32(1)}, ["y"], Call(options=options))


def test_custom_operators_survive_widening(onnxruntime):
    model = parse("g (string[n] x) => (string[n] y) { y = ai.onnx.contrib.StringUpper(x) }")
    model.opset_import.add(domain="ai.onnx.contrib", version=1)
    with pytest.raises(UnsupportedError, match="StringUpper"):
        load(onnxruntime, model)
    libraries = [onnxruntime_extensions.get_library_path()]
    session = load(onnxruntime, model, threads=2, custom_op_libraries=libraries)
    assert session.widen()
    assert session.run({"x": np.array(["abc"], object)}, ["y"], Call(2))[0].tolist() == ["ABC"]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"providers": ["ToasterExecutionProvider", "CPUExecutionProvider"]}, "no Toaster"),
        ({"custom_op_libraries": ["missing.so"]}, "missing.so"),
        ({"optimized_model_path": "missing/folder/model.onnx"}, "missing"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_an_error(onnxruntime, options, named):
    with pytest.raises(UnsupportedError, match=named):
        load(onnxruntime, DOUBLE, **options)
