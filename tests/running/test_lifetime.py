import gc
import os
import signal
import subprocess
import sys
import threading
import weakref

import anyio
import pytest

import asyncinfer
from tests.loops import doubler, fake_graph, gather, on_each_loop, row, run_all, until
from tests.models import parse
from tests.running.test_cancellation import ENDLESS


def times(factor):
    return parse(f"m (float[n] x) => (float[n] y) <float k = {{{factor}}}> {{ y = Mul(x, k) }}")


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("asyncinfer")]


@on_each_loop
async def test_closing_fails_unfinished_work_and_joins_the_workers_even_when_cancelled():
    fake, before = doubler(), our_threads()
    errors = []

    async def call(graph):
        errors.extend(await run_all(graph, [row(1)] * 3))

    async with anyio.create_task_group() as tasks:
        with fake.hold(), anyio.CancelScope() as scope:
            async with fake_graph(fake) as (graph, _, runtime):
                tasks.start_soon(call, graph)
                await until(lambda: graph.statistics().queued == 2)
                scope.cancel()
        assert set(our_threads()) <= set(before)
    assert [type(error) for error in errors] == [asyncinfer.ClosedError] * 3
    for use in (lambda: graph.run(row(1)), lambda: runtime.load(fake.model)):
        with pytest.raises(asyncinfer.ClosedError):
            await use()
    with pytest.raises(asyncinfer.ClosedError):
        runtime.function(len)
    await runtime.aclose()


@on_each_loop
async def test_closing_one_graph_frees_it_and_spares_the_others():
    async with asyncinfer.open_runtime() as runtime:
        first, second = await runtime.load(times(2)), await runtime.load(times(3))
        await first.run({"x": [1]})
        await first.aclose()
        await first.aclose()
        with pytest.raises(asyncinfer.ClosedError):
            await first.run({"x": [1]})
        assert await second.run({"x": [1]}) == {"y": 3}
        assert runtime.statistics().completed == 2
        session = weakref.ref(first._endpoint.program.engines.first)
        del first
        gc.collect()
        assert session() is None


@on_each_loop
async def test_swapping_under_load_loses_no_request():
    async with asyncinfer.open_runtime() as runtime:
        graph = await runtime.load(times(1))

        async def caller():
            factors = []
            while not factors or factors[-1] < 10:
                factors.append((await graph.run({"x": [1]}))["y"][0])
            return factors == sorted(factors)

        async def swapper():
            for factor in range(2, 11):
                await graph.swap(times(factor))
            return True

        assert await gather(swapper, *[caller] * 20) == [True] * 21
        assert (graph.version, graph.statistics().failed) == (10, 0)


@on_each_loop
async def test_accepted_runs_keep_the_old_model_and_a_failed_swap_changes_nothing():
    async with asyncinfer.open_runtime() as runtime, anyio.create_task_group() as tasks:
        graph = await runtime.load(times(2))
        ready = asyncinfer.Event()
        accepted = graph.submit(tasks, {"x": [1]}, after=[ready])
        async with graph.open_stream() as stream:
            await graph.swap(times(3))
            assert await stream.step({"x": [1]}) == {"y": 2}
        ready.signal()
        assert await accepted.result() == {"y": 2}
        with pytest.raises(asyncinfer.InvalidModelError, match="inputs are 'z', not 'x'"):
            await graph.swap(parse("m (float[n] z) => (float[n] y) { y = Neg(z) }"))
        with pytest.raises(asyncinfer.InvalidModelError):
            await graph.swap(b"")
        assert (graph.version, await graph.run({"x": [1]})) == (2, {"y": 3})


@on_each_loop
@pytest.mark.parametrize("streamed", [False, True])
async def test_a_run_that_no_worker_has_seen_yet_keeps_the_old_model(streamed):
    answers = []

    async def call(run):
        answers.append(await run({"x": [1]}))

    async with asyncinfer.open_runtime() as runtime, anyio.create_task_group() as tasks:
        graph = await runtime.load(times(2))
        program = graph._endpoint.program
        scheduler = program.scheduler
        # As in a crowd of cheap requests, with a worker on its way.
        program.costly = False
        scheduler.workers.looking += 1

        async def arrive(run):
            program.account.queued += 1
            tasks.start_soon(call, run)
            await until(lambda: scheduler.arrivals)
            program.account.queued -= 1

        if streamed:
            async with graph.open_stream() as stream:
                await graph.swap(times(3))
                await arrive(stream.step)
        else:
            await arrive(graph.run)
            await graph.swap(times(3))
        scheduler.workers.looking -= 1
        scheduler.admit_arrivals()
    assert answers == [{"y": 2}]


