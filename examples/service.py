"""An embedding service. Each of these serves it at http://127.0.0.1:8000:

    python -m examples.service                  # on trio
    hypercorn -k trio examples.service:app
    uvicorn examples.service:app                # on asyncio

POST /embed takes {"text": "..."} and gives {"embedding": [...]}. Bad input is a 422, a body over
32 KiB a 413, and overload a 503. GET /statistics gives JSON, and GET /metrics is for Prometheus.
"""

import contextlib

import anyio
import attrs
import prometheus_client
import pydantic
from opentelemetry import metrics
from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import MeterProvider
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

import asyncinfer
from examples.embedding import load_minilm, pool, tokenise

MAX_BODY_BYTES = 32 * 1024
MAX_QUEUED = 64


class Body(pydantic.BaseModel):
    text: str = pydantic.Field(pattern=r"\S")


@contextlib.asynccontextmanager
async def lifespan(app):
    metrics.set_meter_provider(MeterProvider([PrometheusMetricReader()]))
    async with asyncinfer.open_runtime(opentelemetry=True) as runtime:
        yield {"graph": await load_minilm(runtime, max_queued=MAX_QUEUED)}


async def answer(graph, body):
    try:
        inputs = tokenise(Body.model_validate_json(body).text)
    except ValueError as error:
        return JSONResponse({"error": str(error)}, 422)
    try:
        return JSONResponse({"embedding": pool(await graph.run(inputs)).tolist()})
    except asyncinfer.OverloadedError as error:
        return JSONResponse({"error": str(error)}, 503, {"Retry-After": "1"})


async def embed(request):
    async def cancel_on_disconnect():
        await request.receive()  # once the body is read, the only message left is a disconnect
        tasks.cancel_scope.cancel()

    response = Response(status_code=499)  # for the log alone: the client has gone
    with contextlib.suppress(ClientDisconnect):
        body = await request.body()
        # Servers let a handler run on after its client has left, so we watch for that ourselves.
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(cancel_on_disconnect)
            response = await answer(request.state.graph, body)
            tasks.cancel_scope.cancel()
    return response


async def statistics(request):
    return JSONResponse(attrs.asdict(request.state.graph.statistics()))


async def prometheus(request):
    text = prometheus_client.generate_latest()
    return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)


routes = [
    Route("/embed", embed, methods=["POST"]),
    Route("/statistics", statistics),
    Route("/metrics", prometheus),
]
app = Starlette(routes=routes, lifespan=lifespan, max_body_size=MAX_BODY_BYTES)

if __name__ == "__main__":
    import hypercorn.trio
    import trio

    trio.run(hypercorn.trio.serve, app, hypercorn.Config.from_mapping(bind="127.0.0.1:8000"))
