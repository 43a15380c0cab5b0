"""Reports metrics and spans through the OpenTelemetry API.

A span is made after its request has ended, with the times that the scheduler keeps anyway, in a
copy of the caller's context. That puts it under the caller's span on any loop or thread.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

from .._errors import UnsupportedError
from .._scheduler import Batch, Request, outcome
from ..backends._discovery import install_hint

try:
    from opentelemetry import metrics, trace
except ModuleNotFoundError as error:
    raise UnsupportedError(install_hint("opentelemetry-api", "opentelemetry")) from error

SECONDS = [scale * 10.0**power for power in range(-4, 2) for scale in (1, 2.5, 5)]
SIZES = [float(1 << power) for power in range(11)]


class Reporter:
    def __init__(self) -> None:
        self._tracer = trace.get_tracer("asyncinfer")
        meter = metrics.get_meter("asyncinfer")

        def histogram(name: str, unit: str, description: str, bounds: list[float]) -> Any:
            return meter.create_histogram(
                f"asyncinfer.{name}", unit, description, explicit_bucket_boundaries_advisory=bounds
            )

        self._requests = meter.create_counter("asyncinfer.requests", "{request}", "By outcome")
        self._queued = meter.create_gauge("asyncinfer.queued", "{request}", "Waiting for a worker")
        self._wait = histogram("queue.duration", "s", "A request's wait for a worker", SECONDS)
        self._duration = histogram("batch.duration", "s", "A worker's time on a batch", SECONDS)
        self._size = histogram("batch.size", "{request}", "The requests in a batch", SIZES)

    def observe(self, requests: Sequence[Request], batch: Batch | None, now: float) -> None:
        if batch is not None and not batch.decision.part_rows:
            where = {"graph": batch.program.name, "backend": batch.route.name}
            self._duration.record(now - batch.started, where)
            self._size.record(len(batch.requests), where)
        for request in requests:
            if request.kind.terms.is_part:
                continue
            graph = {"graph": request.kind.program.name}
            self._requests.add(1, {**graph, "outcome": outcome(request)})
            if batch is not None:
                self._wait.record(batch.started - request.arrived, graph)
            if request.extras is not None and request.extras.context is not None:
                request.extras.context.copy().run(self._span, request, batch, now)
        if requests:
            program = requests[0].kind.program
            self._queued.set(program.tally.queued, {"graph": program.name})

    def _span(self, request: Request, batch: Batch | None, now: float) -> None:
        epoch = time.time_ns() - int(time.monotonic() * 1e9)
        name = request.kind.program.name
        attributes: dict[str, Any] = {
            "asyncinfer.graph": name,
            "asyncinfer.outcome": outcome(request),
        }
        if batch is not None:
            attributes["asyncinfer.backend"] = batch.route.name
            attributes["asyncinfer.batch_size"] = len(batch.requests)
            attributes["asyncinfer.queue_seconds"] = batch.started - request.arrived
        start = epoch + int(request.arrived * 1e9)
        span = self._tracer.start_span(f"run {name}", attributes=attributes, start_time=start)
        if outcome(request) == "failed":
            span.set_status(trace.StatusCode.ERROR, str(request.error))
        span.end(epoch + int(now * 1e9))