def script(tmp_path, body):
    (tmp_path / "m.onnx").write_bytes(parse(ENDLESS).SerializeToString())
    prelude = "import asyncinfer, asyncio, os, sys, threading, time, trio\n"
    command = [sys.executable, "-c", prelude + body]
    return subprocess.Popen(
        command, cwd=tmp_path, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )


def test_exit_with_work_in_flight_is_clean(tmp_path):
    process = script(
        tmp_path,
        """
import contextlib
graph = asyncinfer.open_runtime().load_sync("m.onnx")
def work():
    with contextlib.suppress(asyncinfer.ClosedError):
        graph.run_sync({"n": 2**60})
threading.Thread(target=work, daemon=True).start()
while not graph.statistics().running: time.sleep(0.01)
""",
    )
    assert process.communicate() == ("", "")
    assert process.returncode == 0


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("start", ["trio.run(main)", "asyncio.run(main())", "plain()"])
def test_ctrl_c_with_work_in_flight_is_clean(tmp_path, start):
    process = script(
        tmp_path,
        f"""
import signal; signal.signal(signal.SIGINT, signal.default_int_handler)
def announce(graph):
    while not graph.statistics().running: time.sleep(0.01)
    print(flush=True)
async def main():
    async with asyncinfer.open_runtime() as runtime:
        graph = await runtime.load("m.onnx")
        threading.Thread(target=announce, args=[graph]).start()
        await graph.run(dict(n=2**60))
def plain():
    with asyncinfer.open_runtime() as runtime:
        graph = runtime.load_sync("m.onnx")
        threading.Thread(target=announce, args=[graph]).start()
        graph.run_sync(dict(n=2**60))
try:
    {start}
except KeyboardInterrupt:
    print("interrupted")
""",
    )
    process.stdout.readline()
    process.send_signal(signal.SIGINT)
    assert process.communicate() == ("interrupted\n", "")
    assert process.returncode == 0


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_use_after_a_fork_raises_and_the_parent_goes_on(tmp_path):
    process = script(
        tmp_path,
        """
import warnings; warnings.simplefilter("ignore", DeprecationWarning)
with asyncinfer.open_runtime(threads=2) as runtime:
    graph = runtime.load_sync("m.onnx", options=asyncinfer.LoadOptions(intra_op_threads=2))
    graph.run_sync({"n": 1})
    if os.fork() == 0:
        for use in (lambda: graph.run_sync({"n": 1}), lambda: runtime.load_sync("m.onnx")):
            try:
                use()
            except asyncinfer.ClosedError as error:
                print("fork" in str(error), flush=True)
        with asyncinfer.open_runtime() as own:
            print(own.load_sync("m.onnx").run_sync({"n": 1})["y"], flush=True)
        sys.exit()
    print(os.wait()[1], graph.run_sync({"n": 1})["y"])
""",
    )
    assert process.communicate() == ("True\nTrue\n0.0\n0 0.0\n", "")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_waiting_for_the_parents_run_after_a_fork_raises(tmp_path):
    process = script(
        tmp_path,
        """
import trio, warnings; warnings.simplefilter("ignore", DeprecationWarning)
async def main():
    async with asyncinfer.open_runtime() as runtime, trio.open_nursery() as nursery:
        graph, go = await runtime.load("m.onnx"), asyncinfer.Event()
        run = graph.submit(nursery, {"n": 1}, after=[go])
        if os.fork() == 0:
            try:
                run.wait_sync(timeout=20)
            except asyncinfer.ClosedError as error:
                print("fork" in str(error), flush=True)
            finally:
                os._exit(0)
        os.wait()
        go.signal()
        print((await run.result())["y"])
trio.run(main)
""",
    )
    assert process.communicate() == ("True\n0.0\n", "")


def test_importing_loads_no_engine_and_loading_needs_no_onnx_package(tmp_path):
    process = script(
        tmp_path,
        """
print([name for name in ("onnxruntime", "openvino", "ray", "onnx") if name in sys.modules])
with asyncinfer.open_runtime() as runtime:
    runtime.load_sync("m.onnx").run_sync({"n": 1})
print([name for name in ("onnx", "ml_dtypes") if name in sys.modules])
""",
    )
    assert process.communicate() == ("[]\n[]\n", "")


def test_every_exported_name_exists_and_is_documented():
    assert all(getattr(asyncinfer, name).__doc__ for name in asyncinfer.__all__)
    public = {
        name for name, value in vars(asyncinfer).items() if callable(value) and name[0] != "_"
    }
    assert public - {"Any"} <= set(asyncinfer.__all__)
