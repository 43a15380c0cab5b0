"""Each limit is tried at ten times its size, in a process whose memory and time are capped."""

import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

pytest.importorskip("resource")

# Under the limit for one request, so nothing may be converted before the refusal.
MEMORY_CAP = 3 << 30
CPU_SECONDS_CAP = 40

PRELUDE = f"""
import resource
resource.setrlimit(resource.RLIMIT_DATA, ({MEMORY_CAP}, {MEMORY_CAP}))
resource.setrlimit(resource.RLIMIT_CPU, ({CPU_SECONDS_CAP}, {CPU_SECONDS_CAP}))
import numpy as np, pytest, trio, asyncinfer
from tests.models import parse
"""


def capped(script):
    ended = subprocess.run(
        [sys.executable, "-c", PRELUDE + textwrap.dedent(script)],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
        timeout=5 * CPU_SECONDS_CAP,
    )
    assert ended.returncode == 0, ended.stdout + ended.stderr


def test_a_million_requests_fill_the_queue_and_the_rest_are_refused():
    capped("""
        from tests.loops import fake_graph, row, until

        async def main():
            async with fake_graph(batching=False) as (graph, fake, _), trio.open_nursery() as tasks:
                with fake.hold():
                    tasks.start_soon(graph.run, row(0))
                    await fake.wait_for_calls(1)
                    async with graph.map([row(1)] * 100_000, window=100_000):
                        await until(lambda: graph.statistics().queued == 100_000)
                        inputs = row(2)
                        for _ in range(900_000):
                            try:
                                await graph.run(inputs)
                            except asyncinfer.OverloadedError as error:
                                assert "100,000 requests are queued" in str(error)
                        assert graph.statistics().rejected == 900_000
                assert await graph.run(row(3)) is not None
                assert len(fake.calls) == 2

        trio.run(main)
    """)


# Each is small as given, and 40 GiB or more once converted.
HUGE = {
    "broadcast": ("float[n]", "np.broadcast_to(np.float32(1), 10 << 30)"),
    "broadcast to convert": ("float[n]", "np.broadcast_to(np.int8(1), 10 << 30)"),
    "broadcast mask": ("float[n]", "np.ma.array(np.broadcast_to(1.0, 10 << 30), copy=False)"),
    "range": ("float[n]", "range(10 << 30)"),
    "range beyond len()": ("float[n]", "range(1 << 70)"),
    "shared lists": ("float[a, b, c]", "[[[0.0] * 4096] * 4096] * 640"),
    "shared empty lists": ("float[a, b, c, d]", "[[[[]] * 4096] * 4096] * 640"),
    "list that holds itself": ("float[n]", "(lambda a: a.extend([a, a]) or a)([])"),
    "list of arrays": ("float[a, b]", "[np.zeros(1 << 20)] * 10240"),
    "ranges behind a short row": ("float[a, b]", "[[0], range(10 << 30)]"),
    "sequence": ("seq(float[n])", "[np.zeros(1 << 20)] * 10240"),
    "clean sequence": ("seq(float[n])", "[np.zeros(1 << 20, np.float32)] * 10240"),
    "optional": ("optional(seq(float[n]))", "[range(1 << 20)] * 10240"),
    "shared text": ("string[n]", "['x' * (1 << 20)] * 40960"),
    "broadcast text": ("string[n]", "np.broadcast_to(np.array('x' * (1 << 20)), 40960)"),
    "broadcast objects": ("string[n]", "np.broadcast_to(np.array('x' * 4096, object), 10 << 20)"),
}


def test_a_request_of_forty_gibibytes_is_refused_in_whatever_form():
    capped(f"""
        with asyncinfer.open_runtime(threads=1) as runtime:
            for form, (kind, value) in {HUGE}.items():
                print(form, flush=True)
                model = parse("m (%s x) => (%s y) {{ y = Identity(x) }}" % (kind, kind))
                graph = runtime.load_sync(model)
                with pytest.raises(asyncinfer.InvalidInputError, match="over the limit of 4,294"):
                    graph.run_sync({{"x": eval(value)}})
    """)


def test_inputs_count_together():
    capped("""
        names = [f"x{number}" for number in range(20)]
        inputs = ", ".join(f"float[n] {name}" for name in names)
        model = parse(f"m ({inputs}) => (float[n] y) {{ y = Sum({', '.join(names)}) }}")
        with asyncinfer.open_runtime(threads=1) as runtime:
            graph = runtime.load_sync(model)
            with pytest.raises(asyncinfer.InvalidInputError, match="over the limit of 4,294"):
                graph.run_sync(dict.fromkeys(names, np.broadcast_to(1.0, 1 << 29)))
    """)


def test_nesting_and_the_proofs_effort_are_refused_under_the_cap_too():
    capped("""
        deep = "tests/model/test_source.py::test_deeper_nesting_is_refused"
        effort = "tests/proof/test_limits.py"
        raise SystemExit(pytest.main(["-q", "-p", "no:cacheprovider", deep, effort]))
    """)
