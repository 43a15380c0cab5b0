import contextlib
import os
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest
import trio

import asyncinfer
from asyncinfer._errors import BackendUnavailableError, RunError
from asyncinfer._model._source import open_source
from asyncinfer.backends import Call, LoadOptions, ProcessBackend, get_backend
from tests.remote.helpers import (
    COUNT,
    DIVIDE,
    FATAL,
    FOREVER,
    NEGATE,
    children,
    is_gone,
    loaded,
    run,
    wait_until,
    wait_until_computing,
)
from tests.remote.runtime_cases import RuntimeCases
from tests.remote.transport_cases import TransportCases, needs_fatal_division

pytestmark = pytest.mark.skipif(os.name != "posix", reason="child processes need POSIX")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

ONES = {"x": np.ones(3, np.float32)}


class TestTransport(TransportCases):
    workers = staticmethod(children)

    @pytest.fixture(scope="class")
    @classmethod
    def backend(cls):
        with contextlib.closing(get_backend("onnxruntime:process")) as backend:
            yield backend


@pytest.fixture
def backend():
    with contextlib.closing(ProcessBackend("onnxruntime")) as backend:
        yield backend
    assert not children()


class TestRuntime(RuntimeCases):
    workers = staticmethod(children)


@needs_fatal_division
async def test_a_crash_in_a_batch_fails_only_the_guilty_request():
    async with asyncinfer.open_runtime(backends=["onnxruntime:process"], threads=1) as runtime:
        graph = await runtime.load(DIVIDE)

        async def together(requests):
            ready = asyncinfer.Event()
            async with trio.open_nursery() as nursery:
                runs = [graph.submit(nursery, x, after=[ready], propagate=False) for x in requests]
                ready.signal()
            return runs

        innocent = [{"a": np.array([3 * n]), "b": np.array([3])} for n in range(3)]
        for _ in range(50):
            await together(innocent)
        assert graph.statistics().engine_calls < 150
        *runs, guilty = await together([*innocent, FATAL])
        assert [(await each.result())["y"].item() for each in runs] == [0, 1, 2]
        with pytest.raises(RunError, match="signal 8"):
            await guilty.result()
    assert not children()


def shared_memory():
    """The sizes of the shared memory files that this process has open."""
    sizes = {}
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if "asyncinfer-shared" in os.readlink(link):
                sizes[link.stat().st_ino] = link.stat().st_blocks * 512
    return list(sizes.values())


def test_an_unknown_engine_is_unavailable():
    backend = ProcessBackend("onnxrunime")
    assert "did you mean 'onnxruntime'" in backend.info.reason
    with pytest.raises(BackendUnavailableError, match="onnxrunime"), loaded(backend, NEGATE):
        pass
    assert not children()


def test_a_child_that_cannot_start_is_unavailable(backend, monkeypatch):
    monkeypatch.setattr(sys, "executable", "false")
    with (
        pytest.raises(BackendUnavailableError, match=r"status 1|had died"),
        loaded(backend, NEGATE),
    ):
        pass


def test_children_grow_with_overlapping_calls_and_serve_every_model(backend):
    with (
        loaded(backend, COUNT) as counter,
        loaded(backend, NEGATE) as negater,
        ThreadPoolExecutor() as threads,
    ):
        call = Call()
        endless = threads.submit(run, counter, FOREVER, call)
        assert len(children()) == 1
        wait_until_computing(children())
        assert run(negater, ONES).tolist() == [-1, -1, -1]
        assert run(counter, {"n": np.array(3)}) == 3
        assert len(children()) == 2
        call.stop()
        assert isinstance(endless.exception(), RunError)


def test_a_call_outlives_repeated_kills_from_outside(backend):
    with loaded(backend, COUNT) as session, ThreadPoolExecutor() as threads:
        call = Call()
        endless = threads.submit(run, session, FOREVER, call)
        for _ in range(3):
            child = wait_until_computing(wait_until(children))
            child.kill()
            wait_until(lambda: is_gone(child))  # noqa: B023
        wait_until_computing(wait_until(children))
        assert not endless.done()
        call.stop()


