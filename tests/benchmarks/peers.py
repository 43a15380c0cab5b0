"""Throughput on default settings, beside the best peer that a sweep can find."""

import argparse
import functools
import statistics
from operator import truediv

import attrs

from tests.benchmarks import contestants, workloads
from tests.benchmarks.measuring import engine_limit, throughput

# Everything has to hold within 2.5 s of first use.
WARM_UP, SECONDS = 1.0, 1.5
# A slow workload is counted for longer, or a batch more or less would decide the ratio.
LEAST_REQUESTS = 400
FINALISTS = 2


@attrs.frozen
class Row:
    title: str
    workload: object
    callers: int
    targets: tuple = (None, None)  # on uvloop, on trio
    two_engines: bool = False


ROWS = {
    "mlp": Row("Digits MLP, 256 callers", workloads.digits, 256, (2.0, 1.5)),
    "mlp-1": Row("Digits MLP, one caller", workloads.digits, 1, (3.0, 2.0)),
    "silero": Row("Silero VAD, 256 streams", workloads.silero, 256, (1.5, 1.4)),
    "silero-2": Row("Silero VAD, two engines", workloads.silero, 256, (2.0, 1.5), True),
    "minilm": Row("MiniLM, 64 callers", workloads.minilm, 64, (1.5, 1.5)),
    "minilm-1": Row("MiniLM, one caller", workloads.minilm, 1, (0.97, 0.95)),
    "ocr": Row("PP-OCR recognition, 16 callers", workloads.ppocr, 16, (1.0, 1.0)),
    "ocr-2": Row("PP-OCR recognition, two engines", workloads.ppocr, 16, (1.05, 1.05), True),
    "mlp-16": Row("Digits MLP, 16 callers", workloads.digits, 16),
    "mlp-2000": Row("Digits MLP, 2,000 callers", workloads.digits, 2000),
    "silero-4": Row("Silero VAD, 4 streams", workloads.silero, 4),
    # Models and caller counts that the scheduler was not tuned on.
    "forest": Row("Random forest, 100 callers", workloads.forest, 100),
    "classify": Row(
        "PP-OCR classifier, 32 callers",
        functools.partial(workloads.ppocr, "classify", (1, 3, 48, 192)),
        32,
    ),
    "detect": Row(
        "PP-OCR detector, 4 callers",
        functools.partial(workloads.ppocr, "detect", (1, 3, 320, 320)),
        4,
    ),
    "quantised": Row(
        "Quantised MiniLM, 8 callers",
        functools.partial(workloads.minilm, "onnx/model_quantized.onnx"),
        8,
    ),
}


@attrs.frozen
class Result:
    row: Row
    peer: str
    peer_rate: float
    rates: list
    ratios: list
    limit: float


def measure(row, rounds):
    workload = row.workload()
    rate = functools.partial(throughput, workload=workload, callers=row.callers)
    swept = {
        peer: rate(peer, warm_up=0.2, seconds=0.5)
        for peer in contestants.peers(workload, row.callers, row.two_engines)
    }
    finalists = sorted(swept, key=swept.get)[-FINALISTS:]
    backends = ["onnxruntime", "openvino"] if row.two_engines else None
    ours = [contestants.ours(loop, backends) for loop in ("uvloop", "trio")]
    seconds = max(SECONDS, LEAST_REQUESTS / swept[finalists[-1]])
    # In turns, so that a noisy minute falls on all alike.
    samples = {contestant: [] for contestant in (*finalists, *ours)}
    for _ in range(rounds):
        for contestant, rates in samples.items():
            rates.append(rate(contestant, warm_up=WARM_UP, seconds=seconds))
    medians = {contestant: statistics.median(rates) for contestant, rates in samples.items()}
    best = max(finalists, key=medians.get)
    engines = [contestants.onnxruntime, *[contestants.openvino] * row.two_engines]
    limit = engine_limit(workload, engines, seconds / 2, lone=row.callers == 1)
    # Within a round the machine's pace is most nearly the same for both.
    ratios = [statistics.median(map(truediv, samples[one], samples[best])) for one in ours]
    return Result(row, best.name, medians[best], [medians[one] for one in ours], ratios, limit)


def describe(result):
    cells = [result.row.title, f"{result.peer}: {result.peer_rate:,.0f}/s"]
    for rate, ratio, target in zip(result.rates, result.ratios, result.row.targets, strict=True):
        verdict = f" (target {target}x{'' if ratio >= target else ', missed'})" if target else ""
        cells.append(f"{rate:,.0f}/s, **{ratio:.2f}x**{verdict}")
    cells.append(f"{result.rates[0] / result.limit:.0%} of {result.limit:,.0f}/s")
    return "| " + " | ".join(cells) + " |"


def draw(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 0.45 * len(results) + 1), layout="constrained")
    axes = figure.subplots()
    for side, loop in enumerate(("uvloop", "trio")):
        places = [index + 0.4 * side - 0.2 for index in range(len(results))]
        ratios = [result.ratios[side] for result in results]
        axes.bar_label(axes.barh(places, ratios, 0.38, label=loop), fmt="%.2fx", padding=3, size=8)
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    axes.set_yticks(range(len(results)), [result.row.title for result in results])
    axes.set_xlabel("asyncinfer's requests a second, over the best tuned peer's")
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"some of: {', '.join(ROWS)}")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chart", help="where to save a chart of the ratios")
    options = parser.parse_args(arguments)
    print("| Workload | Best peer | On uvloop | On trio | Share of the engine's limit |")
    print("|---|---|---|---|---|")
    results = []
    for name in options.rows or ROWS:
        results.append(measure(ROWS[name], options.rounds))
        print(describe(results[-1]), flush=True)
    if options.chart:
        draw(results, options.chart)


if __name__ == "__main__":
    main()
