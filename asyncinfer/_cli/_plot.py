"""Draws the results of `bench`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, StrMethodFormatter

if TYPE_CHECKING:
    from ._bench import Measurement


def draw(path: Path, title: str, results: Sequence[Measurement]) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(title, parse_math=False)
    rates, latencies = figure.subplots(1, 2)
    for index, runner in enumerate(dict.fromkeys(m.runner for m in results)):
        own, color = [m for m in results if m.runner == runner], f"C{index}"
        callers = [m.concurrency for m in own]
        rates.plot(callers, [m.requests_per_second for m in own], "o-", color=color, label=runner)
        latencies.plot(callers, [m.p50_ms for m in own], "o-", color=color, label=f"{runner} p50")
        latencies.plot(callers, [m.p99_ms for m in own], "x--", color=color, label=f"{runner} p99")
    rates.set(title="Throughput", ylabel="requests per second", ylim=(0, None))
    latencies.set(title="Latency", ylabel="milliseconds", yscale="log")
    latencies.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    for axes in rates, latencies:
        axes.set(xlabel="concurrent callers", xscale="log")
        axes.set_xticks(sorted({m.concurrency for m in results}))
        axes.minorticks_off()
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path, dpi=150)
