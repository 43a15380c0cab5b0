"""The `bench` command: closed-loop callers on trio, through the runtime and through a thread."""

from __future__ import annotations

import functools
import importlib.util
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import trio
from rich.console import Console
from rich.progress import Progress

from .._api import open_runtime
from .._errors import RunError
from .._tensors import Value, shape_text
from .._values import clean, close_enough
from ..backends._discovery import install_hint
from ._inputs import read_inputs
from ._made_up import Sizes, make_up
from ._tables import show_json, show_table
from ._text import CommandError, one_line, whole_numbers

OURS, THREADS = "asyncinfer", "to_thread"
_MAX_CALLERS = 100_000
# The runtime learns its batch sizes under load, so each measurement follows a share of warm-up.
_WARM_UP_SHARE = 0.25

Request = Callable[[], Awaitable[Any]]


@attrs.frozen
class Measurement:
    runner: str
    concurrency: int
    requests: int
    requests_per_second: float
    p50_ms: float
    p90_ms: float
    p99_ms: float


def bench_model(
    model: Path,
    arguments: Sequence[str],
    sizes: Sizes,
    concurrency: str,
    seconds: float,
    backends: Sequence[str] | None,
    plot: Path | None,
    as_json: bool,
) -> None:
    levels = sorted(set(whole_numbers(concurrency, "--concurrency")))
    if levels[0] < 1 or levels[-1] > _MAX_CALLERS:
        raise CommandError(f"--concurrency must be from 1 to {_MAX_CALLERS:,}")
    if plot:
        _check_plot(plot)
    with open_runtime(backends="auto" if backends == ["auto"] else backends) as runtime:
        graph = runtime.load_sync(model)
        inputs = read_inputs(arguments, graph.inputs, graph.overridable_inputs)
        made_up = make_up(model.stem, [f for f in graph.inputs if f.name not in inputs], sizes)
        inputs |= made_up
        try:
            answer = graph.run_sync(inputs)
        except RunError as error:
            if not made_up:
                raise
            advice = "the made-up inputs failed; set --dim or --shape, or give real ones"
            raise CommandError(f"{advice}: {error}") from error
        # Both get clean arrays, so that neither is timed converting lists.
        features = {f.name: f for f in (*graph.inputs, *graph.overridable_inputs)}
        inputs = {name: clean(model.stem, features[name], v) for name, v in inputs.items()}
        runners: dict[str, Request] = {OURS: functools.partial(graph.run, inputs)}
        notes = _add_baseline(runners, model, inputs, answer)
        results = _measure_all(runners, levels, seconds)
        batching = {"enabled": graph.batching.enabled, "reason": graph.batching.reason}

    shapes = {name: value.shape for name, value in inputs.items() if isinstance(value, np.ndarray)}
    if as_json:
        measured = [*map(attrs.asdict, results)]
        show_json({"inputs": shapes, "batching": batching, "notes": notes, "results": measured})
    else:
        facts = [
            ("inputs", ", ".join(name + shape_text(shape) for name, shape in shapes.items())),
            ("batches", f"{'Yes' if batching['enabled'] else 'No'}. {batching['reason']}"),
            *(("note", note) for note in notes),
        ]
        show_table(str(model), ["", ""], facts)
        _show_results(results)
    if plot:
        from ._plot import draw

        draw(plot, one_line(model.name), results)


def _check_plot(path: Path) -> None:
    """Whatever would stop the chart is found before the wait, not after."""
    if importlib.util.find_spec("matplotlib") is None:
        raise CommandError(install_hint("matplotlib", "plot"))
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise CommandError(f"--plot must be a .png, .svg or .pdf file, got {path}")
    if not path.parent.is_dir():
        raise CommandError(f"cannot write {path}: there is no folder {path.parent}")


def _add_baseline(
    runners: dict[str, Request], model: Path, inputs: dict[str, Value], answer: Mapping[str, Value]
) -> list[str]:
    """Add a bare session, as a user would write it. Returns what the reader should know of it."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        run = functools.partial(session.run, [*answer], inputs)
        expected = run()
    except Exception as error:  # Its errors share no narrower base.
        return [f"Bare ONNX Runtime cannot run this, so there is no baseline: {error}"]
    runners[THREADS] = functools.partial(trio.to_thread.run_sync, run)
    if close_enough(expected, [*answer.values()]):
        return []
    return ["The outputs differ from bare ONNX Runtime's by more than float rounding."]


def _measure_all(
    runners: Mapping[str, Request], levels: Sequence[int], seconds: float
) -> list[Measurement]:
    console = Console(stderr=True)
    results = []
    # It is redrawn only between measurements, so that it takes no time from them.
    with Progress(
        console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
    ) as progress:
        bar = progress.add_task("", total=len(levels) * len(runners))
        for callers in levels:
            for name, request in runners.items():
                progress.update(bar, description=f"{name}, {callers} at once", refresh=True)
                _call_for(seconds * _WARM_UP_SHARE, request, callers)
                latencies, elapsed = _call_for(seconds, request, callers)
                percentiles = (np.percentile(latencies, [50, 90, 99]) * 1e3).tolist()
                count = len(latencies)
                results.append(Measurement(name, callers, count, count / elapsed, *percentiles))
                progress.advance(bar)
    return results


def _call_for(seconds: float, request: Request, callers: int) -> tuple[list[float], float]:
    """Each request's latency, and the time until the last one was answered."""
    latencies: list[float] = []

    async def caller(deadline: float) -> None:
        while True:
            sent = time.perf_counter()
            await request()
            answered = time.perf_counter()
            latencies.append(answered - sent)
            if answered >= deadline:
                return

    async def all_callers() -> float:
        start = time.perf_counter()
        async with trio.open_nursery() as nursery:
            for _ in range(callers):
                nursery.start_soon(caller, start + seconds)
        return time.perf_counter() - start

    try:
        return latencies, trio.run(all_callers)
    except BaseExceptionGroup as group:
        # Every caller sends the same request, so one failure (or Ctrl-C) speaks for all.
        raise group.exceptions[0] from None


def _show_results(results: Sequence[Measurement]) -> None:
    baseline = {m.concurrency: m.requests_per_second for m in results if m.runner == THREADS}

    def row(m: Measurement) -> list[object]:
        rate = m.requests_per_second
        compared = m.runner == OURS and baseline
        ratio = f"{rate / baseline[m.concurrency]:.2f}x" if compared else ""
        latencies = (f"{ms:,.{3 if ms < 1 else 1}f}" for ms in (m.p50_ms, m.p90_ms, m.p99_ms))
        return [m.concurrency, m.runner, f"{rate:,.{1 if rate < 100 else 0}f}", ratio, *latencies]

    headers = ["callers", "runner", "requests/s", "ratio", "p50 ms", "p90 ms", "p99 ms"]
    show_table("Throughput and latency", headers, map(row, results), numeric=True)
