import json
import logging

import anyio
import pytest
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import asyncinfer
from tests.loops import doubler, fake_graph, on_each_loop, row


@on_each_loop
async def test_a_trace_has_workers_waits_batches_and_fence_edges(tmp_path):
    name = 'a "name"\n'
    async with fake_graph(name=name) as (graph, _, runtime):
        await graph.run(row(0))
        with pytest.raises(KeyError), runtime.trace(tmp_path / "t.json"):
            async with anyio.create_task_group() as tasks:
                graph.submit(tasks, {"x": graph.submit(tasks, row(1))["y"]})
            raise KeyError
        await graph.run(row(0))
    by_phase = {}
    for event in json.loads((tmp_path / "t.json").read_text())["traceEvents"]:
        by_phase.setdefault(event["ph"], []).append(event)
    first, second = by_phase["X"]
    assert (first["name"], first["args"]["requests"]) == (name, 1)
    assert by_phase["M"][1]["tid"] == first["tid"]
    assert by_phase["M"][1]["args"]["name"].startswith("asyncinfer-worker")
    assert len(by_phase["b"]) == len(by_phase["e"]) == 2
    for (flow,), batch in ((by_phase["s"], first), (by_phase["f"], second)):
        assert batch["ts"] <= flow["ts"] <= batch["ts"] + batch["dur"]


@on_each_loop
async def test_a_run_appears_under_its_callers_span_and_in_the_metrics(monkeypatch):
    spans, reader, tracers = InMemorySpanExporter(), InMemoryMetricReader(), TracerProvider()
    tracers.add_span_processor(SimpleSpanProcessor(spans))
    monkeypatch.setattr(trace, "get_tracer", tracers.get_tracer)
    monkeypatch.setattr(metrics, "get_meter", MeterProvider([reader]).get_meter)
    fake = doubler()
    async with asyncinfer.open_runtime(backends=[fake], opentelemetry=True) as runtime:
        graph = await runtime.load(fake.model)
        with tracers.get_tracer("app").start_as_current_span("request") as parent:
            await graph.run(row(1))
            fake.fail_next()
            async with anyio.create_task_group() as tasks:
                graph.submit(tasks, row(1), propagate=False)
    good, bad, _ = spans.get_finished_spans()
    assert good.parent.span_id == bad.parent.span_id == parent.get_span_context().span_id
    assert (good.name, good.status.is_ok, bad.status.is_ok) == ("run fake", True, False)
    (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
    points = {metric.name: metric.data.data_points for metric in scope.metrics}
    counts = {p.attributes["outcome"]: p.value for p in points["asyncinfer.requests"]}
    assert counts == {"completed": 1, "failed": 1}
    assert points["asyncinfer.batch.size"][0].count == 2


async def test_ordinary_use_and_failed_runs_log_nothing_above_debug(caplog):
    with caplog.at_level(logging.DEBUG, "asyncinfer"):
        async with fake_graph() as (graph, fake, _):
            fake.fail_next()
            with pytest.raises(asyncinfer.RunError):
                await graph.run(row(1))
    assert [record.levelname for record in caplog.records] == ["DEBUG"]
