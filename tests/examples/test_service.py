import re
import subprocess
import sys
import time

import httpx
import numpy as np
import pytest
import trio
from prometheus_client.parser import text_string_to_metric_families

from examples.demo import SENTENCES
from examples.service import MAX_BODY_BYTES, MAX_QUEUED
from tests.examples.commands import ROOT
from tests.examples.vectors import expected_vector

SERVERS = {
    "uvicorn": ["--port", "0"],
    "hypercorn": ["--worker-class", "trio", "--workers", "0", "--bind", "127.0.0.1:0"],
}
SLOW = {"text": "word " * 500}


@pytest.fixture(scope="module", params=SERVERS)
def address(request, tmp_path_factory):
    log = tmp_path_factory.mktemp("service") / "log"
    command = [sys.executable, "-m", request.param, *SERVERS[request.param], "examples.service:app"]
    with (
        log.open("w") as file,
        subprocess.Popen(command, cwd=ROOT, stdout=file, stderr=file) as server,
    ):
        try:
            while not (started := re.search(r"on (http://127\.0\.0\.1:\d+) ", log.read_text())):
                assert server.poll() is None, log.read_text()
                time.sleep(0.05)
            yield started[1]
        finally:
            server.terminate()
    assert "Traceback" not in log.read_text()


@pytest.fixture
async def client(address):
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    async with httpx.AsyncClient(
        base_url=address, limits=limits, timeout=None, trust_env=False
    ) as client:
        yield client


async def statistics(client, until=lambda now: True):
    while not until(now := (await client.get("/statistics")).json()):
        await trio.sleep(0.01)
    return now


def idle(now):
    return now["queued"] == now["running"] == 0


async def test_concurrent_clients_each_get_their_own_vector(client):
    async def check(text):
        response = await client.post("/embed", json={"text": text})
        np.testing.assert_allclose(response.json()["embedding"], expected_vector(text), atol=1e-5)

    async with trio.open_nursery() as nursery:
        for text in SENTENCES[::13]:
            nursery.start_soon(check, text)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "Invalid JSON"),
        (b'{"text": "caf\xe9"}', "Invalid JSON"),
        (b"[" * 10_000, "Invalid JSON"),
        (b'{"words": "hello"}', "Field required"),
        (b'{"text": 5}', "valid string"),
        (b'{"text": " "}', "should match"),
        (b'{"text": "%s"}' % (b"word " * 600), "602 tokens"),
    ],
    ids=["empty", "latin-1", "nested", "no text", "number", "blank", "long"],
)
async def test_bad_input_is_a_422_that_names_the_cause(client, body, cause):
    response = await client.post("/embed", content=body)
    assert response.status_code == 422
    assert cause in response.json()["error"]


async def test_a_body_past_the_limit_is_a_413_with_or_without_a_declared_length(client):
    largest = b'{"text": "hello"}'.ljust(MAX_BODY_BYTES)

    async def in_chunks():
        yield largest
        yield b" "

    assert (await client.post("/embed", content=largest)).status_code == 200
    assert (await client.post("/embed", content=largest + b" ")).status_code == 413
    assert (await client.post("/embed", content=in_chunks())).status_code == 413


async def test_a_disconnect_cancels_its_run(client):
    async def ask():
        await client.post("/embed", json=SLOW)

    before = await statistics(client, idle)
    async with trio.open_nursery() as nursery:
        for _ in range(MAX_QUEUED):
            nursery.start_soon(ask)
        await statistics(client, lambda now: now["queued"] >= MAX_QUEUED // 4)
        nursery.cancel_scope.cancel()
    after = await statistics(client, idle)
    assert after["cancelled"] > before["cancelled"]
    assert after["failed"] == before["failed"]


async def test_overload_is_a_503_and_passes(client):
    async def ask():
        response = await client.post("/embed", json=SLOW)
        if response.status_code != 200:
            refusals.append(response)
            nursery.cancel_scope.cancel()

    refusals = []
    async with trio.open_nursery() as nursery:
        for _ in range(3 * MAX_QUEUED):
            nursery.start_soon(ask)
    assert {(r.status_code, r.headers["Retry-After"]) for r in refusals} == {(503, "1")}
    assert (await statistics(client, idle))["rejected"] >= len(refusals)
    assert (await client.post("/embed", json={"text": "hello"})).status_code == 200


async def test_prometheus_sees_the_runs(client):
    async def completed():
        families = text_string_to_metric_families((await client.get("/metrics")).text)
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == "asyncinfer_requests_total"
            and (sample.labels["graph"], sample.labels["outcome"]) == ("minilm", "completed")
        )

    await client.post("/embed", json={"text": "hello"})
    total = (await statistics(client, idle))["completed"]
    assert await completed() == total > 0