def test_stopped_calls_do_not_kill_the_child_that_they_wait_for(backend):
    with loaded(backend, NEGATE) as session, ThreadPoolExecutor() as threads:
        [first] = children()
        first.kill()
        wait_until(lambda: is_gone(first))
        call = Call()
        impatient = threads.submit(run, session, ONES, call)
        [second] = wait_until(children)
        second.suspend()
        call.stop()
        assert isinstance(impatient.exception(), RunError)
        second.resume()
        assert run(session, ONES)[0] == -1
        assert children() == [second]


def test_a_load_can_be_stopped(backend):
    assert backend.info.available
    [child] = children()
    child.suspend()
    call = Call()
    with open_source(NEGATE) as source, ThreadPoolExecutor() as threads:
        loading = threads.submit(backend.load, source, LoadOptions(), call)
        with pytest.raises(TimeoutError):
            loading.result(0.3)
        call.stop()
        with pytest.raises(RunError, match="stopped"):
            loading.result()


def test_wide_calls_give_the_same_answer(backend):
    with loaded(backend, NEGATE, threads=2) as session:
        [child] = children()
        assert session.slots is None
        assert session.widen()
        assert run(session, ONES, Call(2))[0] == -1
        child.kill()
        assert run(session, ONES, Call(2))[0] == -1


@on_linux
def test_shared_memory_is_given_back(backend):
    with loaded(backend, NEGATE) as session:
        run(session, {"x": np.ones(8 << 20, np.float32)})
        assert sum(shared_memory()) >= 32 << 20
        session.trim()
        assert sum(shared_memory()) <= 1 << 20
        assert run(session, {"x": np.ones(1 << 20, np.float32)}).sum() == -(1 << 20)
    backend.close()
    assert not shared_memory()
    with loaded(backend, NEGATE) as session:
        assert run(session, ONES)[0] == -1


@on_linux
def test_an_idle_child_sleeps_and_ignores_ctrl_c(backend):
    with loaded(backend, NEGATE) as session:
        [child] = children()
        child.send_signal(signal.SIGINT)
        assert run(session, ONES)[0] == -1
        assert children() == [child]

        def switches():
            return [psutil.Process(thread.id).num_ctx_switches() for thread in child.threads()]

        def slept():
            before = switches()
            with contextlib.suppress(psutil.TimeoutExpired):
                child.wait(0.3)
            return switches() == before

        wait_until(slept)


def script(tmp_path, model, body):
    """Starts a program with no `__main__` guard, which has `session` and its own temp folder."""
    onnx.save(model, tmp_path / "model.onnx")
    (tmp_path / "temp").mkdir()
    opening = """
        import os, sys
        import numpy as np
        from asyncinfer._model._source import open_source
        from asyncinfer.backends import Call, LoadOptions, get_backend

        backend = get_backend("onnxruntime:process")
        with open_source("model.onnx") as source:
            session = backend.load(source, LoadOptions(), Call())
    """
    (tmp_path / "main.py").write_text(textwrap.dedent(opening) + textwrap.dedent(body))
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    environment = {**os.environ, "TMPDIR": str(tmp_path / "temp")}
    return subprocess.Popen(
        [sys.executable, "main.py"], cwd=tmp_path, env=environment, text=True, **pipes
    )


def test_the_parent_loads_no_engine_and_may_exit_without_closing(tmp_path):
    body = """
        assert backend.info.available and backend.load_options
        print(session.run({"x": np.ones(1, np.float32)}, ["y"], Call())[0])
        print({"onnx", "onnxruntime", "ml_dtypes", "ray"} & set(sys.modules))
    """
    with script(tmp_path, NEGATE, body) as parent:
        # The child has these pipes too, so their end shows that it has gone.
        assert parent.communicate() == ("[-1.]\nset()\n", "")


def test_a_busy_child_dies_with_a_killed_parent_that_had_forked(tmp_path):
    body = """
        if os.fork() == 0:
            session.close()
            backend.close()
            print("forked", flush=True)
            sys.stdin.read()
            os._exit(0)
        session.run({"n": np.array(1 << 60)}, ["y"], Call())
    """
    with script(tmp_path, COUNT, body) as parent:
        assert parent.stdout.readline() == "forked\n"
        child = wait_until_computing(children())
        parent.kill()
        wait_until(lambda: is_gone(child))
        assert parent.communicate()[0] == ""
    assert not list((tmp_path / "temp").iterdir())
